"""Bootstrap resamples, and the one place that turns them into 95% intervals.

A resample is a count of each unit, so that a metric sorts its scores once and only weighs them anew. An interval
starts as the middle 95% of the resamples. It is then mended for what a bootstrap cannot see: its own bias, the
noise of a variance from few groups, outcomes too rare to be in the sample, and the choice of training rows.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from scipy.special import stdtrit

from analyses.results import Estimate
from analyses.utils.arrays import Array

# From (units, resamples) counts, a value for each resample.
Compute = Callable[[Array], Array]

LEAST_GROUPS = 5
_MANY_GROUPS = 30  # from here on, Student's t is within 6% of the normal
_Z = 1.96
_CHUNK_VALUES = 2**19
_KEPT_VALUES = 2**23
_ONCE = np.broadcast_to(np.int16(1), (2**31, 1))


@dataclass(frozen=True, eq=False)
class Statistic:
    """A metric of some rows, as a function of how often each of their units was drawn."""

    compute: Compute
    n_groups: float  # the effective number of units that it rests on
    bounds: tuple[float, float] = (0.0, 1.0)
    reach: float = 1.0  # how far from its value a kind of group that the sample missed may lie
    lowest: Compute | None = None  # a pessimistic `compute` for the lower bound, where resamples flatter it
    refits: Array | None = None  # for a refit interval, its value on each half of the training rows

    def __call__(self, counts: Array) -> Array:
        with np.errstate(invalid="ignore", divide="ignore"):  # the rows may lack a class
            return self.compute(counts)

    @cached_property
    def value(self) -> float:
        """With every row counted once."""
        return float(self(_ONCE)[0])

    def with_refits(self, halves: Sequence["Statistic"]) -> "Statistic":
        return replace(self, refits=np.array([half.value for half in halves]))

    def least_margins(self) -> Array:
        """Below and above the value. A sample of n groups can miss a share z² / (n + z²), as in Wilson's interval."""
        room = np.abs(np.subtract(self.bounds, self.value))
        return np.minimum(room, self.reach) * _unseen_share(self.n_groups)


def _unseen_share(n_groups: float) -> float:
    return _Z**2 / (n_groups + _Z**2)


def effective_count(units: Array, weights: Array | None = None) -> float:
    """Kish's effective number of units, which is small where a few of them hold most of the rows' weight."""
    masses = np.bincount(units, weights).astype(np.float64)
    return round(float(masses.sum() ** 2 / (masses @ masses)), 9) if masses.any() else 0.0


