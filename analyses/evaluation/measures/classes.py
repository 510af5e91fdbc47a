"""Metrics of (rows, classes) log-probabilities against each row's class. Each equals scikit-learn's."""

from __future__ import annotations

import numpy as np
from scipy import sparse

from analyses.evaluation.bootstrap import Statistic, mean
from analyses.utils.arrays import Array


def _tally(bins: Array, units: Array, n_bins: int) -> Statistic:
    """(bins, resamples): how often the rows of each bin were drawn."""
    width = int(units.max(initial=0)) + 1
    matrix = sparse.csr_array((np.ones(len(bins)), (bins, units)), shape=(n_bins, width))
    return lambda counts: matrix @ counts[:width]


def _macro(numerators: Array, denominators: Array) -> Array:
    """The mean ratio, over the classes where it is defined."""
    return (numerators / np.maximum(denominators, 1)).sum(axis=0) / (denominators > 0).sum(axis=0)


def confusion(scores: Array, labels: Array) -> Array:
    """(true class, predicted class) counts."""
    size = scores.shape[1]
    return np.bincount(labels * size + scores.argmax(axis=1), minlength=size**2).reshape(size, size)


def accuracy(scores: Array, labels: Array, units: Array) -> Statistic:
    return mean(scores.argmax(axis=1) == labels, units)


def balanced_accuracy(scores: Array, labels: Array, units: Array) -> Statistic:
    is_right, size = scores.argmax(axis=1) == labels, scores.shape[1]
    hits, true = _tally(labels[is_right], units[is_right], size), _tally(labels, units, size)
    return lambda counts: _macro(hits(counts), true(counts))


def macro_f1(scores: Array, labels: Array, units: Array) -> Statistic:
    predicted, size = scores.argmax(axis=1), scores.shape[1]
    hits = _tally(labels[predicted == labels], units[predicted == labels], size)
    both = _tally(np.append(labels, predicted), np.tile(units, 2), size)
    return lambda counts: _macro(2 * hits(counts), both(counts))


def auc_one_against_rest(scores: Array, labels: Array, units: Array) -> Statistic:
    """The mean over classes. Only the rows that outscore some row of a class are visited, and they are few."""
    order = np.lexsort([scores[np.arange(len(labels)), labels], labels])
    present, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    bins, rivals = [], []
    for label, start, size in zip(present, starts, sizes, strict=True):
        own, others = scores[order[start : start + size], label], np.flatnonzero(labels != label)
        for side in ("left", "right"):  # so that a tie counts a half
            passed = np.searchsorted(own, scores[others, label], side)
            bins.append(start + passed[passed > 0] - 1)
            rivals.append(units[others[passed > 0]])
    passing = _tally(np.concatenate(bins), np.concatenate(rivals), len(labels))

    def statistic(counts: Array) -> Array:
        weights = counts[units[order]].astype(np.float64)
        running = np.cumsum(weights, axis=0)
        up_to = running - np.repeat((running - weights)[starts], sizes, axis=0)
        members = np.add.reduceat(weights, starts)
        pairs = members * (running[-1] - members)
        return _macro(pairs - np.add.reduceat(passing(counts) * up_to, starts) / 2, pairs)

    return statistic


def commonest_share(labels: Array) -> float:
    """The accuracy of always naming the commonest class, which no guess without the states can beat."""
    return float(np.bincount(labels).max() / len(labels))


def one_in_all(labels: Array) -> float:
    return 1 / len(np.unique(labels))
