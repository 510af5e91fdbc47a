"""From scores of rows to scores of chains."""

from __future__ import annotations

import numpy as np

from analyses.data.examples import Examples
from analyses.data.targets import Target, require_one_value
from analyses.utils.arrays import Array


class ChainPooling:
    """The chains that some rows lie in. `last` holds each chain's last row, as a place among those rows."""

    def __init__(self, examples: Examples, rows: Array) -> None:
        self._order, runs = examples.in_order(rows)
        self._runs = runs
        self._starts, self.last = runs.starts, self._order[runs.starts + runs.sizes - 1]

    def target(self, of_rows: Target, name: str) -> Target:
        """Each chain's, from that of each row of the slice `name`."""
        ordered = of_rows.take(self._order)
        require_one_value(ordered, self._runs, name)
        return ordered.pooled(self._runs)

    def pool(self, values: Array, how: str = "max") -> Array:
        """From a value for each row: each chain's `max`, `mean` or `last`."""
        if values.ndim > 1:
            return np.column_stack([self.pool(column, how) for column in values.T])
        if how == "last":
            return values[self.last]
        if how == "max":
            return np.maximum.reduceat(values[self._order], self._starts)
        # Summed in rising order and from the least, so that chains of the same values tie exactly.
        sizes, values = np.diff(self._starts, append=len(values)), values[self._order]
        rising = values[np.lexsort([values, np.repeat(self._starts, sizes)])]
        least = rising[self._starts]
        return least + np.add.reduceat(rising - np.repeat(least, sizes), self._starts) / sizes
