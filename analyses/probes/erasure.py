"""States without a concept, and the way back from a probe of them to a probe of raw states."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from analyses.data.features import Features
from analyses.data.sequences import Runs
from analyses.probes.probe import Probe
from analyses.solvers import leace
from analyses.utils.arrays import Array
from analyses.utils.execution import Tuning
from featurestore.probes.scorer import Layer


class Erased(Features):
    """`raw` features, through an eraser that is fitted on `rows`. `bases` are `Concept.bases` of those."""

    def __init__(self, raw: Features, rows: Array, bases: tuple[Array, Array], tuning: Tuning) -> None:
        self.width, self.parts, self.layers, self.is_held = raw.width, raw.parts, raw.layers, raw.is_held
        self._raw = raw
        self._erasers = [(part, leace.fit(raw, rows, part, *bases, tuning)) for part in raw.parts]

    def _erased(self, states: Array) -> Array:
        return np.hstack([eraser.in_bulk(states[:, part]) for part, eraser in self._erasers])

    def take(self, rows: Array, part: slice | None = None) -> Array:
        if part is None:
            return self._erased(self._raw.take(rows))
        return self._erasers[self.parts.index(part)][1].in_bulk(self._raw.take(rows, part))

    def ragged(self, rows: Array) -> tuple[Array, Runs]:
        states, runs = self._raw.ragged(rows)
        return self._erased(states).astype(np.float32), runs

    def pieces(self, rows: Array) -> list[slice]:
        return self._raw.pieces(rows)

    def on_raw(self, probe: Probe) -> Probe:
        """The eraser is affine, so it folds into a probe's first layer, and a saved probe needs nothing else."""
        erasers = self._erasers  # the probe must not keep the states alive
        if probe.scorer is None:
            return probe.after(lambda raw: np.hstack([erase(raw[:, part]) for part, erase in erasers]))
        (weight, bias), *rest = probe.scorer.layers
        weights, shifts = zip(*(eraser.through(weight[:, part]) for part, eraser in erasers), strict=True)
        first = Layer(np.hstack(weights), bias + np.sum(shifts, axis=0))
        return Probe.of(replace(probe.scorer, layers=(first, *rest)), probe.C, probe.converged)
