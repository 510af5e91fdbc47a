"""A weighted mean of the tokens' scores, whose weights are the softmax of a second direction, the query."""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes.descent.network import Architecture
from analyses.probes.family import Family
from analyses.utils.arrays import Array


def pooling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    values, logits = outputs[:, 0], outputs[:, 1]
    weights = np.exp(np.maximum(logits - runs.spread(runs.max(logits)), -60))
    weights /= runs.spread(runs.sum(weights))
    scores = runs.sum(weights * values)
    return scores, np.stack([weights, weights * (values - runs.spread(scores))], axis=1)


# With the first rates the query hardly moves, which suits a signal that is spread over the chain.
FAMILY = Family.of_network(Architecture("attention", pooling, units=(2,), rates=((0.3, 0.003), (0.3, 0.3))))
