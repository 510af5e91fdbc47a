"""Our speed beside the rivals'. `make bench` runs the cases, and docs/performance.md describes them."""
