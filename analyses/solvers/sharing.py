"""Fits on overlapping rows that share one Gram matrix. No label is shared."""

from collections.abc import Sequence

import numpy as np

from analyses.data.features import Features
from analyses.solvers.newton import minimise
from analyses.solvers.panels import ImpreciseError, Standardised
from analyses.solvers.spaces import Dual, Problem
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution, Tuning

Line = tuple[Array, float]  # weights on raw states, and the bias

# Of a column's variance in all the rows. A fit that has less of it is scaled too differently.
_LEAST_SHARE = 0.05


class SharedGram:
    """Of these `rows`, which rise. Raises ImpreciseError if float32 cannot hold them.

    Each fit scales the columns by its own rows, so this Gram matrix is only near its own. It serves to propose the
    Newton steps. Every step is then scored on the fit's own rows and scale, so the fit ends at its own optimum.
    """

    def __init__(self, features: Features, rows: Array, execution: Execution) -> None:
        self.rows, self._scaled = rows, Standardised(features, rows, np.float32, execution, is_wide=True)
        self._products = self._scaled.gram()
        self._varies = np.concatenate(list(self._scaled.map(lambda _, panel: panel.any(axis=0))))

    @staticmethod
    def suits(n_rows: int, width: int, least_flops: float, tuning: Tuning) -> bool:
        """Small enough to keep, and large enough to be worth it."""
        return 4 * n_rows * max(n_rows, width) <= tuning.matrix_bytes and n_rows**2 * width >= least_flops

    def _variances(self, problems: Sequence[Problem]) -> Array:
        """(fits, width), of the standardised columns."""
        shares = np.zeros((len(problems), len(self.rows)), dtype=np.float32)
        for share, problem in zip(shares, problems, strict=True):
            share[problem.places] = 1 / len(problem.places)
        parts = self._scaled.map(lambda _, panel: shares @ np.square(panel) - np.square(shares @ panel))
        return np.where(self._varies, np.hstack(list(parts)), np.float32(1))

    def fit(self, problems: Sequence[Problem], squared: bool) -> list[Line | None]:
        """None for each that needs a Gram matrix of its own."""
        variances, scaled = self._variances(problems), self._scaled
        alike = np.flatnonzero(variances.min(axis=1) >= _LEAST_SHARE)
        lines: list[Line | None] = [None] * len(problems)
        if not len(alike):
            return lines
        space = _Rescaled([problems[fit] for fit in alike.tolist()], scaled, self._products, variances[alike])
        try:
            solutions = minimise(space, squared)
        except ImpreciseError:
            return lines
        which = np.arange(len(alike))
        weights = space.of_columns(which, np.array([solution.weights for solution in solutions]))
        checked, raw = space.picked(which, scaled.dot(weights).T), weights.T / scaled.scale
        for fit, solution, scores, line in zip(alike, solutions, checked, raw, strict=True):
            # Large coefficients that cancel, as equal rows with both labels have, are lost in float32.
            error = np.abs(scores[: len(solution.scores)] - solution.scores).max()
            if error <= 1e-3 * np.abs(solution.scores).mean():
                lines[fit] = line, float(solution.intercept - line @ scaled.mean)
        return lines


class _Rescaled(Dual):
    """Weights are on the states as all the rows standardise them. The free intercept makes up for a fit's own mean."""

    def __init__(
        self, problems: Sequence[Problem], rows: Standardised, products: Array, variances: Array
    ) -> None:
        super().__init__(problems, rows, products)
        self._factors_of_columns = 1 / variances
        if len(problems) > 1:  # they share each step's passes, but no factorisation
            self.patience = 4

    def of_columns(self, which: Array, coefficients: Array) -> Array:
        """(width, fits) weights."""
        weights = self.rows.transposed_dot(self.spread(which, coefficients).T)
        weights *= self._factors_of_columns[which].T
        return weights

    def scores(self, which: Array, coefficients: Array) -> Array:
        return self.picked(which, self.rows.dot(self.of_columns(which, coefficients)).T)

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        """The coefficients, as all fits' weights take one product at the end."""
        return coefficients, scores
