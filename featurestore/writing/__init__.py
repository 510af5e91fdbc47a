"""Everything that changes a store: adding, copying, verifying and freeing space."""
