"""Least squares, as scikit-learn's `Ridge(alpha=1/C)` for numbers and its `RidgeClassifier` for classes."""

from analyses.data.targets import Target
from analyses.probes.family import Family
from analyses.probes.fitted import Probe
from analyses.probes.training import TrainingSet


def fit(data: TrainingSet, target: Target, C: float) -> Probe:
    return (data.fit_penalised if target.kind == "binary" else data.fit_outputs)(target, C, squared=True)


FAMILY = Family(fit, takes_C=True, ignores_rotation=True, tasks=("binary", "classes", "number"))
