"""Metrics of one score for each row against labels 0 and 1."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from analyses.evaluation.bootstrap import Sample, Statistic, effective_count, mean, mean_ratio
from analyses.utils.arrays import Array


def auc(sample: Sample, by_pairs: bool = False) -> Statistic:
    """The chance that a positive outscores a negative of its fold. A tie counts a half.

    Each fold that has both labels weighs the same, or with `by_pairs` as much as it has pairs.
    """
    labels, folds = sample.labels, sample.fold_numbers
    sizes = np.array([np.bincount(folds, labels == label) for label in (0, 1)], dtype=np.intp)
    is_mixed = sizes.all(axis=0)
    keys = folds * len(labels) + np.unique(sample.scores, return_inverse=True)[1]
    order = np.argsort(keys)
    negatives, positives = (order[(labels[order] == label) & is_mixed[folds[order]]] for label in (0, 1))
    below, up_to = (np.searchsorted(keys[negatives], keys[positives], side) for side in ("left", "right"))
    has_ties = (below != up_to).any()
    negative_ends, positive_ends = sizes[:, is_mixed].cumsum(axis=1)

    def by_fold(values: Array) -> Array:
        return np.stack([part.sum(axis=0) for part in np.split(values, positive_ends[:-1])])

    def compute(counts: Array) -> Array:
        beaten = np.zeros((len(negatives) + 1, counts.shape[1]), dtype=np.int32)
        np.cumsum(counts[sample.units[negatives]], axis=0, dtype=np.int32, out=beaten[1:])
        weights = counts[sample.units[positives]].astype(np.float64)
        n_positive, edges = by_fold(weights), beaten[np.append(0, negative_ends)]
        weights *= (beaten[below] + beaten[up_to]) / 2 if has_ties else beaten[below]
        wins, pairs = by_fold(weights) - n_positive * edges[:-1], n_positive * np.diff(edges, axis=0)
        return wins.sum(axis=0) / pairs.sum(axis=0) if by_pairs else mean_ratio(wins, pairs)

    row_weights = sizes[1 - labels, folds] if by_pairs else 1 / np.maximum(sizes[labels, folds], 1)
    n_groups = min(effective_count(sample.units[rows], row_weights[rows]) for rows in (negatives, positives))
    return Statistic(compute, n_groups, reach=0.5)


def _fewest_groups(sample: Sample) -> float:
    return min(effective_count(sample.units[sample.labels == label]) for label in (0, 1))


def average_precision(sample: Sample) -> Statistic:
    order = np.argsort(-sample.scores, kind="stable")
    labels, units = sample.labels[order], sample.units[order]
    tie_ends = np.flatnonzero(np.diff(sample.scores[order], append=-np.inf))

    def compute(counts: Array) -> Array:
        weights = counts[units].astype(np.float64)
        hits = np.cumsum(weights * labels[:, None], axis=0)[tie_ends]
        precision = hits / np.maximum(np.cumsum(weights, axis=0)[tie_ends], 1)
        return (np.diff(hits, axis=0, prepend=0) * precision).sum(axis=0) / hits[-1]

    return Statistic(compute, _fewest_groups(sample))


def brier(sample: Sample) -> Statistic:
    return replace(mean((expit(sample.scores) - sample.labels) ** 2, sample.units), reach=1.0)


def flagged_share(fpr: float, label: int, sample: Sample) -> Statistic:
    """Of the rows with this label, above the threshold for `fpr`. Each resample sets its own threshold.

    No resample's threshold lies above the highest negative, though the true one may. So the lower bound counts
    one more negative, above every score.
    """
    reference, is_counted = sample.control or sample, sample.labels == label
    negatives = np.flatnonzero(reference.labels == 0)
    negatives = negatives[np.argsort(-reference.scores[negatives], kind="stable")]

    def compute(counts: Array, unseen: int = 0) -> Array:
        passed = unseen + np.cumsum(counts[reference.units[negatives]], axis=0)
        allowed = fpr * passed[-1] + 1e-9
        cuts = np.where(
            unseen > allowed, np.inf, reference.scores[negatives][np.argmax(passed > allowed, axis=0)]
        )
        weights = counts[sample.units[is_counted]].astype(np.float64)
        share = (weights * (sample.scores[is_counted, None] > cuts)).sum(axis=0) / weights.sum(axis=0)
        return np.where(passed[-1] > 0, share, np.nan)

    n_groups = min(map(effective_count, (sample.units[is_counted], reference.units[negatives])))
    return Statistic(compute, n_groups, lowest=partial(compute, unseen=1))
