"""The probes that are trained by gradient descent, each through its pooling of a chain's tokens.

`featurestore.probes.aggregates` gives each pooling's formula, and computes it a token at a time.
"""

import numpy as np

from analyses.data.sequences import Runs
from analyses.probes.network import Architecture
from analyses.probes.training import Family
from analyses.utils.arrays import Array
from featurestore.probes.aggregates import TEMPERATURE, WINDOW


def _single_row(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    return outputs[:, 0], np.ones_like(outputs)


def _attention(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    values, logits = outputs[:, 0], outputs[:, 1]
    weights = np.exp(np.maximum(logits - runs.spread(runs.max(logits)), -60))
    weights /= runs.spread(runs.sum(weights))
    scores = runs.sum(weights * values)
    return scores, np.stack([weights, weights * (values - runs.spread(scores))], axis=1)


def _softmax(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    scores, slopes = _attention(np.concatenate([outputs, outputs / TEMPERATURE], axis=1), runs)
    return scores, slopes[:, :1] + slopes[:, 1:] / TEMPERATURE


def _rolling(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    places, sizes = np.arange(outputs.shape[2]), runs.spread(np.minimum(runs.sizes, WINDOW))
    sums = np.cumsum(outputs, axis=2, dtype=np.float64)
    # Of the window that ends at each token.
    means = (sums - (sums - outputs)[..., np.maximum(places + 1 - sizes, 0)]) / sizes
    means[..., places + 1 - sizes < runs.spread(runs.starts)] = -np.inf
    behind = runs.spread(runs.argmax(means)) - places
    return runs.max(means)[:, 0], (((behind >= 0) & (behind < sizes)) / sizes).astype(outputs.dtype)


def _multimax(outputs: Array, runs: Runs) -> tuple[Array, Array]:
    highest, slopes = runs.argmax(outputs), np.zeros_like(outputs)
    np.put_along_axis(slopes, highest, 1, axis=2)
    return np.take_along_axis(outputs, highest, axis=2).sum(axis=1), slopes


FAMILIES = {
    "mlp": Family.of_network(Architecture("none", _single_row, units=(100, 1), rates=((0.03,),))),
    "softmax": Family.of_network(Architecture("softmax", _softmax, units=(1,), rates=((0.1,), (1.0,)))),
    # With the first rates the query hardly moves, which suits a signal that is spread over the chain.
    "attention": Family.of_network(
        Architecture("attention", _attention, units=(2,), rates=((0.3, 0.003), (0.3, 0.3)))
    ),
    "rolling": Family.of_network(Architecture("rolling", _rolling, units=(1,), rates=((0.1,), (1.0,)))),
    "multimax": Family.of_network(
        Architecture("multimax", _multimax, units=(100, 100, 10), rates=((0.03,),))
    ),
}
