"""Least-squares concept erasure (LEACE; Belrose et al., 2023), on what varies within the target's classes.

Plain LEACE removes all that covaries with the concept, and so removes much of a label that is correlated with it.
Here the states and the concept first lose what the target explains. The eraser then removes only what goes with the
concept among rows of the same class. The states' covariance is shrunk as in the authors' package.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from analyses.data.features import Features
from analyses.solvers.lapack import Cholesky, gram
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import Array
from analyses.utils.bases import NOTHING, span
from analyses.utils.execution import Tuning


@dataclass(frozen=True, eq=False)
class Eraser:
    """`x − (x − mean) @ reading @ writing.T`, and 0 in the columns where nothing else varied."""

    mean: Array
    reading: Array  # (width, rank)
    writing: Array  # (width, rank)
    is_left: Array  # (width,)

    def __call__(self, states: Array) -> Array:
        # Each row by itself, so that equal rows stay equal: a matrix product rounds a row by where it lies.
        amounts = (states - self.mean)[:, None, :] @ self.reading
        return (states - (amounts @ self.writing.T)[:, 0]) * self.is_left

    def in_bulk(self, states: Array) -> Array:
        """The same but for rounding, and faster."""
        return (states - (states - self.mean) @ self.reading @ self.writing.T) * self.is_left

    def through(self, weights: Array) -> tuple[Array, Array]:
        """For (…, width) weights on erased states: those on raw states, and what that adds to the bias."""
        weights = weights * self.is_left
        removed = weights @ self.writing @ self.reading.T
        return weights - removed, removed @ self.mean


def _shrunk(products: Array, n: int, width: int) -> tuple[float, float]:
    """(a, b) such that a × XᵀX + b × I is n times the shrunk covariance (Bodnar, Gupta and Parolya, 2014)."""
    trace = np.trace(products)
    spread = 2 * np.square(products).sum() - np.square(products.diagonal()).sum() - trace**2 / width
    share = float(np.clip(trace**2 / n / spread, 0, 1)) if spread > 0 else 1.0
    return 1 - share, share * trace / width or 1.0


def fit(
    features: Features, rows: Array, part: slice, classes: Array, concept: Array, tuning: Tuning
) -> Eraser:
    """For one run of the features' columns.

    `classes` is an orthonormal basis of the target, with the constant. `concept` is one of the concept beyond that.
    """
    n, width = len(rows), part.stop - part.start
    origin = features.take(rows[:1], part)[0].astype(np.float64)
    cuts = [slice(0, n)] if n <= width else row_panels(n, width, tuning)
    sums, explained = np.zeros(width), np.zeros((classes.shape[1], width))
    for cut in cuts:
        panel = features.take(rows[cut], part) - origin
        sums += panel.sum(axis=0)
        explained += classes[cut].T @ panel
    products, cross = np.zeros((min(n, width),) * 2), np.zeros((width, concept.shape[1]))
    for cut in cuts:
        panel = features.take(rows[cut], part) - origin - classes[cut] @ explained
        products += gram(panel, of_rows=n <= width)
        cross += panel.T @ concept[cut]
    # Less than this comes from rounding the states to float32.
    writing = span(cross, np.trace(products) + NOTHING * (np.square(explained).sum() + n * origin @ origin))
    scale, ridge = _shrunk(products, n, width)
    products *= scale
    products.flat[:: len(products) + 1] += ridge
    solve = Cholesky(products).solve_columns
    # A wide fit goes by Woodbury's identity, up to a factor.
    solved = writing - scale * panel.T @ solve(panel @ writing) if n <= width else solve(writing)
    reading = np.linalg.solve(writing.T @ solved, solved.T).T
    mean, before, after = origin + sums / n, np.zeros(width), np.zeros(width)
    for cut in cuts:
        panel = features.take(rows[cut], part) - mean
        before += np.square(panel).sum(axis=0)
        after += np.square(panel - panel @ reading @ writing.T).sum(axis=0)
    # A probe standardises its columns, and would read the concept from a column's rounding if that were all of it.
    return Eraser(mean, reading, writing, after > NOTHING * before)
