"""L2-penalised logistic and least-squares fits with a free intercept, by Newton's method.

The objective is `sum(costs * loss(score, label)) + |w|² / 2`. A step is not taken as it comes: the objective is
minimised over the span of that step, the one before and the current solution. That keeps the iteration count
low on separable data, and makes an old factorisation nearly as good as a new one.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError
from scipy.special import expit

from analyses.solvers.lapack import Cholesky, gram, symmetric_dot
from analyses.solvers.panels import ImpreciseError, Panels
from analyses.utils.arrays import Array

# The fit ends with a Newton step that moves no training score by more than this share of their mean size.
_TOLERANCE = {"float32": 5e-4, "float64": 1e-7}
_REFACTOR_AFTER = 0.7  # root mean square change of the rows' log curvature


def _factored(matrix: Array, diagonal: Array | float) -> Cholesky:
    attempt = matrix.copy()
    attempt.flat[:: len(matrix) + 1] += diagonal
    try:
        return Cholesky(attempt)
    except LinAlgError:
        raise ImpreciseError from None


class Dual:
    """For rows ≤ width. The coefficients weigh the rows, and only their Gram matrix is needed."""

    def __init__(self, rows: Panels, products: Array) -> None:
        self.rows = rows
        self.gram, self.size, self.dtype = products, len(products), products.dtype
        self.patience = 2  # steps in which one factorisation must shrink the step tenfold, or be made anew

    def scores(self, coefficients: Array) -> Array:
        return symmetric_dot(self.gram, coefficients)

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        """The weights, and their scores from the rows themselves, which a float32 Gram matrix only comes near."""
        weights = self.rows.transposed_dot(coefficients)
        return weights, self.rows.dot(weights).astype(np.float64) if self.dtype == np.float32 else scores

    def paired(self, coefficients: Array, scores: Array) -> Array:
        """What other coefficients are multiplied by, for the inner product of the two weight vectors."""
        return scores

    def rounding(self, coefficients: Array) -> float:
        """What float64 cannot resolve in a score. Equal rows with both labels have large, cancelling terms."""
        return float(1e-15 * self.gram.diagonal().max() * np.abs(coefficients).sum())

    def factor(self, curvature: Array) -> None:
        self._inverse = 1 / curvature
        self._cholesky = _factored(self.gram, self._inverse)
        self._of_ones = self._cholesky.solve(np.ones(self.size))

    def step(self, slope: Array, coefficients: Array) -> tuple[Array, float]:
        step = self._cholesky.solve(-(slope + coefficients) * self._inverse)
        shift = (step.sum() + coefficients.sum()) / self._of_ones.sum()
        return step - shift * self._of_ones, shift


class Primal:
    """For rows > width. The coefficients are the weights."""

    def __init__(self, matrix: Panels) -> None:
        self.matrix, self.size, self.dtype = matrix, matrix.width, matrix.dtype
        # Rows that are read again for each step make steps costly too.
        is_costly = matrix.is_kept and matrix.n * self.size**2 > matrix.execution.tuning.costly_hessian_flops
        self.patience = 12 if is_costly else 2

    def scores(self, coefficients: Array) -> Array:
        return self.matrix.dot(coefficients).astype(np.float64)

    def weights(self, coefficients: Array, scores: Array) -> tuple[Array, Array]:
        return coefficients, scores

    def paired(self, coefficients: Array, scores: Array) -> Array:
        return coefficients

    def rounding(self, coefficients: Array) -> float:
        return 0.0

    def factor(self, curvature: Array) -> None:
        # Of all rows: a sample misses the rare ones that alone span a direction, and the steps then stall.
        roots = np.sqrt(curvature).astype(self.dtype)

        def part(cut: slice, panel: Array) -> Array:
            weighted = panel * roots[cut, None]
            return np.vstack([gram(weighted, of_rows=False), roots[cut] @ weighted])

        sums = self.matrix.total(part)
        self._total = curvature.sum()
        self._centre = sums[-1] / self._total
        sums[:-1] -= np.outer(sums[-1], self._centre.astype(sums.dtype))
        self._cholesky = _factored(sums[:-1].astype(self.dtype, copy=False), 1.0)

    def step(self, slope: Array, coefficients: Array) -> tuple[Array, float]:
        matrix = self.matrix
        if len(matrix.cuts) == 1:
            gradient = matrix.transposed_dot(slope) + coefficients
        else:  # over many rows, float32 sums round by more than the last steps, which would never end
            gradient = matrix.total(lambda cut, panel: np.einsum("i,ij->j", slope[cut], panel)) + coefficients
        step = self._cholesky.solve(self._centre * slope.sum() - gradient)
        return step, -slope.sum() / self._total - self._centre @ step


class _Loss:
    def __init__(self, labels: Array, costs: Array, squared: bool) -> None:
        self.signs, self.costs, self.squared = 2.0 * labels - 1, costs, squared

    def value(self, scores: Array) -> float:
        margins = self.signs * scores
        return float(self.costs @ ((1 - margins) ** 2 / 2 if self.squared else np.logaddexp(0, -margins)))

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        if self.squared:
            return self.costs * (scores - self.signs), self.costs
        margins = self.signs * scores
        miss = self.costs * expit(-margins)
        return -self.signs * miss, miss * expit(margins) + 1e-30


class Solution(NamedTuple):
    weights: Array
    intercept: Any  # a float, or one for each of several outputs
    scores: Array  # of the training rows, without the intercept


def minimise(space: Dual | Primal, labels: Array, costs: Array, squared: bool = False) -> Solution:
    loss = _Loss(labels, costs, squared)
    share = costs @ labels / costs.sum()
    intercept = 2 * share - 1 if squared else float(np.log(share / (1 - share)))
    # Rows: the solution, the new step, the step before. The scores have a fourth, for the intercept.
    directions, moves = np.zeros((3, space.size)), np.zeros((4, len(labels)))
    moves[3] = 1
    factored: Array | None = None  # the curvature that the factorisation was made for
    noise, corrections = 1e-13, 0
    sizes: list[float] = []  # of the steps made with it
    for _ in range(100):
        scores = moves[0] + intercept
        slope, curvature = loss.derivatives(scores)
        curvature = np.maximum(curvature, 1e-10 * curvature.max())
        is_slow = len(sizes) > space.patience + 1 and sizes[-1] > sizes[-1 - space.patience] / 10
        if factored is None or is_slow or _drift(factored, curvature) > _REFACTOR_AFTER:
            space.factor(factored := curvature)
            sizes = []
        directions[1], shift = space.step(slope, directions[0])
        moves[1] = space.scores(directions[1])
        size, reached = np.abs(moves[1] + shift).max(), moves[0] + moves[1]
        noise = max(noise, space.rounding(np.abs(directions[:2]).sum(axis=0)))
        if not (np.isfinite(size) and noise < 1e-6):
            break
        sizes.append(size)
        tolerance = _TOLERANCE[space.dtype.name] * min(10, np.abs(moves[0]).mean()) + noise
        if size <= tolerance:
            # An old factorisation can understate the step, by at most the factor that any curvature has fallen.
            if size * (factored / curvature).max() > 10 * tolerance:
                factored = None
                continue
            keep = np.abs(reached).max() > noise  # or else the rows say nothing of the labels
            directions[0], intercept = keep * (directions[0] + directions[1]), intercept + shift
            weights, moves[0] = space.weights(directions[0], keep * reached)
            if np.abs(moves[0] - keep * reached).max() <= 2 * tolerance:
                return Solution(weights, intercept, moves[0])
            if (corrections := corrections + 1) > 3:
                break
            sizes = []
            continue
        # Mirrored, not averaged: the first row must give the same gradient as the Newton step was made from.
        penalty = np.zeros((4, 4))
        penalty[:3, :3] = np.triu(directions @ space.paired(directions, moves[:3]).T)
        amounts = _best_mix(loss, scores, moves, penalty + np.triu(penalty, 1).T)
        directions[2], moves[2] = amounts[:3] @ directions, amounts[:3] @ moves[:3]
        directions[0] += directions[2]
        moves[0] += moves[2]
        intercept += amounts[3]
    raise ImpreciseError


def _drift(old: Array, new: Array) -> float:
    return float(np.sqrt((old + new) @ np.log(new / old) ** 2 / (old + new).sum()))


def _best_mix(loss: _Loss, scores: Array, moves: Array, penalty: Array) -> Array:
    """How much of each move to add. `penalty` holds the inner products of their weight vectors."""
    amounts, value, first_gain = np.zeros(4), loss.value(scores), 0.0
    for _ in range(10):
        slope, curvature = loss.derivatives(scores)
        gradient = moves @ slope + penalty[0] + penalty @ amounts
        hessian = (moves * curvature) @ moves.T + penalty
        # The moves may be nearly parallel, or zero, so the system is scaled and slightly damped.
        scale = 1 / np.sqrt(np.abs(hessian.diagonal()) + 1e-300)
        step = -scale * np.linalg.solve(hessian * scale * scale[:, None] + 1e-6 * np.eye(4), gradient * scale)
        gain = -gradient @ step
        first_gain = first_gain or gain
        if gain <= 1e-3 * first_gain:
            break
        change = step @ moves
        for length in 0.5 ** np.arange(30):
            tried = amounts + length * step
            reached = loss.value(scores + length * change) + penalty[0] @ tried + tried @ penalty @ tried / 2
            if reached <= value + 1e-13 * abs(value):
                amounts, scores, value = tried, scores + length * change, reached
                break
        else:
            break
    return amounts
