"""Metrics of scores against a target. To add one, define a `Metric` and list it in `EXTRA`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from analyses.data.targets import Target
from analyses.evaluation.bootstrap import Resamples, Statistic, estimates, mean
from analyses.evaluation.measures import classes, numbers
from analyses.results import Estimate
from analyses.utils.arrays import Array
from featurestore.errors import Caution, WarningCode

FALSE_POSITIVE_RATES = (0.01, 0.05)
_FEW_ABOVE = 10


@dataclass(frozen=True, eq=False)
class Sample:
    """Scored rows. A score above 0 predicts label 1. For classes and numbers a row has a vector of scores."""

    scores: Array
    labels: Array
    units: Array  # for each row, what the bootstrap draws
    is_logit: bool = False
    control: Sample | None = None  # other rows, whose negatives set the thresholds


@dataclass(frozen=True)
class Metric:
    """`weighted(sample)` is the metric as a function of how often each of the sample's units was drawn."""

    name: str
    weighted: Callable[[Sample], Statistic]
    chance: float = np.nan  # its value for scores that say nothing, unless that depends on the labels
    applies: Callable[[Sample], bool] = lambda sample: True
    chance_of: Callable[[Array], float] | None = None  # from the labels, where it does
    bounds: tuple[float, float] = (0.0, 1.0)

    def chance_for(self, labels: Array) -> float:
        return self.chance_of(labels) if self.chance_of else self.chance

    @property
    def bounds_of_difference(self) -> tuple[float, float]:
        return self.bounds[0] - self.bounds[1], self.bounds[1] - self.bounds[0]

    def of(self, scores: Array, labels: Array) -> float:
        """With every row counted once."""
        statistic = self.weighted(Sample(scores, labels, np.zeros(len(scores), dtype=np.intp)))
        return float(statistic(np.ones((1, 1), dtype=np.int16))[0])

    def within_folds(self, scores: Array, labels: Array, folds: Array) -> float | None:
        """The mean over the folds whose labels vary."""
        masks = [folds == fold for fold in np.unique(folds)]
        each = [self.of(scores[mask], labels[mask]) for mask in masks if np.ptp(labels[mask])]
        return float(np.mean(each)) if each else None


def _auc(sample: Sample) -> Statistic:
    """The chance that a positive outscores a negative. A tie counts a half."""
    scores, order = sample.scores, np.argsort(sample.scores)
    negatives, positives = order[sample.labels[order] == 0], order[sample.labels[order] == 1]
    below = np.searchsorted(scores[negatives], scores[positives], "left")
    up_to = np.searchsorted(scores[negatives], scores[positives], "right")
    has_ties = (below != up_to).any()
    negatives, positives = sample.units[negatives], sample.units[positives]

    def statistic(counts: Array) -> Array:
        beaten = np.zeros((len(negatives) + 1, counts.shape[1]), dtype=np.int32)
        np.cumsum(counts[negatives], axis=0, dtype=np.int32, out=beaten[1:])
        weights = counts[positives].astype(np.float64)
        wins = (beaten[below] + beaten[up_to]) / 2 if has_ties else beaten[below].astype(np.float64)
        return np.einsum("ij,ij->j", weights, wins) / (weights.sum(axis=0) * beaten[-1])

    return statistic


def _average_precision(sample: Sample) -> Statistic:
    order = np.argsort(-sample.scores, kind="stable")
    labels, units = sample.labels[order], sample.units[order]
    tie_ends = np.flatnonzero(np.diff(sample.scores[order], append=-np.inf))

    def statistic(counts: Array) -> Array:
        weights = counts[units].astype(np.float64)
        hits = np.cumsum(weights * labels[:, None], axis=0)[tie_ends]
        precision = hits / np.maximum(np.cumsum(weights, axis=0)[tie_ends], 1)
        return (np.diff(hits, axis=0, prepend=0) * precision).sum(axis=0) / hits[-1]

    return statistic


def _flagged_share(fpr: float, label: int, sample: Sample) -> Statistic:
    """Of the rows with this label. Each resample sets its own threshold."""
    reference, own = sample.control or sample, sample.labels == label
    negatives = np.flatnonzero(reference.labels == 0)
    negatives = negatives[np.argsort(-reference.scores[negatives], kind="stable")]

    def statistic(counts: Array) -> Array:
        passed = np.cumsum(counts[reference.units[negatives]], axis=0)
        cuts = reference.scores[negatives][np.argmax(passed > fpr * passed[-1] + 1e-9, axis=0)]
        weights = counts[sample.units[own]].astype(np.float64)
        share = (weights * (sample.scores[own, None] > cuts)).sum(axis=0) / weights.sum(axis=0)
        return np.where(passed[-1] > 0, share, np.nan)

    return statistic


