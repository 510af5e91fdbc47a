"""A question's examples, target, folds and features."""
