"""The numerical core of linear probes: standardising, principal components and Newton's method."""
