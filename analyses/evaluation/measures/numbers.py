"""Metrics of (rows, columns) predictions against true values. Each is the mean over the columns."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from analyses.evaluation.bootstrap import Statistic, mean
from analyses.utils.arrays import Array


def r2(predicted: Array, true: Array, units: Array) -> Statistic:
    centred = true - true.mean(axis=0)
    terms = np.stack([np.square(predicted - true), centred, np.square(centred)]).swapaxes(1, 2)

    def statistic(counts: Array) -> Array:
        weights = counts[units].astype(np.float64)
        missed, sums, squares = terms @ weights
        varying = squares - sums**2 / weights.sum(axis=0)
        return np.mean(1 - missed / np.where(varying > 1e-12 * squares, varying, np.nan), axis=0)

    return statistic


def _ranker(values: Array) -> Callable[[Array], Array]:
    """From the rows' weights to their centred ranks. Equal values, and a row's copies, share the middle one."""
    order = np.argsort(values)
    _, starts, places = np.unique(values[order], return_index=True, return_inverse=True)
    places = places[np.argsort(order)]

    def ranks(weights: Array) -> Array:
        tied = weights[order] if len(starts) == len(order) else np.add.reduceat(weights[order], starts)
        running = np.cumsum(tied, axis=0)
        return (running - (tied + running[-1]) / 2)[places]

    return ranks


def spearman(predicted: Array, true: Array, units: Array) -> Statistic:
    rankers = [(_ranker(ours), _ranker(theirs)) for ours, theirs in zip(predicted.T, true.T, strict=True)]

    def statistic(counts: Array) -> Array:
        weights, each = counts[units].astype(np.float64), []
        for one, other in ((first(weights), second(weights)) for first, second in rankers):
            both, own, its = (
                np.einsum("ij,ij,ij->j", weights, *two) for two in ((one, other), (one, one), (other, other))
            )
            each.append(both / np.sqrt(own * its))
        return np.mean(each, axis=0)

    return statistic


def mean_absolute_error(predicted: Array, true: Array, units: Array) -> Statistic:
    return mean(np.abs(predicted - true).mean(axis=1), units)


def error_of_median(true: Array) -> float:
    """The least mean absolute error of any constant prediction."""
    return float(np.abs(true - np.median(true, axis=0)).mean())


def largest_miss(predicted: Array, true: Array) -> float:
    """The largest share of a column's squared error that one row has."""
    missed = np.square(predicted - true)
    totals = missed.sum(axis=0)
    return float((missed.max(axis=0) / np.where(totals, totals, 1)).max())
