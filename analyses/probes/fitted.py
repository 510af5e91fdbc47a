"""Fitted probes, and scoring rows with them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from analyses.data.features import Features, TokenProbabilities, TokenStates
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import Array
from analyses.utils.execution import Tuning
from featurestore.probes.scorer import Layer, RunningScore, Scorer

NEVER = -1e30  # the logit of a class that was not trained on


def _dots(rows: Array, directions: Array) -> Array:
    """(rows, directions). A matrix product would round a row by where it lies, and so part equal rows."""
    rows, directions = np.ascontiguousarray(rows), np.ascontiguousarray(directions)
    return (rows[:, None, None, :] @ directions[:, :, None])[..., 0, 0]  # one dot product for each


class Probe(Protocol):
    @property
    def C(self) -> float | None:
        """The inverse penalty that it was fitted with, if its family has one."""

    def score(self, raw: Array) -> Array:
        """A score for each row of raw float64 features. A higher one speaks for label 1.

        For classes a row has a log-probability of each, and for numbers a prediction of each column.

        Equal rows must get exactly equal scores, in one call or in several: metrics allow nothing for rounding.
        """


@dataclass(frozen=True, eq=False)
class LinearProbe:
    """One direction on raw features, which `probe fit` can save."""

    weights: Array
    bias: float
    C: float | None = None

    def __post_init__(self) -> None:
        if not self.weights.any():  # the folds' probes of constant states must tie, whatever their rounding
            object.__setattr__(self, "bias", round(self.bias, 12))

    def score(self, raw: Array) -> Array:
        return _dots(raw, self.weights[None])[:, 0] + self.bias

    @property
    def scorer(self) -> Scorer:
        return Scorer((Layer(self.weights[None], np.array([self.bias])),))


@dataclass(frozen=True, eq=False)
class MatrixProbe:
    """A direction for each class or numeric column. The scores of classes are made log-probabilities."""

    weights: Array  # (outputs, width)
    bias: Array
    is_classes: bool
    C: float | None = None

    @classmethod
    def of_classes(
        cls, weights: Array, bias: Array, present: Array, count: int, C: float | None = None
    ) -> MatrixProbe:
        """From those of the `present` ones among `count` classes. No other is ever predicted."""
        every, offsets = np.zeros((count, weights.shape[1])), np.full(count, NEVER)
        every[present], offsets[present] = weights, bias if weights.any() else bias.round(12)
        return cls(every, offsets, True, C)

    def score(self, raw: Array) -> Array:
        return self.scorer.rows(raw)

    @property
    def scorer(self) -> Scorer:
        return Scorer((Layer(self.weights, self.bias),), task="classes" if self.is_classes else "number")


@dataclass(frozen=True, eq=False)
class NetworkProbe:
    """Any layers and pooling, which `probe fit` can save. It scores `TokenStates` by whole chains."""

    scorer: Scorer
    converged: bool = True
    C: float | None = None

    def score(self, raw: Array) -> Array:
        return self.scorer.rows(raw)


@dataclass(frozen=True, eq=False)
class TokenProbe:
    """A probe of some columns of `TokenProbabilities`."""

    columns: Array
    inner: Probe

    @property
    def C(self) -> float | None:
        return self.inner.C

    def score(self, raw: Array) -> Array:
        return self.inner.score(raw[:, self.columns].toarray())  # type: ignore[attr-defined]


def score(features: Features, rows: Array, probes: Sequence[Probe], tuning: Tuning) -> Array:
    """(rows, probes) float64 scores, with a third axis for classes or numeric columns."""
    if isinstance(features, TokenProbabilities):
        chosen = features.matrix[rows]
        return np.stack([probe.score(chosen) for probe in probes], axis=1)
    scorers = [probe.scorer for probe in probes if isinstance(probe, NetworkProbe)]
    if scorers and isinstance(features, TokenStates):
        scores = np.empty((len(rows), len(probes)))
        for own, states in zip(scores, features.chains(rows), strict=True):
            own[:] = [RunningScore(scorer).push(states)[-1] for scorer in scorers]
        return scores
    linear = [probe for probe in probes if isinstance(probe, LinearProbe)]
    weights = np.stack([probe.weights for probe in linear]) if len(linear) == len(probes) else None

    def of_panel(cut: slice) -> Array:
        raw = features.take(rows[cut]).astype(np.float64, copy=False)
        if weights is None:
            return np.stack([probe.score(raw) for probe in probes], axis=1)
        return _dots(raw, weights) + [
            probe.bias for probe in linear
        ]  # each row is in the cache for all of them

    parts = [of_panel(cut) for cut in row_panels(len(rows), 8 * features.width, tuning)]
    return np.concatenate(parts) if parts else np.empty((0, len(probes)))
