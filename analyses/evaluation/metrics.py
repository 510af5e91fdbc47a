"""Metrics of scores against a target. To add one, define a `Metric` and list it in `EXTRA`.

For a binary target a row has one score. For classes it has a log-probability of each, and each metric equals
scikit-learn's. For numbers it has a prediction of each column, and a metric is the mean over the columns.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import expit

from analyses.data.targets import Target
from analyses.evaluation.bootstrap import Compute, Resamples, Statistic, effective_count, estimates, mean
from analyses.results import Estimate
from analyses.utils.arrays import Array

FALSE_POSITIVE_RATES = (0.01, 0.05)


@dataclass(frozen=True, eq=False)
class Sample:
    """Scored rows. A score above 0 predicts label 1. For classes and numbers a row has a vector of scores."""

    scores: Array
    labels: Array
    units: Array  # for each row, what the bootstrap draws
    is_logit: bool = False
    control: "Sample | None" = None  # other rows, whose negatives set the thresholds
    folds: Array | None = None  # if given, an AUC compares only rows of the same fold

    @property
    def fold_numbers(self) -> Array:
        """Each row's fold, numbered from 0."""
        if self.folds is None:
            return np.zeros(len(self.labels), dtype=np.intp)
        return np.unique(self.folds, return_inverse=True)[1]

    def standardised(self, by: "Sample | None" = None) -> "Sample":
        """Shifted and scaled so that each fold's scores in `by`, by default its own, have mean 0 and SD 1."""
        by, scores = by or self, self.scores.copy()
        for fold in np.unique(np.asarray(by.folds)):
            tested, is_in_fold = by.scores[by.folds == fold], self.folds == fold
            scores[is_in_fold] = (scores[is_in_fold] - tested.mean()) / (tested.std() or 1)
        return replace(self, scores=scores, control=self.control and self.control.standardised(by))


def _mean_ratio(numerators: Array, denominators: Array) -> Array:
    """The mean along the first axis, over the ratios that are defined."""
    return (numerators / np.maximum(denominators, 1)).sum(axis=0) / (denominators > 0).sum(axis=0)


def auc(sample: Sample, by_pairs: bool = False) -> Statistic:
    """The chance that a positive outscores a negative of its fold. A tie counts a half.

    Each fold that has both labels weighs the same, or with `by_pairs` as much as it has pairs.
    """
    labels, folds = sample.labels, sample.fold_numbers
    sizes = np.array([np.bincount(folds, labels == label) for label in (0, 1)], dtype=np.intp)
    is_mixed = sizes.min(axis=0) > 0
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
        return wins.sum(axis=0) / pairs.sum(axis=0) if by_pairs else _mean_ratio(wins, pairs)

    row_weights = sizes[1 - labels, folds] if by_pairs else 1 / np.maximum(sizes[labels, folds], 1)
    n_groups = min(effective_count(sample.units[rows], row_weights[rows]) for rows in (negatives, positives))
    return Statistic(compute, n_groups, reach=0.5)


def _auc_value(scores: Array, labels: Array, folds: Array | None) -> float:
    """The value of `auc`, from the positives' ranks within their folds."""
    order = np.argsort(scores)
    if folds is None:
        folds = np.zeros(len(scores), dtype=np.intp)
    else:
        folds = folds - folds.min()
        order = order[np.argsort(folds[order].astype(np.min_scalar_type(folds.max())), kind="stable")]
    scores, is_positive, folds = scores[order], labels[order] == 1, folds[order]
    is_first = np.ones(len(scores) + 1, dtype=bool)  # of a run of tied rows
    is_first[1:-1] = (scores[1:] != scores[:-1]) | (folds[1:] != folds[:-1])
    edges = is_first.nonzero()[0]
    ranks = ((edges[1:] + edges[:-1] - 1) / 2).repeat(edges[1:] - edges[:-1])
    sizes, positives = np.bincount(folds), np.bincount(folds, is_positive)
    wins = np.bincount(folds, ranks * is_positive) - positives * (
        sizes.cumsum() - sizes + (positives - 1) / 2
    )
    pairs = positives * (sizes - positives)
    return float(_mean_ratio(wins[pairs > 0], pairs[pairs > 0])) if pairs.any() else np.nan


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
    return _over_classes(lambda counts: _mean_ratio(hits(counts), true(counts)), sample)


def macro_f1(sample: Sample) -> Statistic:
    labels, units, size = sample.labels, sample.units, sample.scores.shape[1]
    predicted = sample.scores.argmax(axis=1)
    hits = _tally(labels[predicted == labels], units[predicted == labels], size)
    both = _tally(np.append(labels, predicted), np.tile(units, 2), size)
    return _over_classes(lambda counts: _mean_ratio(2 * hits(counts), both(counts)), sample)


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
        lambda counts: _mean_ratio(*np.sum([table(counts) for table in tables], axis=0)), sample, 0.5
    )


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


