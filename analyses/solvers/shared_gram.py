"""One Gram matrix for all the folds of a train slice, where there is no PCA.

Folds share most of their rows, but each scales the columns by its own. So the whole slice's Gram matrix is near each
fold's, and serves to propose its Newton steps. Every step is then scored on the fold's own rows and scale, so the fit
ends at the same optimum. No label is shared.
"""

from __future__ import annotations

import threading
from contextlib import suppress

import numpy as np

from analyses.data.features import Features
from analyses.solvers.newton import Dual, minimise
from analyses.solvers.panels import ImpreciseError, Standardised
from analyses.solvers.reduction import first_precision
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution, Tuning

# Of a column's variance in the slice. A fold that has less of it is scaled too differently to share.
_LEAST_SHARE = 0.2


class SharedGram:
    """The rising rows of a train slice, of which each fit takes most."""

    def __init__(self, features: Features, rows: Array, execution: Execution) -> None:
        self._features, self._rows, self._execution, self._lock = features, rows, execution, threading.Lock()
        self._shared: tuple[Standardised, Array] | None = None
        self._is_tried = False

    @staticmethod
    def suits(n_rows: int, width: int, tuning: Tuning) -> bool:
        """Wide, small enough to keep, and large enough to be worth it."""
        return (
            n_rows <= width
            and 4 * n_rows * width <= tuning.matrix_bytes
            and first_precision(n_rows, width, tuning) == np.float32
        )

    def _made_once(self) -> tuple[Standardised, Array]:
        with self._lock:
            if not self._is_tried:
                with suppress(ImpreciseError):
                    scaled = Standardised(self._features, self._rows, np.float32, self._execution)
                    self._shared = scaled, scaled.gram()
                self._is_tried = True
        if self._shared is None:
            raise ImpreciseError
        return self._shared

    def fit(self, rows: Array, labels: Array, costs: Array, squared: bool) -> tuple[Array, float]:
        """Weights on raw states, and the bias. Raises ImpreciseError if these rows need a Gram matrix of their own."""
        scaled, products = self._made_once()
        places = np.searchsorted(self._rows, rows)
        fold = _Fold(scaled, places, products[places].take(places, axis=1))
        solution = minimise(fold, labels, costs, squared)
        weights = solution.weights / scaled.scale
        return weights, float(solution.intercept - weights @ scaled.mean)


class _Fold(Dual):
    """Weights are on the slice's standardised states. The free intercept makes up for the fold's own mean."""

    def __init__(self, scaled: Standardised, places: Array, products: Array) -> None:
        super().__init__(scaled, products)
        self._places, others = places, np.setdiff1d(np.arange(scaled.n), places, assume_unique=True)

        def variance(_: slice, panel: Array) -> Array:
            # A standardised column sums to 0 and its squares to n, so the few other rows give the fold's moments.
            rest = panel[others]
            squares = scaled.n - np.einsum("ij,ij->j", rest, rest, dtype=np.float64)
            return squares / len(places) - (rest.sum(axis=0, dtype=np.float64) / len(places)) ** 2

        self._variance = np.concatenate(list(scaled.map(variance)))
        if self._variance.min() < _LEAST_SHARE:
            raise ImpreciseError

    def _weights(self, coefficients: Array) -> Array:
        spread = np.zeros(self.rows.n)
        spread[self._places] = coefficients
        return self.rows.transposed_dot(spread) / self._variance

    def scores(self, coefficients: Array) -> Array:
        return self.rows.dot(self._weights(coefficients))[self._places].astype(np.float64)

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        weights = self._weights(coefficients)
        return weights, self.rows.dot(weights)[self._places].astype(np.float64)
