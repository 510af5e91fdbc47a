"""What a metric is computed from."""

from dataclasses import dataclass

import numpy as np

from analyses.utils.arrays import Array


@dataclass(frozen=True, eq=False)
class Sample:
    """Scored rows. A score above 0 predicts label 1. For classes and numbers a row has a vector of scores."""

    scores: Array
    labels: Array
    units: Array  # for each row, what the bootstrap draws
    is_logit: bool = False
    control: "Sample | None" = None  # other rows, whose negatives set the thresholds
    folds: Array | None = None  # if given, an AUC compares only rows of the same fold

    @property
    def fold_numbers(self) -> Array:
        """Each row's fold, numbered from 0."""
        if self.folds is None:
            return np.zeros(len(self.labels), dtype=np.intp)
        return np.unique(self.folds, return_inverse=True)[1]


def mean_ratio(numerators: Array, denominators: Array) -> Array:
    """The mean along the first axis, over the ratios that are defined."""
    return (numerators / np.maximum(denominators, 1)).sum(axis=0) / (denominators > 0).sum(axis=0)
