"""A query's examples, target, folds and features."""
