"""What is done to training rows before their labels are seen: standardising, and exact principal components."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from analyses.data.features import Features
from analyses.solvers.lapack import top_eigenpairs
from analyses.solvers.newton import Dual, Primal, Solution
from analyses.solvers.panels import ImpreciseError, Panels, Standardised
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution, Tuning

# The least share of the largest eigenvalue at which a component is resolved.
_RESOLVED = {"float32": 2e-5, "float64": 1e-13}


def first_precision(n_rows: int, width: int, tuning: Tuning) -> DTypeLike:
    return np.float64 if n_rows * width * min(n_rows, width) < tuning.float32_flops else np.float32


class Reduction:
    """The features of one fit's rows, and the way back from weights on them to weights on raw states.

    With `basis`, another reduction's scaler and components are used. `rotate` asks for components even when
    all of them are kept, which changes nothing for a probe that is the same in every rotation.
    """

    def __init__(
        self,
        features: Features,
        rows: Array,
        pca: int,
        dtype: DTypeLike,
        execution: Execution,
        basis: Reduction | None = None,
        rotate: bool = False,
    ) -> None:
        scaled = Standardised(features, rows, dtype, execution, basis.scaled if basis else None)
        self.scaled: Standardised = scaled
        self.matrix: Panels = scaled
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
                self.matrix = Panels(np.ascontiguousarray(vectors * np.sqrt(values).astype(dtype)), execution)
            else:
                self._axes = vectors
        if self._axes is not None:
            self.matrix = Panels(scaled.dot(self._axes), execution)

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
        if not self.matrix.is_wide:
            return Primal(self.matrix)
        if self._gram is None:
            self._gram = self.scaled.gram()
        return Dual(self.scaled, self._gram)

    def from_solution(self, solution: Solution) -> tuple[Array, Any]:
        on_scaled = self._back(solution.weights)
        # Components from a float32 Gram matrix are checked against the rows themselves.
        if self.scaled.dtype == np.float32 and self._of_rows is not None:
            error = np.abs(self.scaled.dot(on_scaled) - solution.scores).max(axis=0)
            if not (error <= 2e-3 * solution.scores.std(axis=0) + 1e-12).all():
                raise ImpreciseError
        return self._raw(on_scaled, solution.intercept)

    def from_weights(self, weights: Array, intercept: Any) -> tuple[Array, Any]:
        return self._raw(self._back(weights), intercept)

    def _back(self, weights: Array) -> Array:
        if self._of_rows is not None:
            return self.scaled.transposed_dot(self._of_rows @ weights.astype(self._of_rows.dtype))
        return weights if self._axes is None else self._axes @ weights

    def _raw(self, on_scaled: Array, intercept: Any) -> tuple[Array, Any]:
        """Weights with a column for each of several outputs come back with a row for each."""
        weights = on_scaled.T / self.scaled.scale
        bias = intercept - weights @ self.scaled.mean
        return weights, bias if weights.ndim > 1 else float(bias)
