"""The linear algebra of Newton's method, for a batch of fits on one matrix.

A method's `which` numbers the fits that it is asked about, and its arrays have a row for each of them. Fits with
fewer rows than others are padded with rows that cost nothing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from analyses.solvers.lapack import Cholesky, gram, symmetric_dot
from analyses.solvers.panels import ImpreciseError, Panels
from analyses.utils.arrays import Array

_ALIKE = 0.1  # the drift up to which a multiple of one fit's Hessian serves another


class Problem(NamedTuple):
    """One fit. `places` are its rows among the matrix's, rising, where it has only some."""

    labels: Array
    costs: Array
    places: Any = None


def padded(vectors: Sequence[Array]) -> Array:
    """As the rows of a float64 matrix, with zeros after the shorter ones."""
    matrix = np.zeros((len(vectors), max(map(len, vectors))))
    for row, vector in zip(matrix, vectors, strict=True):
        row[: len(vector)] = vector
    return matrix


def drift(old: Array, new: Array) -> Array:
    """The root mean square change of the rows' log curvature, along the last axis."""
    both = old + new
    return np.sqrt((both * np.log(new / old, dtype=np.float32) ** 2).sum(axis=-1) / both.sum(axis=-1))


def factored(matrix: Array, diagonal: Array | float) -> Cholesky:
    """Of the matrix, which is overwritten, plus a diagonal."""
    matrix.reshape(-1)[:: len(matrix) + 1] += diagonal
    try:
        return Cholesky(matrix)
    except LinAlgError:
        raise ImpreciseError from None


class Space:
    """A fit has `size` coefficients, from which its weights and scores follow."""

    size: int
    dtype: np.dtype[Any]
    patience = 2  # steps in which one factorisation must shrink the step tenfold, or be made anew
    most_steps = 100

    def __init__(self, problems: Sequence[Problem], n_rows: int) -> None:
        self.problems, self._n_rows, self._places = problems, n_rows, None
        self.counts = [len(problem.labels) for problem in problems]
        if problems[0].places is not None:
            self._places = np.array([np.resize(problem.places, max(self.counts)) for problem in problems])

    def spread(self, which: Array, values: Array) -> Array:
        """From a value for each of a fit's rows to one for each of the matrix's."""
        if self._places is None:
            return values
        places = self._places[which] + self._n_rows * np.arange(len(which))[:, None]
        return np.bincount(places.ravel(), values.ravel(), self._n_rows * len(which)).reshape(len(which), -1)

    def picked(self, which: Array, values: Array) -> Array:
        """The other way."""
        return values if self._places is None else np.take_along_axis(values, self._places[which], axis=1)

    def factor(self, fit: int, curvature: Array) -> Array:
        """Prepare this fit's steps for about this curvature of its rows' losses, and return the one that was taken."""
        raise NotImplementedError

    def step(self, which: Array, slope: Array, coefficients: Array) -> tuple[Array, Array]:
        """Of the coefficients, and of the intercepts."""
        raise NotImplementedError

    def scores(self, which: Array, coefficients: Array) -> Array:
        raise NotImplementedError

    def paired(self, which: Array, coefficients: Array, scores: Array) -> Array:
        """What other coefficients are multiplied by, for the inner product of the two weight vectors."""
        return coefficients

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        """One fit's result, and its scores, made anew where `scores` only come near them."""
        return coefficients, scores

    def rounding(self, coefficients: Array) -> Any:
        """What float64 cannot resolve in each fit's scores, from (fits, vectors, size) coefficients."""
        return 0.0


class Dual(Space):
    """For rows ≤ width. The coefficients weigh the rows, and only their Gram matrix is needed."""

    def __init__(self, problems: Sequence[Problem], rows: Panels, products: Array) -> None:
        super().__init__(problems, rows.n)
        self.rows, self._gram, self.size, self.dtype = rows, products, max(self.counts), products.dtype
        self._inverses, self._of_ones = np.zeros((2, len(problems), self.size))
        self._factors: dict[int, Cholesky] = {}
        self._longest = float(products.diagonal().max())
        # A lone fit keeps its own rows' products, since picking them again is slower than a copy.
        self._only = self._products(0) if len(problems) == 1 and problems[0].places is not None else None

    def _products(self, fit: int) -> Array:
        places = self.problems[fit].places
        return self._gram.copy() if places is None else self._gram[places].take(places, axis=1)

    def factor(self, fit: int, curvature: Array) -> Array:
        places, count = self.problems[fit].places, self.counts[fit]
        self._inverses[fit, :count] = 1 / curvature[:count]
        is_repeat = fit - 1 in self._factors and places is self.problems[fit - 1].places
        if is_repeat and np.array_equal(self._inverses[fit], self._inverses[fit - 1]):
            self._factors[fit], self._of_ones[fit] = self._factors[fit - 1], self._of_ones[fit - 1]
            return curvature
        products = self._products(fit) if self._only is None else self._only.copy()
        self._factors[fit] = factored(products, self._inverses[fit, :count])
        self._of_ones[fit, :count] = self._factors[fit].solve(np.ones(count))
        return curvature

    def step(self, which: Array, slope: Array, coefficients: Array) -> tuple[Array, Array]:
        steps, of_ones = -(slope + coefficients) * self._inverses[which], self._of_ones[which]
        for step, fit in zip(steps, which.tolist(), strict=True):
            step[: self.counts[fit]] = self._factors[fit].solve(step[: self.counts[fit]])
        shifts = (steps.sum(axis=1) + coefficients.sum(axis=1)) / of_ones.sum(axis=1)
        return steps - shifts[:, None] * of_ones, shifts

    def scores(self, which: Array, coefficients: Array) -> Array:
        return np.array([symmetric_dot(self._gram, one) for one in coefficients])

    def paired(self, which: Array, coefficients: Array, scores: Array) -> Array:
        return scores

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        """The scores are from the rows themselves, which a float32 Gram matrix only comes near."""
        weights = self.rows.transposed_dot(coefficients)
        return weights, self.rows.dot(weights).astype(np.float64) if self.dtype == np.float32 else scores

    def rounding(self, coefficients: Array) -> Any:
        """Equal rows with both labels have large, cancelling terms."""
        return 1e-15 * self._longest * np.abs(coefficients).sum(axis=(1, 2))