def mean(values: Array, units: Array, among: Array | None = None) -> Statistic:
    """The mean of the rows' `values`, or of the rows `among` them."""
    values, units = (values, units) if among is None else (values[among], units[among])

    def compute(counts: Array) -> Array:
        weights = counts[units].astype(np.float64)
        return (weights * values[:, None]).sum(axis=0) / weights.sum(axis=0)

    bounds = (0.0, 1.0) if ((values >= 0) & (values <= 1)).all() else (-np.inf, np.inf)
    reach = 1.0 if values.dtype == bool else float(np.abs(values).max(initial=0))
    return Statistic(compute, effective_count(units), bounds, reach)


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
    """The draws do not depend on the scores, so every layer and query on a slice shares them."""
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
        self._recipe = (holders.astype(np.uint8).tobytes(), count, seed)
        self._draws: Any = _kept_draws if len(distinct) * count <= _KEPT_VALUES else _draws

    def apply(self, statistic: Compute) -> Array:
        """A statistic of (units, resamples) counts, for all resamples along its last axis."""
        step = max(1, _CHUNK_VALUES // max(map(len, self.units)))
        with np.errstate(invalid="ignore", divide="ignore"):  # a resample may lack a class
            parts = [
                statistic(counts[:, start : start + step])
                for counts in self._draws(*self._recipe)
                for start in range(0, counts.shape[1], step)
            ]
        return np.concatenate(parts, axis=-1) if parts else np.empty(0)


def percentile_interval(values: Array) -> tuple[Any, Any]:
    """The middle 95% of the values that are defined, or (None, None)."""
    values = values[np.isfinite(values)]
    return tuple(np.percentile(values, [2.5, 97.5]).tolist()) if len(values) else (None, None)


def _margins(value: float, drawn: Array, n_groups: float) -> Array:
    """How far the middle 95% of the resamples reach below and above the value. NaN where there is no interval."""
    drawn = drawn[np.isfinite(drawn)]
    if n_groups < LEAST_GROUPS or not len(drawn):
        return np.full(2, np.nan)
    low, lower_quartile, median, upper_quartile, high = np.percentile(drawn, [2.5, 25, 50, 75, 97.5])
    # Resamples can be biased, as when they drop rare classes. They then give the spread and not the place.
    centre = value if lower_quartile <= value <= upper_quartile else median
    student = stdtrit(n_groups - 1, 0.975) / _Z * np.sqrt(n_groups / (n_groups - 1))
    return np.array([centre - low, high - centre]) * (student if n_groups < _MANY_GROUPS else 1)


def _training_margin(refits: Array | None) -> float:
    """Half the mean squared difference between the two halves of a split is the variance that training adds."""
    if refits is None:
        return 0.0
    gaps = refits[::2] - refits[1::2]
    gaps = gaps[np.isfinite(gaps)]
    return float(stdtrit(len(gaps), 0.975) * np.sqrt(np.mean(gaps**2) / 2)) if len(gaps) else np.nan


def _estimate(value: float, margins: Array, bounds: tuple[float, float]) -> Estimate:
    if np.isnan(margins).any():
        return Estimate(value=value)
    low, high = np.clip([value - margins[0], value + margins[1]], *bounds)
    return Estimate(value=value, ci_low=min(low, value), ci_high=max(high, value))


def estimates(statistics: Mapping[str, Statistic], resamples: Resamples) -> dict[str, Estimate]:
    """Each statistic with its interval, which is null with too few groups. Undefined statistics are left out."""
    defined = {name: statistic for name, statistic in statistics.items() if np.isfinite(statistic.value)}
    if not defined:
        return {}
    draws = resamples.apply(lambda counts: np.stack([statistic(counts) for statistic in defined.values()]))
    results = {}
    for (name, statistic), drawn in zip(defined.items(), draws.reshape(len(defined), -1), strict=True):
        margins = np.maximum(_margins(statistic.value, drawn, statistic.n_groups), statistic.least_margins())
        lowest = percentile_interval(resamples.apply(statistic.lowest))[0] if statistic.lowest else None
        if lowest is not None:
            margins[0] = np.maximum(margins[0], statistic.value - lowest)
        margins = np.hypot(margins, _training_margin(statistic.refits))
        results[name] = _estimate(statistic.value, margins, statistic.bounds)
    return results


def difference(first: Statistic, second: Statistic, resamples: Resamples) -> Estimate:
    """The first minus the second, paired in each resample and each refit."""
    value, n_groups = first.value - second.value, min(first.n_groups, second.n_groups)
    draws = resamples.apply(lambda counts: np.stack([first(counts), second(counts)])).reshape(2, -1)
    # What the resamples do not show of either side cannot cancel between them.
    unseen_first, unseen_second = (
        np.maximum(side.least_margins() - _margins(side.value, drawn, side.n_groups), 0)
        for side, drawn in zip((first, second), draws, strict=True)
    )
    margins = np.hypot(
        _margins(value, draws[0] - draws[1], n_groups), np.hypot(unseen_first, unseen_second[::-1])
    )
    if first.refits is not None and second.refits is not None:
        paired = first.refits - second.refits if len(first.refits) == len(second.refits) else np.empty(0)
        margins = np.hypot(margins, _training_margin(paired))
    margins[margins < 1e-12] = first.reach * _unseen_share(n_groups)  # the two agreed on every row
    span = first.bounds[1] - first.bounds[0]
    return _estimate(value, margins, (-span, span))
