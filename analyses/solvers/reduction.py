"""What is done to training rows before their labels are seen: standardising, Gram matrices and principal components."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from analyses.data.features import Features
from analyses.solvers.lapack import top_eigenpairs
from analyses.solvers.panels import ImpreciseError, Panels, Standardised
from analyses.solvers.spaces import Dual, Primal, Problem, Space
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
        basis: Self | None = None,
        rotate: bool = False,
    ) -> None:
        self.scaled: Standardised = Standardised(
            features, rows, dtype, execution, basis.scaled if basis else None
        )
        self.matrix: Panels = self.scaled
        self._of_rows: Array | None = None  # (rows, k): each component as a sum of standardised rows
        self._axes: Array | None = basis.axes if basis else None  # (width, k)
        # Not a cached_property, whose one lock in Python 3.11 would make all fits take turns.
        self._gram: Array | None = None
        if basis is None and pca and (rotate or pca < min(len(rows) - 1, features.width)):
            values, vectors = self._components(pca)
            if self.scaled.is_wide:
                self._of_rows = vectors / np.sqrt(values).astype(dtype)
                self.matrix = Panels(np.ascontiguousarray(vectors * np.sqrt(values).astype(dtype)), execution)
            else:
                self._axes = vectors
        if self._axes is not None:
            self.matrix = Panels(self.scaled.dot(self._axes), execution)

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

    def space(self, problems: Sequence[Problem]) -> Space:
        if not self.matrix.is_wide:
            return Primal(problems, self.matrix)
        if self._gram is None:
            self._gram = self.scaled.gram()
        return Dual(problems, self.scaled, self._gram)

    def from_weights(self, weights: Array, intercept: Any, scores: Array | None = None) -> tuple[Array, Any]:
        """Weights on raw states, and the bias. A column for each of several outputs becomes a row for each.

        With the training rows' `scores`, components from a float32 Gram matrix are checked against the rows.
        """
        if self._of_rows is not None:
            weights = self.scaled.transposed_dot(self._of_rows @ weights.astype(self._of_rows.dtype))
            if scores is not None and self.scaled.dtype == np.float32:
                error = np.abs(self.scaled.dot(weights) - scores).max(axis=0)
                if not (error <= 2e-3 * scores.std(axis=0) + 1e-12).all():
                    raise ImpreciseError
        elif self._axes is not None:
            weights = self._axes @ weights
        weights = weights.T / self.scaled.scale
        return weights, intercept - weights @ self.scaled.mean
