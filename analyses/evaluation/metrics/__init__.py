"""Metrics of scores against a target. To add one, define a `Metric` and list it in `EXTRA`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from analyses.data.targets import Target
from analyses.evaluation.bootstrap import Resamples, Statistic, estimates, mean
from analyses.evaluation.bootstrap import Sample as Sample
from analyses.evaluation.metrics import binary, classes, numbers
from analyses.results import Estimate
from analyses.utils.arrays import Array

FALSE_POSITIVE_RATES = (0.01, 0.05)


@dataclass(frozen=True)
class Metric:
    """`weighted(sample)` is the metric as a function of how often each of the sample's units was drawn."""

    name: str
    weighted: Callable[[Sample], Statistic]
    chance_for: Callable[[Array], float] = lambda labels: np.nan  # its value for scores that say nothing
    applies: Callable[[Sample], bool] = lambda sample: True

    def of(self, scores: Array, labels: Array, folds: Array | None = None) -> float:
        """Its value, or NaN where that is undefined. With `folds`, an AUC is the mean of the folds' own."""
        return self.weighted(Sample(scores, labels, np.zeros(len(scores), dtype=np.intp), folds=folds)).value


def _rates_at(fpr: float) -> list[Metric]:
    at = f"at_{100 * fpr:g}pct_fpr"
    return [
        Metric(f"tpr_{at}", partial(binary.flagged_share, fpr, 1)),
        Metric(
            f"test_fpr_{at}", partial(binary.flagged_share, fpr, 0), applies=lambda s: s.control is not None
        ),
    ]


def _of_column(metric: Metric, index: int, name: str) -> Metric:
    return Metric(
        f"{metric.name}[{name}]",
        lambda s: metric.weighted(Sample(s.scores[:, [index]], s.labels[:, [index]], s.units)),
        lambda labels: metric.chance_for(labels[:, [index]]),
    )


AUC = Metric("auc", binary.auc, lambda _: 0.5)
# By the target's kind: what a query reports and its choices inside the folds maximise, and what `metrics` adds.
HEADLINE = {
    "binary": AUC,
    "classes": Metric(
        "accuracy",
        lambda s: mean(s.scores.argmax(axis=1) == s.labels, s.units),
        lambda labels: float(np.bincount(labels).max() / len(labels)),
    ),
    "number": Metric("r2", numbers.r2, lambda _: 0.0),
}
EXTRA = {
    "binary": [
        Metric("accuracy", lambda s: mean((s.scores > 0) == s.labels, s.units)),
        Metric("average_precision", binary.average_precision),
        Metric("brier", binary.brier, applies=lambda s: s.is_logit),
        *(metric for fpr in FALSE_POSITIVE_RATES for metric in _rates_at(fpr)),
    ],
    "classes": [
        Metric("balanced_accuracy", classes.balanced_accuracy, lambda labels: 1 / len(np.unique(labels))),
        Metric("macro_f1", classes.macro_f1, lambda labels: 1 / len(np.unique(labels))),
        Metric("auc_ovr", classes.auc_one_against_rest, AUC.chance_for),
    ],
    "number": [
        Metric("spearman", numbers.spearman, lambda _: 0.0),
        Metric("mae", numbers.mean_absolute_error, numbers.error_of_median),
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
        "confusion": classes.confusion(sample).tolist() if target.kind == "classes" else None,
    }
