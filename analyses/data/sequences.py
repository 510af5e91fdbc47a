"""Chains of unequal lengths, laid end to end with no padding."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from analyses.utils.arrays import Array

_PIECE_VALUES = 2**20


class Runs:
    """Runs of these `sizes`, none of them empty, along the last axis of an array."""

    def __init__(self, sizes: Array) -> None:
        self.sizes, self.starts = sizes, np.cumsum(sizes) - sizes

    def spread(self, values: Array) -> Array:
        """Each run's value, for each of its items."""
        return np.repeat(values, self.sizes, axis=-1)

    def sum(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts, axis=-1)

    def max(self, values: Array) -> Array:
        return np.maximum.reduceat(values, self.starts, axis=-1)

    def argmax(self, values: Array) -> Array:
        """The place of each run's first maximum, along the whole axis."""
        count = values.shape[-1]
        is_lower = values < self.spread(self.max(values))
        return np.minimum.reduceat(np.where(is_lower, count, np.arange(count)), self.starts, axis=-1)

    def split(self, rows: Array) -> list[Array]:
        """Along the first axis."""
        return np.split(rows, self.starts[1:])

    def only(self, rows: Array, is_kept: Array) -> tuple[Array, "Runs"]:
        """The rows of some of the runs."""
        return (rows, self) if is_kept.all() else (rows[self.spread(is_kept)], Runs(self.sizes[is_kept]))

    def pieces(self, width: int) -> list[slice]:
        """Neighbouring runs whose rows of this width fit in the processor's cache together, or one run alone."""
        cuts = np.flatnonzero(np.diff(self.starts // max(1, _PIECE_VALUES // width), prepend=-1, append=-1))
        return [slice(start, stop) for start, stop in pairwise(cuts.tolist())]


class Sequences:
    """For each example of a query about whole chains, the stored rows that it is made of, in order."""

    def __init__(self, members: Sequence[Array]) -> None:
        self._rows, self._runs = np.concatenate(members), Runs(np.array(list(map(len, members))))
        self.sizes = self._runs.sizes
        self.last = self._rows[self._runs.starts + self.sizes - 1]

    def members(self, examples: Array) -> tuple[Array, Runs]:
        runs = Runs(self.sizes[examples])
        shifts = runs.spread(self._runs.starts[examples] - runs.starts)
        return self._rows[np.arange(len(shifts)) + shifts], runs
