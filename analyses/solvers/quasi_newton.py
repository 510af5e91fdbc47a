"""L2-penalised multinomial logistic regression with free intercepts, by L-BFGS.

The objective is `sum(costs * loss(scores, row's target)) + |W|² / 2`. Its Hessian has (width × outputs)² entries, which
rules out Newton's method. A block of it for each output takes most of the iterations away. Steps are judged by slopes
alone, as float32 rounds the objective by more than they gain.
"""

from collections import deque

import numpy as np

from analyses.solvers.newton import Solution
from analyses.solvers.panels import ImpreciseError, Panels
from analyses.utils.arrays import Array

_EXACT_ROWS = 64  # of each output, in the preconditioner
_EXACT_VALUES = 2**24  # the most that they, or the design, may have
_MEMORY = 8
_MOST_STEPS = 5000
_REFRESH_EVERY = 10  # steps, for the preconditioner
# A fit ends when the next step would gain less than this share of the penalty.
_TOLERANCE = {"float32": 1e-7, "float64": 1e-12}


class CrossEntropy:
    """`labels` number the classes from 0, each of which has some cost. `start` has the best intercepts alone."""

    def __init__(self, labels: Array, costs: Array) -> None:
        totals = np.bincount(labels, costs)
        # For two classes scikit-learn fits one vector, and two opposite ones would pay half of its penalty.
        costs = costs / 2 if len(totals) == 2 else costs
        self._labelled, self._costs = (np.arange(len(labels)), labels), costs[:, None]
        self.start, self.total = np.log(totals) - np.log(totals).mean(), float(costs.sum())

    def derivatives(self, scores: Array) -> tuple[Array, Array]:
        """The first and the second, by each of the (rows, classes) scores."""
        # The floor keeps subnormal numbers, which are very slow, out of the products.
        shares = np.exp(np.maximum(scores - scores.max(axis=1, keepdims=True), -50))
        shares /= shares.sum(axis=1, keepdims=True)
        slope = shares * self._costs.astype(scores.dtype)
        curvature = slope * (1 - shares)
        slope[self._labelled] = 0
        slope[self._labelled] = -slope.sum(axis=1)  # exact where the row's own share rounds to 1
        return slope, curvature


def _inner(one: Array, other: Array) -> float:
    return float(np.vdot(one, other))


class _Inverse:
    """Roughly that of the Hessian, with a block for each output. It is the diagonal, or with `n_exact` it takes that
    many rows of each output whole: once classes are nearly parted, a few rows hold most of a class's curvature.
    """

    def __init__(self, design: Panels, curvature: Array, total: float, n_exact: int) -> None:
        self._factors: Array | None = None
        if n_exact:
            chosen = np.argpartition(-curvature.T, n_exact - 1, axis=1)[:, :n_exact]
            roots, curvature = np.sqrt(np.take_along_axis(curvature.T, chosen, axis=1)), curvature.copy()
            np.put_along_axis(curvature.T, chosen, 0, axis=1)
        diagonal = [design.squares_dot(curvature) + 1, curvature.sum(axis=0) + 1e-6 * total]
        self._scale = 1 / np.sqrt(np.vstack(diagonal, dtype=design.dtype))
        if n_exact:  # by Woodbury's identity
            rows = np.pad(design.whole().astype(design.dtype), [(0, 0), (0, 1)], constant_values=1)[chosen]
            rows *= roots[:, :, None]
            rows *= self._scale.T[:, None]
            products = rows @ rows.swapaxes(1, 2) + np.eye(n_exact, dtype=design.dtype)
            try:
                self._factors = np.linalg.inv(np.linalg.cholesky(products)) @ rows
            except np.linalg.LinAlgError:
                raise ImpreciseError from None

    def __call__(self, vector: Array) -> Array:
        vector = vector * self._scale
        if self._factors is not None:
            amounts = self._factors @ np.ascontiguousarray(vector.T)[:, :, None]
            vector -= (amounts.swapaxes(1, 2) @ self._factors)[:, 0].T
        return vector * self._scale


def _direction(gradient: Array, inverse: _Inverse, history: deque[tuple[Array, Array, float]]) -> Array:
    """The two-loop recursion, from an inverse that is scaled to agree with the last step."""
    step, amounts = -gradient, []
    for moved, change, product in reversed(history):
        amounts.append(_inner(moved, step) / product)
        step -= amounts[-1] * change
    step = inverse(step)
    step -= step.mean(axis=1, keepdims=True)  # which changes no prediction
    if history:
        _, change, product = history[-1]
        step *= product / _inner(change, inverse(change))
    for (moved, change, product), amount in zip(history, reversed(amounts), strict=True):
        step += (amount - _inner(change, step) / product) * moved
    return step


def minimise(design: Panels, loss: CrossEntropy) -> Solution:
    """(width, outputs) weights. The design's columns should be roughly centred."""
    dtype = np.dtype(design.dtype)
    tolerance, floor = _TOLERANCE[dtype.name], (10 * np.finfo(dtype).eps) ** 2 * loss.total
    solution = np.zeros((design.width + 1, len(loss.start)), dtype)  # the last row holds the intercepts
    solution[-1] = loss.start
    scores = design.dot(solution[:-1]) + solution[-1]
    slope, curvature = loss.derivatives(scores)
    is_small = max(len(scores), _EXACT_ROWS * len(loss.start)) * design.width <= _EXACT_VALUES
    n_exact = min(_EXACT_ROWS, len(scores)) if is_small else 0

    def gradient_at(slope: Array) -> Array:
        return np.vstack([design.transposed_dot(slope) + solution[:-1], slope.sum(axis=0)], dtype=dtype)

    gradient, history = gradient_at(slope), deque[tuple[Array, Array, float]](maxlen=_MEMORY)
    for count in range(_MOST_STEPS):
        if count % _REFRESH_EVERY == 0:
            # At first all rows weigh alike.
            inverse = _Inverse(design, curvature, loss.total, n_exact if count else 0)
        step = _direction(gradient, inverse, history)
        gain = -_inner(gradient, step)
        if gain < -floor:  # rounding has spoilt the preconditioner
            break
        if gain <= tolerance * _inner(solution[:-1], solution[:-1]) + floor:
            return Solution(
                solution[:-1].astype(np.float64), solution[-1].astype(np.float64), scores - solution[-1]
            )
        move, length = design.dot(step[:-1]) + step[-1], 1.0
        linear, quadratic = _inner(solution[:-1], step[:-1]), _inner(step[:-1], step[:-1])
        for _ in range(40):
            slope, curvature = loss.derivatives(reached := scores + length * move)
            if (rise := _inner(slope, move) + linear + length * quadratic) <= gain / 2:
                break
            length *= min(0.5, max(0.1, gain / (gain + rise)))  # towards where the slope would be 0
        else:
            break
        step *= length
        solution += step
        scores, before, gradient = reached, gradient, gradient_at(slope)
        if (product := _inner(step, change := gradient - before)) > 0:
            history.append((step, change, product))
    raise ImpreciseError
