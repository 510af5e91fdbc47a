"""Bootstrap resamples as counts of units, so that a metric sorts its scores once and only weighs them anew."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from analyses.results import Estimate
from analyses.utils.arrays import Array

# From (units, resamples) counts, a value for each resample.
Statistic = Callable[[Array], Array]

_CHUNK_VALUES = 2**19
_KEPT_VALUES = 2**23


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

    def apply(self, statistic: Statistic) -> Array:
        """A statistic of (units, resamples) counts, for all resamples along its last axis."""
        step = max(1, _CHUNK_VALUES // max(map(len, self.units)))
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack a class
            parts = [
                statistic(counts[:, start : start + step])
                for counts in (_kept_draws if self._is_small else _draws)(*self._recipe)
                for start in range(0, counts.shape[1], step)
            ]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)


def percentile_interval(values: Array) -> tuple[Any, Any]:
    """The middle 95% of the values that are defined, or (None, None)."""
    values = values[np.isfinite(values)]
    return tuple(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else (None, None)


def estimates(statistics: Mapping[str, Statistic], resamples: Resamples) -> dict[str, Estimate]:
    """Each statistic with its interval. Those that the data leaves undefined are left out."""
    with np.errstate(invalid="ignore", divide="ignore"):
        once = np.ones((resamples.n_units, 1), dtype=np.int16)
        values = {name: statistic(once) for name, statistic in statistics.items()}
    drawn = resamples.apply(lambda counts: np.stack([each(counts) for each in statistics.values()]))
    drawn = drawn.reshape(len(values), -1)
    found = {}
    for (name, value), own in zip(values.items(), drawn, strict=True):
        low, high = percentile_interval(own)
        if np.isfinite(value[0]):
            found[name] = Estimate(value=float(value[0]), ci_low=low, ci_high=high)
    return found


def mean(values: Array, units: Array, among: Array | None = None) -> Statistic:
    """The mean of the rows' `values`, or of the rows `among` them."""
    values, units = (values, units) if among is None else (values[among], units[among])

    def statistic(counts: Array) -> Array:
        weights = counts[units].astype(np.float64)
        return (weights * values[:, None]).sum(axis=0) / weights.sum(axis=0)

    return statistic
