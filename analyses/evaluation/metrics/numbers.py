"""Metrics of (rows, columns) predictions against true values. Each is the mean over the columns."""

from dataclasses import replace

import numpy as np

from analyses.evaluation.bootstrap import Compute, Sample, Statistic, effective_count, mean
from analyses.utils.arrays import Array


def r2(sample: Sample) -> Statistic:
    centred = sample.labels - sample.labels.mean(axis=0)
    terms = np.stack([np.square(sample.scores - sample.labels), centred, np.square(centred)]).swapaxes(1, 2)

    def compute(counts: Array) -> Array:
        weights = counts[sample.units].astype(np.float64)
        missed, sums, squares = terms @ weights
        varying = squares - sums**2 / weights.sum(axis=0)
        return np.mean(1 - missed / np.where(varying > 1e-12 * squares, varying, np.nan), axis=0)

    return Statistic(compute, effective_count(sample.units), (-np.inf, 1.0))


def _ranker(values: Array) -> Compute:
    """From the rows' weights to their centred ranks. Equal values, and a row's copies, share the middle one."""
    order = np.argsort(values)
    _, starts, places = np.unique(values[order], return_index=True, return_inverse=True)
    places = places[np.argsort(order)]

    def ranks(weights: Array) -> Array:
        tied = weights[order] if len(starts) == len(order) else np.add.reduceat(weights[order], starts)
        running = np.cumsum(tied, axis=0)
        return (running - (tied + running[-1]) / 2)[places]

    return ranks


def spearman(sample: Sample) -> Statistic:
    rankers = list(zip(map(_ranker, sample.scores.T), map(_ranker, sample.labels.T), strict=True))

    def correlation(weights: Array, x: Array, y: Array) -> Array:
        xy, xx, yy = (np.einsum("ij,ij,ij->j", weights, *two) for two in ((x, y), (x, x), (y, y)))
        return xy / np.sqrt(xx * yy)

    def compute(counts: Array) -> Array:
        weights = counts[sample.units].astype(np.float64)
        return np.mean(
            [correlation(weights, first(weights), second(weights)) for first, second in rankers], axis=0
        )

    return Statistic(compute, effective_count(sample.units), (-1.0, 1.0))


def mean_absolute_error(sample: Sample) -> Statistic:
    errors = np.abs(sample.scores - sample.labels).mean(axis=1)
    return replace(
        mean(errors, sample.units), bounds=(0.0, np.inf), reach=float(sample.labels.std(axis=0).mean())
    )


def error_of_median(true: Array) -> float:
    """The least mean absolute error of any constant prediction."""
    return float(np.abs(true - np.median(true, axis=0)).mean())


def largest_miss(predicted: Array, true: Array) -> float:
    """The largest share of a column's squared error that one row has."""
    missed = np.square(predicted - true)
    totals = missed.sum(axis=0)
    return float((missed.max(axis=0) / np.where(totals, totals, 1)).max())