def _rates_at(fpr: float) -> list[Metric]:
    at = f"at_{100 * fpr:g}pct_fpr"
    return [
        Metric(f"tpr_{at}", partial(_flagged_share, fpr, 1)),
        Metric(f"test_fpr_{at}", partial(_flagged_share, fpr, 0), applies=lambda s: s.control is not None),
    ]


def _measure(name: str, measure: Callable[[Array, Array, Array], Statistic], **facts: Any) -> Metric:
    return Metric(name, lambda sample: measure(sample.scores, sample.labels, sample.units), **facts)


def _of_column(metric: Metric, index: int, name: str) -> Metric:
    def weighted(sample: Sample) -> Statistic:
        return metric.weighted(Sample(sample.scores[:, [index]], sample.labels[:, [index]], sample.units))

    return replace(
        metric,
        name=f"{metric.name}[{name}]",
        weighted=weighted,
        chance_of=lambda true: metric.chance_for(true[:, [index]]),
    )


AUC = Metric("auc", _auc, chance=0.5)
# By the target's kind: what a question reports and its choices inside the folds maximise, and what `metrics` adds.
HEADLINE = {
    "binary": AUC,
    "classes": _measure("accuracy", classes.accuracy, chance_of=classes.commonest_share),
    "number": _measure("r2", numbers.r2, chance=0.0, bounds=(-np.inf, 1.0)),
}
EXTRA = {
    "binary": [
        Metric("accuracy", lambda s: mean((s.scores > 0) == s.labels, s.units)),
        Metric("average_precision", _average_precision),
        Metric(
            "brier", lambda s: mean((expit(s.scores) - s.labels) ** 2, s.units), applies=lambda s: s.is_logit
        ),
        *(metric for fpr in FALSE_POSITIVE_RATES for metric in _rates_at(fpr)),
    ],
    "classes": [
        _measure("balanced_accuracy", classes.balanced_accuracy, chance_of=classes.one_in_all),
        _measure("macro_f1", classes.macro_f1, chance_of=classes.one_in_all),
        _measure("auc_ovr", classes.auc_one_against_rest, chance=0.5),
    ],
    "number": [
        _measure("spearman", numbers.spearman, chance=0.0, bounds=(-1.0, 1.0)),
        _measure("mae", numbers.mean_absolute_error, chance_of=numbers.error_of_median, bounds=(0.0, np.inf)),
    ],
}


def all_of(target: Target) -> list[Metric]:
    """The headline and the others. Several numeric columns get each of them alone too, as `r2[latitude]`."""
    found = [HEADLINE[target.kind], *EXTRA[target.kind]]
    columns = target.names if target.kind == "number" and len(target.names) > 1 else ()
    return found + [_of_column(metric, *column) for metric in found for column in enumerate(columns)]


def estimate(metrics: Iterable[Metric], sample: Sample, bootstrap: int, seed: int) -> dict[str, Estimate]:
    """Those of the metrics that apply, each with its interval."""
    control = sample.control
    resamples = Resamples([sample.units, *([control.units] if control else [])], bootstrap, seed)
    control = control and replace(control, units=resamples.units[1])
    sample = replace(sample, units=resamples.units[0], control=control)
    return estimates(
        {each.name: each.weighted(sample) for each in metrics if each.applies(sample)}, resamples
    )


def allowed_above(n_negatives: int, fpr: float) -> int:
    return min(int(fpr * n_negatives + 1e-9), n_negatives - 1)


def threshold(negatives: Array, fpr: float) -> float:
    """The lowest score above which lie at most `fpr` of the negatives."""
    return float(np.sort(negatives)[::-1][allowed_above(len(negatives), fpr)])


def few_above(negatives: Array, fpr: float, name: str) -> list[Caution]:
    above = int((negatives > threshold(negatives, fpr)).sum())
    message = (
        f"Just {above} of the {len(negatives)} negatives of {name} lie above the threshold for a false-positive "
        f"rate of {100 * fpr:g}%, so it is rough. It takes about {_FEW_ABOVE / fpr:.0f} negatives."
    )
    return [Caution(WarningCode.FEW_NEGATIVES, message)] if above < _FEW_ABOVE else []
