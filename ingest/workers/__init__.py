"""Filling a dataset's blocks of rows, in one process or on a cluster."""