class _Hessian(NamedTuple):
    """Without the penalty, and about the rows' `centre` under this curvature."""

    places: Any
    curvature: Array
    centre: Array
    products: Array


class Primal(Space):
    """For rows > width. The coefficients are the weights. With `places`, the matrix must be in memory."""

    def __init__(self, problems: Sequence[Problem], matrix: Panels) -> None:
        super().__init__(problems, matrix.n)
        self.matrix, self.size, self.dtype = matrix, matrix.width, matrix.dtype
        # Rows that are read again for each step make steps costly too.
        flops = max(self.counts) * self.size**2
        self.patience = 12 if matrix.is_kept and flops > matrix.execution.tuning.costly_hessian_flops else 2
        self._totals, self._centres = np.zeros(len(problems)), np.zeros((len(problems), self.size))
        self._factors: dict[int, Cholesky] = {}
        self._last: _Hessian | None = None

    def _hessian(self, places: Any, curvature: Array) -> _Hessian:
        # Of all rows: a sample misses the rare ones that alone span a direction, and the steps then stall.
        roots = np.sqrt(curvature).astype(self.dtype)

        def part(cut: slice, panel: Array) -> Array:
            if places is not None:
                first, cut = cut.start, slice(*np.searchsorted(places, [cut.start, cut.stop]))
                panel = panel[places[cut] - first]
            weighted = panel * roots[cut, None]
            return np.vstack([gram(weighted, of_rows=False), roots[cut] @ weighted])

        sums = self.matrix.total(part)
        centre = sums[-1] / curvature.sum()
        sums[:-1] -= np.outer(sums[-1], centre.astype(sums.dtype))
        return _Hessian(places, curvature, centre, sums[:-1].astype(self.dtype, copy=False))

    def factor(self, fit: int, curvature: Array) -> Array:
        """At their start, the fits of one set of rows under several penalties or labellings need only one Hessian."""
        places, count, last = self.problems[fit].places, self.counts[fit], self._last
        curvature, ratio = curvature.copy(), 0.0
        if last and last.places is places and fit not in self._factors:
            ratio = float(curvature[:count].sum() / last.curvature.sum())
        if last and ratio and drift(ratio * last.curvature, curvature[:count]) < _ALIKE:
            curvature[:count] = ratio * last.curvature
        else:
            last, ratio = self._hessian(places, curvature[:count]), 1.0
        self._last = last if fit not in self._factors and fit + 1 < len(self.problems) else None
        self._totals[fit], self._centres[fit] = curvature[:count].sum(), last.centre
        self._factors[fit] = factored(
            last.products * ratio if self._last or ratio != 1 else last.products, 1.0
        )
        return curvature

    def step(self, which: Array, slope: Array, coefficients: Array) -> tuple[Array, Array]:
        matrix, slopes, totals = self.matrix, self.spread(which, slope), slope.sum(axis=1)
        if len(matrix.cuts) == 1:
            gradients = matrix.transposed_dot(slopes.T).T
        else:  # over many rows, float32 sums round by more than the last steps, which would never end
            gradients = matrix.total(
                lambda cut, panel: np.array([np.einsum("i,ij->j", one[cut], panel) for one in slopes])
            )
        centres = self._centres[which]
        steps = centres * totals[:, None] - gradients - coefficients
        for step, fit in zip(steps, which.tolist(), strict=True):
            step[:] = self._factors[fit].solve(step)
        return steps, -totals / self._totals[which] - (centres * steps).sum(axis=1)

    def scores(self, which: Array, coefficients: Array) -> Array:
        return self.picked(which, self.matrix.dot(coefficients.T).T)
