"""Metrics of (rows, classes) log-probabilities against each row's class. Each equals scikit-learn's."""

import numpy as np
from scipy import sparse

from analyses.evaluation.bootstrap import Compute, Sample, Statistic, effective_count, mean_ratio
from analyses.utils.arrays import Array


def _tally(bins: Array, units: Array, n_bins: int) -> Compute:
    """(bins, resamples): how often the rows of each bin were drawn."""
    width = int(units.max(initial=0)) + 1
    matrix = sparse.csr_array((np.ones(len(bins)), (bins, units)), shape=(n_bins, width))
    return lambda counts: matrix @ counts[:width]


def _over_classes(compute: Compute, sample: Sample, reach: float = 1.0) -> Statistic:
    """A mean over classes, in which a row of a rare class weighs more."""
    weights = 1 / np.bincount(sample.labels)[sample.labels]
    return Statistic(compute, effective_count(sample.units, weights), reach=reach)


def confusion(sample: Sample) -> Array:
    """(true class, predicted class) counts."""
    size = sample.scores.shape[1]
    return np.bincount(sample.labels * size + sample.scores.argmax(axis=1), minlength=size**2).reshape(
        size, size
    )


def balanced_accuracy(sample: Sample) -> Statistic:
    labels, units, size = sample.labels, sample.units, sample.scores.shape[1]
    is_right = sample.scores.argmax(axis=1) == labels
    hits, true = _tally(labels[is_right], units[is_right], size), _tally(labels, units, size)
    return _over_classes(lambda counts: mean_ratio(hits(counts), true(counts)), sample)


def macro_f1(sample: Sample) -> Statistic:
    labels, units, size = sample.labels, sample.units, sample.scores.shape[1]
    predicted = sample.scores.argmax(axis=1)
    hits = _tally(labels[predicted == labels], units[predicted == labels], size)
    both = _tally(np.append(labels, predicted), np.tile(units, 2), size)
    return _over_classes(lambda counts: mean_ratio(2 * hits(counts), both(counts)), sample)


def _wins_and_pairs(scores: Array, labels: Array, units: Array) -> Compute:
    """(2, classes, resamples), against the rest. Only the few rows that outscore some row of a class are visited."""
    order = np.lexsort([scores[np.arange(len(labels)), labels], labels])
    present, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    bins, rivals = [], []
    for label, start, size in zip(present, starts, sizes, strict=True):
        rising, others = scores[order[start : start + size], label], np.flatnonzero(labels != label)
        for side in ("left", "right"):  # so that a tie counts a half
            passed = np.searchsorted(rising, scores[others, label], side)
            bins.append(start + passed[passed > 0] - 1)
            rivals.append(units[others[passed > 0]])
    passing = _tally(np.concatenate(bins), np.concatenate(rivals), len(labels))

    def compute(counts: Array) -> Array:
        weights, table = (
            counts[units[order]].astype(np.float64),
            np.zeros((2, scores.shape[1], counts.shape[1])),
        )
        running = np.cumsum(weights, axis=0)
        up_to = running - np.repeat((running - weights)[starts], sizes, axis=0)
        members = np.add.reduceat(weights, starts)
        pairs = members * (running[-1] - members)
        table[:, present] = pairs - np.add.reduceat(passing(counts) * up_to, starts) / 2, pairs
        return table

    return compute


def auc_one_against_rest(sample: Sample) -> Statistic:
    """The mean over classes, each by the pairs of rows that share a fold."""
    folds = sample.fold_numbers
    members = [folds == fold for fold in np.unique(folds)]
    tables = [
        _wins_and_pairs(sample.scores[rows], sample.labels[rows], sample.units[rows]) for rows in members
    ]
    return _over_classes(
        lambda counts: mean_ratio(*np.sum([table(counts) for table in tables], axis=0)), sample, 0.5
    )
