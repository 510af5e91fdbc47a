"""Least-squares concept erasure (LEACE; Belrose et al., 2023), on what varies within the target's classes.

Plain LEACE removes all that covaries with the concept, and so removes much of a label that is correlated with it.
Here the states and the concept first lose what the target explains. The eraser then removes only what goes with the
concept among rows of the same class. The states' covariance is shrunk as in the authors' package.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from analyses.data.features import Features
from analyses.data.sequences import Runs
from analyses.probes.probe import Probe
from analyses.solvers.lapack import Cholesky, gram
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import NOTHING, Array, span
from analyses.utils.execution import Tuning
from featurestore.probes.scorer import Layer


class Eraser(NamedTuple):
    """`x − (x − mean) @ reading @ writing.T`, and 0 in the columns where nothing else varied."""

    mean: Array
    reading: Array  # (width, rank)
    writing: Array  # (width, rank)
    is_left: Array  # (width,)

    def __call__(self, states: Array) -> Array:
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


def fit_eraser(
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


def _erased(erasers: list[tuple[slice, Eraser]], states: Array) -> Array:
    return np.concatenate([eraser(states[..., part]) for part, eraser in erasers], axis=-1)


class Erased(Features):
    """`raw` features, through an eraser that is fitted on `rows`. `bases` are `Concept.bases` of those."""

    def __init__(self, raw: Features, rows: Array, bases: tuple[Array, Array], tuning: Tuning) -> None:
        self.width, self.parts, self.layers, self.is_held = raw.width, raw.parts, raw.layers, raw.is_held
        self._raw = raw
        self._erasers = [(part, fit_eraser(raw, rows, part, *bases, tuning)) for part in raw.parts]

    def take(self, rows: Array, part: slice | None = None) -> Array:
        if part is None:
            return _erased(self._erasers, self._raw.take(rows))
        return self._erasers[self.parts.index(part)][1](self._raw.take(rows, part))

    def ragged(self, rows: Array) -> tuple[Array, Runs]:
        states, runs = self._raw.ragged(rows)
        return _erased(self._erasers, states).astype(np.float32), runs

    def pieces(self, rows: Array) -> list[slice]:
        return self._raw.pieces(rows)

    def on_raw(self, probe: Probe) -> Probe:
        """The eraser is affine, so it folds into a probe's first layer, and a saved probe needs nothing else."""
        erasers = self._erasers  # the probe must not keep the states alive
        if probe.scorer is None:
            # Each row by itself, so that equal rows stay equal: a matrix product rounds a row by where it lies.
            return probe.after(lambda raw: _erased(erasers, raw[:, None])[:, 0])
        (weight, bias), *rest = probe.scorer.layers
        weights, shifts = zip(*(eraser.through(weight[:, part]) for part, eraser in erasers), strict=True)
        first = Layer(np.hstack(weights), bias + np.sum(shifts, axis=0))
        return Probe.of(replace(probe.scorer, layers=(first, *rest)), probe.C, probe.converged)