@dataclass(frozen=True)
class Metric:
    """`weighted(sample)` is the metric as a function of how often each of the sample's units was drawn."""

    name: str
    weighted: Callable[[Sample], Statistic]
    chance_for: Callable[[Array], float] = lambda labels: np.nan  # its value for scores that say nothing
    applies: Callable[[Sample], bool] = lambda sample: True

    def of(self, scores: Array, labels: Array, folds: Array | None = None) -> float:
        """Its value, or NaN where that is undefined. With `folds`, an AUC is the mean of the folds' own."""
        if self.weighted is auc and len(scores):  # choices inside the folds ask for thousands
            return _auc_value(scores, labels, folds)
        return self.weighted(Sample(scores, labels, np.zeros(len(scores), dtype=np.intp), folds=folds)).value


def _rates_at(fpr: float) -> list[Metric]:
    at = f"at_{100 * fpr:g}pct_fpr"
    return [
        Metric(f"tpr_{at}", partial(flagged_share, fpr, 1)),
        Metric(f"test_fpr_{at}", partial(flagged_share, fpr, 0), applies=lambda s: s.control is not None),
    ]


def _of_column(metric: Metric, index: int, name: str) -> Metric:
    return Metric(
        f"{metric.name}[{name}]",
        lambda s: metric.weighted(Sample(s.scores[:, [index]], s.labels[:, [index]], s.units)),
        lambda labels: metric.chance_for(labels[:, [index]]),
    )


AUC = Metric("auc", auc, lambda _: 0.5)
# By the target's kind: what a query reports and its choices inside the folds maximise, and what `metrics` adds.
HEADLINE = {
    "binary": AUC,
    "classes": Metric(
        "accuracy",
        lambda s: mean(s.scores.argmax(axis=1) == s.labels, s.units),
        lambda labels: float(np.bincount(labels).max() / len(labels)),
    ),
    "number": Metric("r2", r2, lambda _: 0.0),
}
EXTRA = {
    "binary": [
        Metric("accuracy", lambda s: mean((s.scores > 0) == s.labels, s.units)),
        Metric("average_precision", average_precision),
        Metric("brier", brier, applies=lambda s: s.is_logit),
        *(metric for fpr in FALSE_POSITIVE_RATES for metric in _rates_at(fpr)),
    ],
    "classes": [
        Metric("balanced_accuracy", balanced_accuracy, lambda labels: 1 / len(np.unique(labels))),
        Metric("macro_f1", macro_f1, lambda labels: 1 / len(np.unique(labels))),
        Metric("auc_ovr", auc_one_against_rest, AUC.chance_for),
    ],
    "number": [
        Metric("spearman", spearman, lambda _: 0.0),
        Metric("mae", mean_absolute_error, error_of_median),
    ],
}


def all_of(target: Target) -> list[Metric]:
    """The headline and the others. Several numeric columns get each of them alone too, as `r2[latitude]`."""
    overall = [HEADLINE[target.kind], *EXTRA[target.kind]]
    columns = target.names if target.kind == "number" and len(target.names) > 1 else ()
    return overall + [_of_column(metric, *column) for metric in overall for column in enumerate(columns)]


def estimate(
    metrics: Iterable[Metric],
    sample: Sample,
    bootstrap: int,
    seed: int,
    halves: Sequence[Sample] | None = None,
) -> dict[str, Estimate]:
    """Those of the metrics that apply, each with its interval: a refit one, if the `halves`' samples are given."""
    control = sample.control
    resamples = Resamples([sample.units, *([control.units] if control else [])], bootstrap, seed)
    control = control and replace(control, units=resamples.units[1])
    sample = replace(sample, units=resamples.units[0], control=control)

    def statistic(metric: Metric) -> Statistic:
        whole = metric.weighted(sample)
        return whole if halves is None else whole.with_refits([metric.weighted(half) for half in halves])

    return estimates(
        {metric.name: statistic(metric) for metric in metrics if metric.applies(sample)}, resamples
    )


def all_metrics(
    target: Target, samples: Sequence[Sample], bootstrap: int, seed: int, interval: str = "test"
) -> dict[str, Any]:
    """A result's fields for classes or numbers, from the test rows' sample and then one for each of any halves."""
    sample, halves = samples[0], samples[1:] if interval == "refit" else None
    return {
        "names": list(target.names),
        "metrics": estimate(all_of(target), sample, bootstrap, seed, halves),
        "chance_levels": {metric.name: metric.chance_for(sample.labels) for metric in all_of(target)},
        "confusion": confusion(sample).tolist() if target.kind == "classes" else None,
    }
