"""Detectors that see no states: the text, its length, the model's confidence, and their combination."""
