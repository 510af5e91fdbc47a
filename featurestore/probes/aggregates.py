"""How a chain's tokens make one score, a run of tokens at a time. None keeps more as the chain grows.

Each takes (tokens, outputs) from a probe's last layer. With z a token's first output, the chain's score is:

    mean, max, last   that of z
    softmax           the mean of z, weighted by softmax(z / TEMPERATURE)
    attention         the mean of z, weighted by the softmax of the second output
    rolling           the largest mean of z over WINDOW neighbours; in a shorter chain, the mean
    multimax          the sum, over the outputs, of each one's maximum

`mean`, `max` and `last` treat each column alone, so they pool states too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Doubles = NDArray[np.float64]
Pushed = tuple[Doubles, tuple[Any, ...]]

TEMPERATURE = 5.0
WINDOW = 40


class Aggregate(NamedTuple):
    # From the next tokens' values, and what the last call kept of those before: for each token the result up to and
    # including it, whose columns add up to the score, and what to keep.
    push: Callable[..., Pushed]
    weights: Callable[[Doubles], Doubles]  # from a whole chain's values, each token's share in its score


def _mean(values: Doubles, origin: Doubles | None = None, total: Any = 0, count: int = 0) -> Pushed:
    origin = values[0].copy() if origin is None else origin  # so that equal values have exactly that mean
    sums, counts = total + np.cumsum(values - origin, axis=0), count + np.arange(1, len(values) + 1)
    return origin + sums / counts[:, None], (origin, sums[-1].copy(), count + len(values))


def _max(values: Doubles, highest: Any = -np.inf) -> Pushed:
    so_far = np.maximum(np.maximum.accumulate(values, axis=0), highest)
    return so_far, (so_far[-1].copy(),)


def _max_weights(values: Doubles) -> Doubles:
    return np.bincount(values.argmax(axis=0), minlength=len(values)) / values.shape[1]


def _attention(values: Doubles, mean: Any = (), logit: Any = ()) -> Pushed:
    """All earlier tokens count as one, with their weighted mean and the logarithm of their total weight."""
    scores, logits = np.append(mean, values[:, 0]), np.append(logit, values[:, 1])
    totals, least = np.logaddexp.accumulate(logits), scores.min()
    with np.errstate(divide="ignore"):  # sums of logarithms, since a late token may outweigh all before it
        means = least + np.exp(np.logaddexp.accumulate(logits + np.log(scores - least)) - totals)
    return means[-len(values) :, None], (means[-1], totals[-1])


def _softmax(values: Doubles, *kept: float) -> Pushed:
    return _attention(values / [1, TEMPERATURE], *kept)


def _shares(logits: Doubles) -> Doubles:
    return np.exp(logits - np.logaddexp.reduce(logits))


def _window_means(scores: Doubles) -> Doubles:
    """Of the window that ends at each score. The first ones are shorter."""
    sums, ends = np.append(0, np.cumsum(scores - scores[0])), np.arange(1, len(scores) + 1)
    return scores[0] + (sums[ends] - sums[np.maximum(ends - WINDOW, 0)]) / np.minimum(ends, WINDOW)


def _rolling(values: Doubles, recent: Any = (), highest: float = -np.inf) -> Pushed:
    scores = np.append(recent, values[:, 0])
    means = _window_means(scores)
    whole = means[WINDOW - 1 :]
    whole[:] = np.maximum(np.maximum.accumulate(whole), highest)
    return means[-len(values) :, None], (scores[1 - WINDOW :], whole.max(initial=highest))


def _rolling_weights(values: Doubles) -> Doubles:
    size = min(len(values), WINDOW)
    places = np.arange(len(values)) - _window_means(values[:, 0])[size - 1 :].argmax()
    return ((places >= 0) & (places < size)) / size


AGGREGATES = {
    "mean": Aggregate(_mean, lambda values: np.full(len(values), 1 / len(values))),
    "max": Aggregate(_max, _max_weights),
    "last": Aggregate(lambda values: (values, ()), lambda values: np.append(np.zeros(len(values) - 1), 1)),
    "softmax": Aggregate(_softmax, lambda values: _shares(values[:, 0] / TEMPERATURE)),
    "attention": Aggregate(_attention, lambda values: _shares(values[:, 1])),
    "rolling": Aggregate(_rolling, _rolling_weights),
    "multimax": Aggregate(_max, _max_weights),
}
