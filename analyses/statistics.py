"""AUCs, and bootstrap resamples as counts: the scores are sorted once, and each resample only weighs them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from analyses.lapack import Array

_CHUNK_VALUES = 2**19
_KEPT_VALUES = 2**23


def with_exact_ties(scores: Array) -> Array:
    """Equal states must get equal scores, but a matrix product rounds a row by where it lies."""
    order = np.argsort(scores, kind="stable")
    ranked = scores[order]
    is_new = np.diff(ranked, prepend=-np.inf) > 1e-13 + 1e-11 * np.abs(ranked).max()
    if is_new.all():
        return scores
    tied = np.empty_like(scores)
    tied[order] = ranked[is_new][np.cumsum(is_new) - 1]
    return tied


def auc(scores: Array, labels: Array) -> float:
    """The chance that a positive outscores a negative. A tie counts a half."""
    negatives, positives = np.sort(scores[labels == 0]), np.sort(scores[labels == 1])
    wins = (
        np.searchsorted(negatives, positives, "left").sum()
        + np.searchsorted(negatives, positives, "right").sum()
    )
    return float(wins / (2 * len(negatives) * len(positives)))


def auc_within_folds(scores: Array, labels: Array, folds: Array) -> float | None:
    """The mean over the folds that hold both classes."""
    masks = [folds == fold for fold in np.unique(folds)]
    each = [auc(scores[mask], labels[mask]) for mask in masks if 0 < labels[mask].sum() < mask.sum()]
    return float(np.mean(each)) if each else None


def threshold(negatives: Array, fpr: float) -> float:
    """The lowest score above which lie at most `fpr` of the negatives."""
    return float(np.sort(negatives)[::-1][min(int(fpr * len(negatives) + 1e-9), len(negatives) - 1)])


def _draws(strata: bytes, count: int, seed: int) -> Iterator[Array]:
    """(units, some resamples) counts. `strata` has a byte for each unit, and equal ones are drawn together."""
    kinds = np.frombuffer(strata, dtype=np.uint8)
    members = [np.flatnonzero(kinds == kind) for kind in np.unique(kinds)]
    rng, step = np.random.default_rng([seed, 2]), max(1, _CHUNK_VALUES // len(kinds))
    for start in range(0, count, step):
        width = min(step, count - start)
        counts = np.empty((len(kinds), width), dtype=np.int16)
        for stratum in members:
            drawn = rng.integers(0, len(stratum), (width, len(stratum)))
            drawn += np.arange(width)[:, None] * len(stratum)
            counts[stratum] = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).T
        yield counts


@lru_cache(maxsize=6)
def _kept_draws(strata: bytes, count: int, seed: int) -> list[Array]:
    """The draws do not depend on the scores, so every layer and question on a slice shares them."""
    return list(_draws(strata, count, seed))


class Resamples:
    """Bootstrap draws of the units that one or more samples' rows belong to.

    A unit that several samples hold is drawn once for all of them, which pairs them. Units are drawn among
    those held by the same samples, so each sample keeps its number of units.
    """

    def __init__(self, samples: Sequence[Array], count: int, seed: int) -> None:
        distinct = np.unique(np.concatenate(samples))
        self.units = [np.searchsorted(distinct, sample) for sample in samples]
        holders = np.zeros(len(distinct), dtype=np.int64)
        for index, units in enumerate(self.units):
            holders[units] |= 1 << index
        self.n_units = len(distinct)
        self._recipe = (holders.astype(np.uint8).tobytes(), count, seed)
        self._is_small = self.n_units * count <= _KEPT_VALUES

    def apply(self, statistic: Callable[[Array], Array]) -> Array:
        """A statistic of (units, resamples) counts, for all resamples along its last axis."""
        step = max(1, _CHUNK_VALUES // max(map(len, self.units)))
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack a class
            parts = [
                statistic(counts[:, start : start + step])
                for counts in (_kept_draws if self._is_small else _draws)(*self._recipe)
                for start in range(0, counts.shape[1], step)
            ]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)


def weighted_auc(scores: Array, labels: Array, units: Array) -> Callable[[Array], Array]:
    """The AUC as a statistic of the units' counts."""
    order = np.argsort(scores, kind="stable")
    negatives, positives = order[labels[order] == 0], order[labels[order] == 1]
    below = np.searchsorted(scores[negatives], scores[positives], "left")
    up_to = np.searchsorted(scores[negatives], scores[positives], "right")
    has_ties = (below != up_to).any()
    negatives, positives = units[negatives], units[positives]

    def statistic(counts: Array) -> Array:
        beaten = np.zeros((len(negatives) + 1, counts.shape[1]), dtype=np.int32)
        np.cumsum(counts[negatives], axis=0, dtype=np.int32, out=beaten[1:])
        weights = counts[positives].astype(np.float64)
        wins = (beaten[below] + beaten[up_to]) / 2 if has_ties else beaten[below].astype(np.float64)
        return np.einsum("ij,ij->j", weights, wins) / (weights.sum(axis=0) * beaten[-1])

    return statistic


def percentile_interval(values: Array) -> tuple[Any, Any]:
    """The middle 95% of the values that are defined, or (None, None)."""
    values = values[np.isfinite(values)]
    return tuple(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else (None, None)
