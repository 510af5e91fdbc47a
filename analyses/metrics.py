"""Metrics beyond the AUC, each with a bootstrap interval."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from analyses import statistics
from analyses.lapack import Array
from analyses.results import Estimate, Roc

FALSE_POSITIVE_RATES = (0.01, 0.05)
_FEW_ABOVE = 10
_ROC_POINTS = 1000


class Sample(NamedTuple):
    scores: Array
    labels: Array
    units: Array  # what the bootstrap draws


def estimates(
    statistic: Callable[[Array], dict[str, Array]], resamples: statistics.Resamples
) -> dict[str, Estimate]:
    """Figures that are functions of the units' counts. Those that the data leaves undefined are left out."""
    with np.errstate(invalid="ignore", divide="ignore"):
        values = statistic(np.ones((resamples.n_units, 1), dtype=np.int16))
    drawn = resamples.apply(lambda counts: np.stack(list(statistic(counts).values()))).reshape(
        len(values), -1
    )
    found = {}
    for (name, value), own in zip(values.items(), drawn, strict=True):
        low, high = statistics.percentile_interval(own)
        if np.isfinite(value[0]):
            found[name] = Estimate(value=float(value[0]), ci_low=low, ci_high=high)
    return found


def share(weights: Array, holds: Array, among: Array | None = None) -> Array:
    """The weighted mean of `holds` over the rows `among`, for each column of weights."""
    weights, holds = (weights, holds) if among is None else (weights[among], holds[among])
    return (weights * holds.reshape(len(weights), holds.shape[1] if holds.ndim > 1 else 1)).sum(
        0
    ) / weights.sum(0)


def few_above(negatives: Array, fpr: float, name: str) -> list[str]:
    above = int((negatives > statistics.threshold(negatives, fpr)).sum())
    if above >= _FEW_ABOVE:
        return []
    return [
        f"Just {above} of the {len(negatives)} negatives of {name} lie above the threshold for a false-positive "
        f"rate of {100 * fpr:g}%, so it is rough. It takes about {_FEW_ABOVE / fpr:.0f} negatives."
    ]


def more_metrics(
    test: Sample, control: Sample | None, is_logit: bool, bootstrap: int, seed: int
) -> dict[str, Estimate]:
    """A score above 0 predicts label 1. Each resample sets its own thresholds, on `control` if there is one."""
    reference = control or test
    resamples = statistics.Resamples([test.units, *([control.units] if control else [])], bootstrap, seed)
    order = np.argsort(-test.scores, kind="stable")
    scores, labels, units = test.scores[order], test.labels[order], resamples.units[0][order]
    tie_ends = np.flatnonzero(np.diff(scores, append=-np.inf))
    negatives = np.flatnonzero(reference.labels == 0)
    negatives = negatives[np.argsort(-reference.scores[negatives], kind="stable")]

    def statistic(counts: Array) -> dict[str, Array]:
        weights = counts[units].astype(np.float64)
        hits, flagged = (
            np.cumsum(weights * labels[:, None], axis=0)[tie_ends],
            np.cumsum(weights, axis=0)[tie_ends],
        )
        precision = hits / np.maximum(flagged, 1)
        found = {
            "accuracy": share(weights, (scores > 0) == labels),
            "average_precision": (np.diff(hits, axis=0, prepend=0) * precision).sum(axis=0) / hits[-1],
        }
        if is_logit:
            found["brier"] = share(weights, (expit(scores) - labels) ** 2)
        passed = np.cumsum(counts[resamples.units[-1][negatives]], axis=0)
        for fpr in FALSE_POSITIVE_RATES:
            cuts = reference.scores[negatives][np.argmax(passed > fpr * passed[-1] + 1e-9, axis=0)]
            is_above = np.where(passed[-1] > 0, scores[:, None] > cuts, np.nan)
            found[f"tpr_at_{100 * fpr:g}pct_fpr"] = share(weights, is_above, labels == 1)
            if control:
                found[f"test_fpr_at_{100 * fpr:g}pct_fpr"] = share(weights, is_above, labels == 0)
        return found

    return estimates(statistic, resamples)


def roc(scores: Array, labels: Array) -> Roc:
    """The curve's corners, thinned evenly where there are very many."""
    order = np.argsort(-scores, kind="stable")
    ends = np.flatnonzero(np.diff(scores[order], append=-np.inf))
    hits, misses = (np.append(0, np.cumsum(labels[order] == label)[ends]) for label in (1, 0))
    up, across = np.diff(hits), np.diff(misses)
    corners = np.flatnonzero(np.r_[True, up[1:] * across[:-1] != up[:-1] * across[1:], True])
    corners = corners[np.unique(np.linspace(0, len(corners) - 1, _ROC_POINTS).round().astype(int))]
    return Roc(fpr=(misses[corners] / misses[-1]).tolist(), tpr=(hits[corners] / hits[-1]).tolist())
