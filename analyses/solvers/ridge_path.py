"""Ridge regression for every penalty from one decomposition, with its errors on left-out groups.

With H the hat matrix and e the residuals of the fit on all rows, a fit without the rows g misses them by
(I − H[g, g])⁻¹ e[g]. On orthogonal columns, H is a rescaling of them for any penalty.
"""

from collections.abc import Sequence

import numpy as np

from analyses.solvers.lapack import gram
from analyses.solvers.newton import Solution
from analyses.solvers.panels import Panels
from analyses.utils.arrays import Array

_CHECKED_ROWS = 10_000  # of a larger fit, only the first groups are left out in turn


class RidgePath:
    """Of a tall matrix with weighted rows. `is_orthogonal` says that its columns are so under the weights already."""

    def __init__(self, matrix: Panels, weights: Array, is_orthogonal: bool) -> None:
        self._matrix, self.weights, self._roots = matrix, weights, np.sqrt(weights)
        self._centre = matrix.total(lambda cut, panel: weights[cut] @ panel) / weights.sum()
        if is_orthogonal:
            spectrum = matrix.total(lambda cut, panel: np.square(self._scaled(cut, panel)).sum(axis=0))
            axes = np.eye(len(spectrum))
        else:
            products = matrix.total(lambda cut, panel: gram(self._scaled(cut, panel), of_rows=False))
            spectrum, axes = np.linalg.eigh(products, "U")
        used = spectrum > 1e-13 * spectrum.max()
        used[np.argsort(-spectrum)[matrix.n - 1 :]] = False  # centred rows span no more
        # `_axes` take the scaled rows to orthonormal columns.
        self._spectrum, self._axes = spectrum[used], axes[:, used] / np.sqrt(spectrum[used])

    def _scaled(self, rows: slice | Array, panel: Array) -> Array:
        return (panel - self._centre) * self._roots[rows, None]

    def _projected(self, values: Array) -> tuple[Array, Array, Array]:
        """Their mean, the values centred and weighted, and those along each orthonormal column."""
        mean = self.weights @ values / self.weights.sum()
        values = (values - mean) * self._roots[:, None]
        return mean, values, self._axes.T @ self._matrix.total(lambda c, p: self._scaled(c, p).T @ values[c])

    def solve(self, values: Array, alpha: float) -> Solution:
        """For (rows, outputs) values."""
        mean, _, products = self._projected(values)
        weights = self._axes @ (products * (self._spectrum / (self._spectrum + alpha))[:, None])
        return Solution(weights, mean - self._centre @ weights, self._matrix.dot(weights))

    def left_out_errors(self, values: Array, groups: Array, alphas: Sequence[float]) -> Array:
        """(alphas, outputs) weighted sums of squared errors. `groups` are numbered from 0, in a random order."""
        sizes, (_, values, products) = np.bincount(groups), self._projected(values)
        rows = np.flatnonzero((np.cumsum(sizes) - sizes)[groups] < _CHECKED_ROWS)

        def of_panel(cut: slice, panel: Array) -> Array:
            part = rows[(cut.start <= rows) & (rows < cut.stop)]
            return self._scaled(part, panel[part - cut.start]) @ self._axes

        # The last column is the intercept, which no penalty shrinks.
        constant = self._roots[rows] / np.sqrt(self.weights.sum())
        basis = np.column_stack([np.concatenate(list(self._matrix.map(of_panel))), constant])
        spectrum, products = (
            np.append(self._spectrum, np.inf),
            np.vstack([products, np.zeros(values.shape[1])]),
        )
        lost = np.array([alpha / (spectrum + alpha) for alpha in alphas])  # of each column's share of the fit

        # Where the columns span all rows, what they cannot fit is exactly nothing. Rounding would swamp a weak penalty.
        is_complete = len(spectrum) == len(groups)
        beyond = 0 if is_complete else values[rows] - basis @ products
        residuals = beyond + basis @ (lost[:, :, None] * products)
        errors, order = np.zeros((len(alphas), values.shape[1])), np.argsort(groups[rows], kind="stable")
        for size in np.unique(sizes[groups[rows]]).tolist():
            members = order[sizes[groups[rows[order]]] == size].reshape(-1, size)
            part = basis[members]
            for index, shares in enumerate(lost):
                missed = _missed(part, shares, residuals[index][members], is_complete)
                errors[index] += np.square(missed).sum(axis=(0, 1))
        return errors


def _missed(basis: Array, lost: Array, residuals: Array, is_complete: bool) -> Array:
    """(I − H[g, g])⁻¹ e[g] for groups of one size, from their (groups, size, columns) rows of the basis."""
    size, width = basis.shape[1:]
    if is_complete:
        return np.linalg.solve((basis * lost) @ basis.swapaxes(1, 2), residuals)
    kept = basis * np.sqrt(1 - lost)
    turned = kept.swapaxes(1, 2)
    if size <= width:
        return np.linalg.solve(np.eye(size) - kept @ turned, residuals)
    # By Woodbury's identity.
    return residuals + kept @ np.linalg.solve(np.eye(width) - turned @ kept, turned @ residuals)
