"""Fitting probes: one module for each family, and what the families share."""
