"""Running fits, pooling their scores, and turning scores into metrics and intervals."""
