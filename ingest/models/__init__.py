"""Which model is meant, loading it, where it runs, and finding its parts."""
