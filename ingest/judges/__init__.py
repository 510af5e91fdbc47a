"""Asking a model for verdicts on a stored dataset's texts: local instruct and entailment models, and servers."""
