"""Least squares, as scikit-learn's `Ridge(alpha=1/C)` for numbers and its `RidgeClassifier` for classes."""

from functools import partial

from analyses.probes.family import Family
from analyses.probes.training import TrainingSet

FAMILY = Family(
    partial(TrainingSet.fit_penalised, squared=True),
    takes_C=True,
    ignores_rotation=True,
    tasks=("binary", "classes", "number"),
)
