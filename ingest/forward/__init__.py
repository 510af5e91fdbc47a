"""The forward pass: packing chains into batches, running them, and checking the result."""
