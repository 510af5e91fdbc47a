"""L2-penalised logistic and least-squares fits with a free intercept, by Newton's method.

The objective is `sum(costs * loss(score, label)) + |w|² / 2`. A step is not taken as it comes: the objective is
minimised over the span of that step, the one before and the current solution. That keeps the iteration count
low on separable data, and makes an old or approximate factorisation nearly as good as a new one.

Fits on one matrix take their steps together, so that they share each pass over it and each call into NumPy.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from analyses.solvers.panels import ImpreciseError
from analyses.solvers.spaces import Space, drift, padded
from analyses.utils.arrays import Array

# The fit ends with a Newton step that moves no training score by more than this share of their mean size.
_TOLERANCE = {"float32": 5e-4, "float64": 1e-7}
_REFACTOR_AFTER = 0.7  # root mean square change of the rows' log curvature
_BATCH_ROWS = 2**16  # of all fits in a batch
_BATCH_FACTORS = 2**24  # values in their factorisations
_BATCH_FITS = 64


class Solution(NamedTuple):
    weights: Array
    intercept: Any  # a float, or one for each of several outputs
    scores: Array  # of the training rows, without the intercept


class _Point(NamedTuple):
    """The loss of each fit at some scores, with its first and second derivatives by each."""

    scores: Array
    value: Array
    slope: Array
    curvature: Array

    def take(self, kept: Array) -> Self:
        return type(self)(*(part[kept] for part in self))


class _Loss(NamedTuple):
    signs: Array
    costs: Array
    squared: bool

    def take(self, kept: Array) -> Self:
        return type(self)(self.signs[kept], self.costs[kept], self.squared)

    def at(self, scores: Array) -> _Point:
        if self.squared:
            slope = self.costs * (misses := scores - self.signs)
            return _Point(scores, _dots(slope, misses) / 2, slope, self.costs)
        margins = self.signs * scores
        odds = np.exp(np.maximum(-np.abs(margins), -80))  # of the less likely label
        value = _dots(self.costs, np.log1p(odds) - np.minimum(margins, 0))
        likelier = 1 / (1 + odds)
        weighted = self.costs * likelier
        slope = np.maximum(odds, margins < 0) * weighted * -self.signs
        return _Point(scores, value, slope, weighted * odds * likelier)


def _dots(one: Array, other: Array) -> Array:
    return (one[:, None] @ other[:, :, None])[:, 0, 0]


def _mixed(amounts: Array, vectors: Array) -> Array:
    return (amounts[:, None] @ vectors)[:, 0]


def batches(count: int, n_rows: int, width: int, each: int = 1) -> Iterator[slice]:
    """Even runs of so many items, of `each` fits of up to this size, that are few enough to be solved together."""
    most = max(1, min(_BATCH_FITS, _BATCH_ROWS // n_rows, _BATCH_FACTORS // min(n_rows, width) ** 2) // each)
    step = math.ceil(count / math.ceil(count / most))
    return (slice(start, start + step) for start in range(0, count, step))


def minimise(space: Space, squared: bool = False) -> list[Solution]:
    """The optimum of each of the space's problems.

    Raises:
        ImpreciseError: If the space's precision is not enough for one of them.
    """
    labels, costs = (padded([problem[part] for problem in space.problems]) for part in (0, 1))
    loss, share = _Loss(2 * labels - 1, costs, squared), _dots(costs, labels) / costs.sum(axis=1)
    intercepts = 2 * share - 1 if squared else np.log(share / (1 - share))
    count, solutions = len(labels), dict[int, Solution]()
    # For each fit: the solution, the new step, the step before. The scores have a fourth, for the intercept.
    directions, moves = np.zeros((count, 3, space.size)), np.zeros((count, 4, labels.shape[1]))
    moves[:, 3] = 1
    which, point = np.arange(count), loss.at(moves[:, 0] + intercepts[:, None])  # of the fits that go on
    factored = np.ones_like(costs)  # the curvature that each factorisation was made for
    is_stale, noise, corrections = np.ones(count, dtype=bool), np.full(count, 1e-13), np.zeros(count)
    sizes: list[list[float]] = [[] for _ in which]  # of the steps made with each factorisation
    for _ in range(space.most_steps):
        curvature = np.maximum(point.curvature, 1e-10 * point.curvature.max(axis=1, keepdims=True) + 1e-30)
        if not (squared or is_stale.all()):
            is_stale |= drift(factored, curvature) > _REFACTOR_AFTER
        for place, fit in enumerate(which.tolist()):
            made = sizes[fit]
            if is_stale[place] or (
                len(made) > space.patience + 1 and made[-1] > made[-1 - space.patience] / 10
            ):
                factored[place], sizes[fit] = space.factor(fit, curvature[place]), []
        directions[:, 1], shifts = space.step(which, point.slope, directions[:, 0])
        moves[:, 1] = space.scores(which, directions[:, 1])
        size = np.abs(moves[:, 1] + shifts[:, None]).max(axis=1)
        noise = np.maximum(noise, space.rounding(directions[:, :2]))
        if not (np.isfinite(size).all() and noise.max() < 1e-6):
            break
        for fit, one in zip(which.tolist(), size.tolist(), strict=True):
            sizes[fit].append(one)
        tolerance = _TOLERANCE[space.dtype.name] * np.minimum(10, np.abs(moves[:, 0]).mean(axis=1)) + noise
        is_stale = size <= tolerance
        if is_stale.any():
            # An old factorisation can understate the step, by at most the factor that any curvature has fallen.
            ends = np.flatnonzero(is_stale & (size * (factored / curvature).max(axis=1) <= 10 * tolerance))
            is_stale[ends], goes_on = False, np.ones(len(which), dtype=bool)
            for place in ends.tolist():
                fit, reached = which[place], moves[place, 0] + moves[place, 1]
                keep = np.abs(reached).max() > noise[place]  # or else the rows say nothing of the labels
                directions[place, 0] = keep * (directions[place, 0] + directions[place, 1])
                directions[place, 1], moves[place, 1], sizes[fit] = 0, 0, []
                intercepts[place] += shifts[place]
                weights, moves[place, 0] = space.weights(directions[place, 0].copy(), keep * reached)
                corrections[fit] += 1
                if np.abs(moves[place, 0] - keep * reached).max() <= 2 * tolerance[place]:
                    scores = moves[place, 0, : len(space.problems[fit].labels)].copy()
                    solutions[fit], goes_on[place] = Solution(weights, intercepts[place], scores), False
                elif corrections[fit] > 3:
                    raise ImpreciseError
            if not goes_on.any():
                return [solutions[fit] for fit in range(count)]
            state: tuple[Any, ...] = which, directions, moves, intercepts, factored, is_stale, noise
            which, directions, moves, intercepts, factored, is_stale, noise = (one[goes_on] for one in state)
            loss, point = loss.take(goes_on), point.take(goes_on)
            if goes_on[ends].any():  # their scores were corrected
                point = loss.at(moves[:, 0] + intercepts[:, None])
        # Mirrored, not averaged: the first row must give the same gradient as the Newton step was made from.
        penalty = np.zeros((len(which), 4, 4))
        products = directions @ space.paired(which, directions, moves[:, :3]).swapaxes(1, 2)
        penalty[:, :3, :3] = np.where(_IS_UPPER, products, products.swapaxes(1, 2))
        amounts, point = _best_mix(loss, point, moves, penalty)
        directions[:, 2], moves[:, 2] = (_mixed(amounts[:, :3], one[:, :3]) for one in (directions, moves))
        directions[:, 0] += directions[:, 2]
        moves[:, 0] += moves[:, 2]
        intercepts += amounts[:, 3]
    raise ImpreciseError


_IS_UPPER, _DAMPING = np.tri(3, dtype=bool).T, 1e-6 * np.eye(4)


def _best_mix(loss: _Loss, point: _Point, moves: Array, penalty: Array) -> tuple[Array, _Point]:
    """How much of each move to add, and the point reached. `penalty` holds the products of their weight vectors."""
    amounts, value, least_gain = np.zeros((len(moves), 4)), point.value, None
    for _ in range(10):
        gradient = (moves @ point.slope[:, :, None])[:, :, 0] + penalty[:, 0] + _mixed(amounts, penalty)
        hessian = (moves * point.curvature[:, None]) @ moves.swapaxes(1, 2) + penalty
        # The moves may be nearly parallel, or zero, so the system is scaled and slightly damped.
        scale = 1 / np.sqrt(np.abs(hessian.diagonal(axis1=1, axis2=2)) + 1e-300)
        system = hessian * scale[:, None] * scale[:, :, None] + _DAMPING
        step = -scale * np.linalg.solve(system, (gradient * scale)[:, :, None])[:, :, 0]
        gain = -_dots(gradient, step)
        least_gain = 1e-3 * np.abs(gain) if least_gain is None else least_gain
        lengths = 1.0 * (gain > least_gain)
        if not lengths.any():
            break
        change = _mixed(step, moves)
        while True:
            tried = amounts + lengths[:, None] * step
            reached = loss.at(point.scores + lengths[:, None] * change)
            total = reached.value + _dots(penalty[:, 0] + _mixed(tried, penalty) / 2, tried)
            is_worse = ~(total <= value + 1e-13 * np.abs(value)) & (lengths > 0)
            if not is_worse.any():
                break
            lengths[is_worse] *= 0.5 * (lengths[is_worse] > 1e-9)
        amounts, point, value = tried, reached, total
        least_gain[lengths == 0] = np.inf
        if loss.squared:  # one step is exact
            break
    return amounts, point
