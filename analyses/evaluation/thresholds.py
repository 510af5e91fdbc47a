"""A threshold with its bound, and probabilities.

A threshold holds only if it comes from scores that the saved probe itself gives to rows that it was not fitted on.
The folds' probes will not do: each has a scale of its own.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import betaincinv

from analyses.data.features import Features
from analyses.data.targets import Binary
from analyses.probes.training import TrainingSet
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.query import Fitting


class Threshold(NamedTuple):
    value: float
    fpr_bound: float  # with 95% confidence, fewer than this share of new negatives lie above it
    is_extrapolated: bool  # the negatives were too few to show so low a rate


def _copies(groups: Array) -> float:
    """The design effect if a group's scores were copies of each other."""
    sizes = np.unique(groups, return_counts=True)[1]
    return float(sizes @ sizes / len(groups))


def design_effect(scores: Array, groups: Array) -> float:
    """How many of these scores tell as much as one independent score."""
    centred, index = scores - scores.mean(), np.unique(groups, return_inverse=True)[1]
    effect = np.square(np.bincount(index, centred)).sum() / (centred @ centred or 1)
    return float(np.clip(effect, 1, _copies(groups)))


def fit_threshold(scores: Array, groups: Array, fpr: float) -> Threshold:
    """The score that a share `fpr` of new negatives exceed, on average over draws of these negatives.

    On average k / (n + 1) of new negatives exceed the k-th highest of n. So this is the score of rank fpr × (n + 1),
    between two neighbours where that is no whole number. Negatives of one group count for fewer, by their design
    effect. Below rank 1 the tail is taken for exponential, which errs towards fewer flags on the usual scores.

    Args:
        scores: (negatives,), from rows that the probe was not fitted on: held-out ones, or any other traffic.
        groups: (negatives,). Those of different groups must be independent.
        fpr: The wanted false-positive rate, between 0 and 1.
    """
    n, falling = len(scores), np.sort(scores)[::-1]
    effect, copies = design_effect(scores, groups), _copies(groups)
    rank = min(fpr * (n / effect + 1), n / effect)
    # The mean of the scores that make up one independent negative at this rank.
    start = max(rank - 1, 0) * effect
    shares = np.diff(np.clip(np.arange(n + 1), start, start + effect))
    value = falling[int(start)] + shares @ (falling - falling[int(start)]) / effect
    value += scores.std() * np.log(max(1 / rank, 1))
    # For independent negatives, the share above their k-th highest has a beta distribution.
    above = (scores > value).sum() / copies
    return Threshold(float(value), float(betaincinv(above + 1, n / copies - above, 0.95)), rank < 1 - 1e-9)


def fit_calibration(scores: Array, labels: Array, execution: Execution) -> tuple[float, float]:
    """The slope and intercept of Platt scaling (Platt, 1999), whose soft labels keep separable classes finite."""
    n, n_positive = len(labels), labels.sum()
    soft = np.where(labels, (n_positive + 1) / (n_positive + 2), 1 / (n - n_positive + 2))
    twice = TrainingSet(
        Features(scores[:, None]),
        np.tile(np.arange(n), 2),
        Fitting(balanced=False),
        execution,
        row_weights=np.concatenate([1 - soft, soft]),
    )
    line = twice.fit_penalised(Binary(np.repeat([0, 1], n)), 100.0, squared=False)
    intercept, at_one = line.score(np.array([[0.0], [1.0]])).tolist()
    if at_one > intercept:
        return at_one - intercept, intercept
    # A falling line would call the flagged rows the safest. With no signal, every row gets the base rate.
    return 0.0, float(np.log(soft.sum() / (1 - soft).sum()))
