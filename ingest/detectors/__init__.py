"""The baselines that need a model. Each scores a stored dataset's rows, and sees no labels or references."""
