"""States without a concept, and the way back from a probe of them to a probe of raw states."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from analyses.data.features import Features
from analyses.data.sequences import Runs
from analyses.probes.fitted import LinearProbe, MatrixProbe, NetworkProbe, Probe
from analyses.solvers import leace
from analyses.utils.arrays import Array
from analyses.utils.execution import Tuning
from featurestore.probes.scorer import Layer

Erasers = list[tuple[slice, leace.Eraser]]  # one for each layer, where layers lie side by side


@dataclass(frozen=True, eq=False)
class _AfterErasure:
    erasers: Erasers
    inner: Probe

    @property
    def C(self) -> float | None:
        return self.inner.C

    def score(self, raw: Array) -> Array:
        return self.inner.score(np.hstack([erase(raw[:, part]) for part, erase in self.erasers]))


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

    def _on_raw(self, weights: Array, bias: Array | float) -> tuple[Array, Array]:
        parts, shifts = zip(
            *(eraser.through(weights[..., part]) for part, eraser in self._erasers), strict=True
        )
        return np.concatenate(parts, axis=-1), bias + np.sum(shifts, axis=0)

    def network_on_raw(self, probe: NetworkProbe) -> NetworkProbe:
        first, *rest = probe.scorer.layers
        return replace(probe, scorer=replace(probe.scorer, layers=(Layer(*self._on_raw(*first)), *rest)))

    def on_raw(self, probe: Probe) -> Probe:
        """The eraser is affine, so it folds into a probe's weights, and a saved probe needs nothing else."""
        if not isinstance(probe, LinearProbe | MatrixProbe):
            return _AfterErasure(self._erasers, probe)
        weights, bias = self._on_raw(probe.weights, probe.bias)
        if isinstance(probe, LinearProbe):
            return replace(probe, weights=weights, bias=float(bias))
        return replace(probe, weights=weights, bias=bias)
