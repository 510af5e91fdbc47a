"""What is done to training rows before their labels are seen: standardising, and exact principal components."""

from __future__ import annotations

from typing import Any

import numpy as np

from analyses.blocks import Blocks, ImpreciseError, Standardised
from analyses.lapack import Array, top_eigenpairs
from analyses.solver import Dual, Primal, Solution
from analyses.states import States
from analyses.work import Work

# Below this many operations for the Gram matrix, float64 costs too little to try float32 first.
_SMALL = 1.5e8
# The least share of the largest eigenvalue at which a component is resolved.
_RESOLVED = {"float32": 2e-5, "float64": 1e-13}


def first_precision(n_rows: int, width: int) -> Any:
    return np.float64 if n_rows * width * min(n_rows, width) < _SMALL else np.float32


class Reduction:
    """The features of one fit's rows, and the way back from weights on them to weights on raw states.

    With `basis`, another reduction's scaler and components are used. `rotate` asks for components even when
    all of them are kept, which changes nothing for a probe that is the same in every rotation.
    """

    def __init__(
        self,
        states: States,
        rows: Array,
        pca: int,
        dtype: Any,
        work: Work,
        basis: Reduction | None = None,
        rotate: bool = False,
    ) -> None:
        scaled = Standardised(states, rows, dtype, work, basis.scaled if basis else None)
        self.scaled: Standardised = scaled
        self.features: Blocks = scaled
        self._of_rows: Array | None = None  # (rows, k): each component as a sum of standardised rows
        self._axes: Array | None = None  # (width, k)
        # Not a cached_property, whose one lock in Python 3.11 would make all fits take turns.
        self._gram: Array | None = None
        if basis is not None:
            self._axes = basis.axes
        elif pca and (rotate or pca < min(scaled.n - 1, scaled.width)):
            values, vectors = self._components(pca)
            if scaled.is_wide:
                self._of_rows = vectors / np.sqrt(values).astype(dtype)
                self.features = Blocks(np.ascontiguousarray(vectors * np.sqrt(values).astype(dtype)), work)
            else:
                self._axes = vectors
        if self._axes is not None:
            self.features = Blocks(scaled.dot(self._axes), work)

    def _components(self, count: int) -> tuple[Array, Array]:
        scaled = self.scaled
        values, vectors = top_eigenpairs(scaled.gram(), max(1, min(count, scaled.n - 1, scaled.width)))
        if values[0] <= 0:  # all rows are equal
            return np.ones(1), np.zeros_like(vectors[:, :1])
        resolved = values > _RESOLVED[scaled.dtype.name] * values[0]
        if scaled.dtype == np.float32 and not resolved.all():
            raise ImpreciseError
        return values[resolved], vectors[:, resolved]

    @property
    def axes(self) -> Array | None:
        """(width, k) components of the standardised states, or None without PCA."""
        if self._axes is None and self._of_rows is not None:
            self._axes = self.scaled.transposed_dot(self._of_rows)
        return self._axes

    def space(self) -> Dual | Primal:
        if not self.features.is_wide:
            return Primal(self.features)
        if self._gram is None:
            self._gram = self.scaled.gram()
        return Dual(self.scaled, self._gram)

    def from_solution(self, solution: Solution) -> tuple[Array, float]:
        on_scaled = self._back(solution.weights)
        # Components from a float32 Gram matrix are checked against the rows themselves.
        if self.scaled.dtype == np.float32 and self._of_rows is not None:
            error = np.abs(self.scaled.dot(on_scaled) - solution.scores).max()
            if not error <= 2e-3 * solution.scores.std() + 1e-12:
                raise ImpreciseError
        return self._raw(on_scaled, solution.intercept)

    def from_weights(self, weights: Array, intercept: float) -> tuple[Array, float]:
        return self._raw(self._back(weights), intercept)

    def _back(self, weights: Array) -> Array:
        if self._of_rows is not None:
            return self.scaled.transposed_dot(self._of_rows @ weights.astype(self._of_rows.dtype))
        return weights if self._axes is None else self._axes @ weights

    def _raw(self, on_scaled: Array, intercept: float) -> tuple[Array, float]:
        weights = on_scaled / self.scaled.scale
        return weights, float(intercept - weights @ self.scaled.mean)
