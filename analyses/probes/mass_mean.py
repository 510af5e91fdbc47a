"""The difference of the class means, on raw states. Among more classes, the nearest mean wins."""

import numpy as np

from analyses.data.targets import Target
from analyses.probes.family import Family
from analyses.probes.probe import Probe
from analyses.probes.training import TrainingSet
from analyses.solvers.panels import row_panels


def fit(data: TrainingSet, target: Target, C: float) -> Probe:
    (present, labels), weights = np.unique(target.values, return_inverse=True), data.weights(target)
    shares = np.eye(len(present))[:, labels] * weights / np.bincount(labels, weights)[:, None]
    # Differences from one row, so that equal rows give exactly no direction.
    origin = data.features.take(data.rows[:1])[0].astype(np.float64)
    means, reach = np.zeros((len(present), len(origin))), np.zeros(len(origin))
    for cut in row_panels(len(labels), len(origin), data.execution.tuning):
        panel = data.features.take(data.rows[cut]) - origin
        means += shares[:, cut] @ panel
        reach += shares[:, cut].sum(axis=0) @ np.abs(panel, out=panel)
    gaps = means - means[0]
    gaps[np.abs(gaps) < 1e-13 * reach] = 0  # means that differ only by their sums' rounding
    biases = -np.einsum("ij,ij->i", gaps, origin + (means + means[0]) / 2)
    return Probe.of_classes(gaps, biases, target)


FAMILY = Family(fit, uses_pca=False, tasks=("binary", "classes"))
