"""How a chain's tokens make one score, a run of tokens at a time. None keeps more as the chain grows.

Each takes (tokens, outputs) from a probe's last layer. With z a token's first output, the chain's score is:

    mean, max, last   that of z
    softmax           the mean of z, weighted by softmax(z / TEMPERATURE)
    attention         the mean of z, weighted by the softmax of the second output
    rolling           the largest mean of z over WINDOW neighbours; in a shorter chain, the mean
    multimax          the sum, over the outputs, of each one's maximum
"""

from __future__ import annotations

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]

TEMPERATURE = 5.0
WINDOW = 40


class Aggregate(ABC):
    """One chain's. `Mean`, `Max` and `Last` treat each column alone, so they pool states too."""

    @abstractmethod
    def push(self, values: Doubles) -> Doubles:
        """For each of the chain's next tokens, the result up to and including it. Its columns add up to the score."""

    @abstractmethod
    def weights(self, values: Doubles) -> Doubles:
        """From a whole chain's values, each token's share in its score."""


class Mean(Aggregate):
    def __init__(self) -> None:
        self._count = 0

    def push(self, values: Doubles) -> Doubles:
        if not self._count:  # differences from the first, so that equal values have exactly that mean
            self._origin, self._sum = values[0].copy(), np.zeros(values.shape[1])
        sums = self._sum + np.cumsum(values - self._origin, axis=0)
        counts = self._count + np.arange(1, len(values) + 1)
        self._sum, self._count = sums[-1], int(counts[-1])
        return self._origin + sums / counts[:, None]

    def weights(self, values: Doubles) -> Doubles:
        return np.full(len(values), 1 / len(values))


class Max(Aggregate):
    def __init__(self) -> None:
        self._highest: Doubles | float = -np.inf

    def push(self, values: Doubles) -> Doubles:
        highest = np.maximum(np.maximum.accumulate(values, axis=0), self._highest)
        self._highest = highest[-1].copy()
        return highest

    def weights(self, values: Doubles) -> Doubles:
        return np.bincount(values.argmax(axis=0), minlength=len(values)) / values.shape[1]


class Last(Aggregate):
    def push(self, values: Doubles) -> Doubles:
        return values

    def weights(self, values: Doubles) -> Doubles:
        return (np.arange(len(values)) == len(values) - 1).astype(np.float64)


class Attention(Aggregate):
    def __init__(self) -> None:
        # All earlier tokens count as one, with their weighted mean and the logarithm of their total weight.
        self._mean, self._logit = np.empty(0), np.empty(0)

    def _logits(self, values: Doubles) -> Doubles:
        return values[:, 1]

    def push(self, values: Doubles) -> Doubles:
        scores, logits = np.append(self._mean, values[:, 0]), np.append(self._logit, self._logits(values))
        totals, least = np.logaddexp.accumulate(logits), scores.min()
        with np.errstate(
            divide="ignore"
        ):  # sums of logarithms, since a late token may outweigh all before it
            means = least + np.exp(np.logaddexp.accumulate(logits + np.log(scores - least)) - totals)
        self._mean, self._logit = means[-1:].copy(), totals[-1:]
        return means[-len(values) :, None]

    def weights(self, values: Doubles) -> Doubles:
        logits = self._logits(values)
        return np.exp(logits - np.logaddexp.reduce(logits))


class Softmax(Attention):
    def _logits(self, values: Doubles) -> Doubles:
        return values[:, 0] / TEMPERATURE


def _window_means(scores: Doubles) -> Doubles:
    """Of the window that ends at each score. The first ones are shorter."""
    sums, ends = np.append(0, np.cumsum(scores - scores[0])), np.arange(1, len(scores) + 1)
    return scores[0] + (sums[ends] - sums[np.maximum(ends - WINDOW, 0)]) / np.minimum(ends, WINDOW)


class Rolling(Aggregate):
    def __init__(self) -> None:
        self._recent, self._highest = np.empty(0), -np.inf

    def push(self, values: Doubles) -> Doubles:
        scores = np.append(self._recent, values[:, 0])
        means = _window_means(scores)
        if len(whole := means[WINDOW - 1 :]):
            whole[:] = np.maximum(np.maximum.accumulate(whole), self._highest)
            self._highest = whole[-1]
        self._recent = scores[1 - WINDOW :]
        return means[-len(values) :, None]

    def weights(self, values: Doubles) -> Doubles:
        size, weights = min(len(values), WINDOW), np.zeros(len(values))
        start = int(_window_means(values[:, 0])[size - 1 :].argmax())
        weights[start : start + size] = 1 / size
        return weights


AGGREGATES: dict[str, type[Aggregate]] = {
    "mean": Mean,
    "max": Max,
    "last": Last,
    "softmax": Softmax,
    "attention": Attention,
    "rolling": Rolling,
    "multimax": Max,
}
