"""What a probe predicts: a value for each row, where it is known."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from analyses.data.sequences import Runs
from analyses.utils.arrays import Array
from featurestore.errors import InputError


@dataclass(frozen=True, eq=False)
class Classes:
    """Each row's place in `names`, and -1 where it has no class. A row has a score for each of `names`."""

    kind: ClassVar[str] = "classes"
    values: Array
    names: tuple[str, ...] = ()

    @property
    def known(self) -> Array:
        """Whether each row has a value. No other row is trained on or counted in a metric."""
        return self.values >= 0

    @property
    def strata(self) -> Array:
        """Each row's class, which a split should share out evenly."""
        return self.values

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows].astype(np.int64, copy=False))

    def pooled(self, runs: Runs) -> Self:
        """One value for each chain, where the rows are chains laid end to end."""
        return replace(self, values=runs.max(self.values))

    def balanced(self, weights: Array) -> Array:
        """The rows' weights with the same total, of which each class has an equal share."""
        totals = np.bincount(self.values, weights)
        return weights * (weights.sum() / np.count_nonzero(totals) / totals[self.values])

    def require_variation(self, what: str, remedy: str) -> None:
        """Refuse known values that leave nothing to predict. `what` names the rows."""
        labels = self.values
        if not len(labels):
            raise InputError(f"{what} has no labelled rows. {remedy}")
        if labels.min() == labels.max():
            name = repr(self.names[labels[0]]) if self.names else labels[0]
            raise InputError(f"{what} has one class: all {len(labels)} labelled rows are {name}. {remedy}")


class Binary(Classes):
    """Labels 0 and 1, with one score for both. A chain is positive if any of its rows is."""

    kind: ClassVar[str] = "binary"


@dataclass(frozen=True, eq=False)
class Number:
    """(rows, columns) quantities, and NaN where there is none. It has the methods of `Classes`, and one class."""

    kind: ClassVar[str] = "number"
    values: Array
    names: tuple[str, ...]

    @property
    def known(self) -> Array:
        return np.logical_not(np.isnan(self.values).any(axis=1))

    @property
    def strata(self) -> Array:
        return np.zeros(len(self.values), dtype=np.int64)

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])

    def pooled(self, runs: Runs) -> Self:
        return self.take(runs.argmax(self.known))

    def balanced(self, weights: Array) -> Array:
        return weights

    def require_variation(self, what: str, remedy: str) -> None:
        if not len(self.values):
            raise InputError(f"{what} has no rows with a number for {' and '.join(self.names)}. {remedy}")
        for name, column in zip(self.names, self.values.T, strict=True):
            if not np.ptp(column):
                raise InputError(
                    f"{what} has one value of {name}: {column[0]:g} in {len(column)} rows. {remedy}"
                )


Target = Classes | Number


def require_one_value(target: Target, runs: Runs, name: str) -> None:
    """Refuse chains whose rows have different classes or numbers."""
    differs = np.atleast_2d(runs.spread(target.pooled(runs).values.T) != target.values.T).any(axis=0)
    if target.kind != "binary" and (count := int(runs.max(target.known & differs).sum())):
        raise InputError(
            f"The target differs between the rows of {count} chains of {name!r}, so they cannot be pooled. "
            "Leave out pool and aggregate, or choose a target that holds for a whole chain."
        )


def score_shape(target: Target) -> tuple[int, ...]:
    """Of one row's scores."""
    return (len(target.names),) if target.names else ()
