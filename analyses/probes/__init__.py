"""Fitting probes: the families, and what they share."""
