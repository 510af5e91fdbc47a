"""The largest mean of the tokens' scores over a window."""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes.descent.network import Architecture
from analyses.probes.family import Family
from analyses.utils.arrays import Array
from featurestore.probes.aggregates import WINDOW


def pooling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    places, sizes = np.arange(outputs.shape[2]), runs.spread(np.minimum(runs.sizes, WINDOW))
    sums = np.cumsum(outputs, axis=2, dtype=np.float64)
    means = (
        sums - (sums - outputs)[..., np.maximum(places + 1 - sizes, 0)]
    ) / sizes  # of windows that end here
    means[..., places + 1 - sizes < runs.spread(runs.starts)] = -np.inf
    behind = runs.spread(runs.argmax(means)) - places
    return runs.max(means)[:, 0], (((behind >= 0) & (behind < sizes)) / sizes).astype(outputs.dtype)


FAMILY = Family.of_network(Architecture("rolling", pooling, units=(1,), rates=((0.1,), (1.0,))))
