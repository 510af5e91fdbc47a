"""Fitted probes, and scoring rows with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from analyses.data.features import Features, TokenProbabilities, TokenStates
from analyses.data.targets import Target
from analyses.solvers.panels import row_panels
from analyses.utils.arrays import Array
from analyses.utils.execution import Tuning
from featurestore.probes.scorer import Layer, RunningScore, Scorer

NEVER = -1e30  # the logit of a class that was not trained on


@dataclass(frozen=True, eq=False)
class Probe:
    """`score` takes (rows, width) raw float64 features, and a higher score speaks for label 1.

    For classes a row has a log-probability of each, and for numbers a prediction of each column. Equal rows must get
    exactly equal scores, in one call or in several: metrics allow nothing for rounding.
    """

    score: Callable[[Any], Array]
    scorer: Scorer | None = None  # the same as weights on raw states, which `probe fit` can save
    C: float | None = None  # the inverse penalty that it was fitted with, if its family has one
    converged: bool = True

    @classmethod
    def of(cls, scorer: Scorer, C: float | None = None, converged: bool = True) -> Self:
        return cls(scorer.rows, scorer, C, converged)

    @classmethod
    def linear(cls, weights: Array, bias: Any, C: float | None = None, task: str = "binary") -> Self:
        """From a (width,) direction, or (outputs, width) for classes and numbers."""
        if task != "number" and not weights.any():
            bias = np.round(bias, 12)  # probes of constant states must tie, whatever their rounding
        return cls.of(
            Scorer((Layer(np.ascontiguousarray(np.atleast_2d(weights)), np.atleast_1d(bias)),), task=task), C
        )

    @classmethod
    def of_outputs(cls, weights: Array, bias: Array, target: Target, C: float | None = None) -> Self:
        """From a row for each numeric column, or each class that the target has. No other class is ever predicted.

        For a binary target, the first row is zero.
        """
        if target.kind == "binary":
            return cls.linear(weights[1], bias[1], C)
        if target.kind == "number":
            return cls.linear(weights, bias, C, "number")
        present, count = np.unique(target.values), len(target.names)
        every, offsets = np.zeros((count, weights.shape[1])), np.full(count, NEVER)
        every[present], offsets[present] = weights, bias
        return cls.linear(every, offsets, C, "classes")

    def after(self, transform: Callable[[Any], Array]) -> "Probe":
        """The probe of the features that `transform` takes."""
        return Probe(lambda raw: self.score(transform(raw)), C=self.C)


def score(features: Features, rows: Array, probes: Sequence[Probe], tuning: Tuning) -> Array:
    """(rows, probes) float64 scores, with a third axis for classes or numeric columns."""
    if isinstance(features, TokenProbabilities):
        chosen = features.matrix[rows]
        return np.stack([probe.score(chosen) for probe in probes], axis=1)
    scorers = [probe.scorer for probe in probes if probe.scorer]
    if isinstance(features, TokenStates) and any(scorer.aggregate != "none" for scorer in scorers):
        chains = features.chains(rows)
        return np.array([[RunningScore(scorer).push(states)[-1] for scorer in scorers] for states in chains])
    lines = [scorer.layers[0] for scorer in scorers if len(scorer.layers) == 1 and scorer.task == "binary"]

    def of_panel(cut: slice) -> Array:
        raw = np.ascontiguousarray(features.take(rows[cut]), dtype=np.float64)
        if len(lines) < len(probes):
            return np.stack([probe.score(raw) for probe in probes], axis=1)
        # The same dot products, with each row in the cache for all of them.
        weights, biases = map(np.concatenate, zip(*lines, strict=True))
        return (raw[:, None, None, :] @ weights[:, :, None])[..., 0, 0] + biases

    parts = [of_panel(cut) for cut in row_panels(len(rows), 8 * features.width, tuning)]
    return np.concatenate(parts) if parts else np.empty((0, len(probes)))


def is_line(probe: Probe) -> bool:
    """Whether its score is one weighted sum of a row's features."""
    scorer = probe.scorer
    return scorer is not None and (len(scorer.layers), scorer.task, scorer.aggregate) == (1, "binary", "none")


def score_lines(features: Features, rows: Array, probes: Sequence[Probe], tuning: Tuning) -> Array:
    """(probes, rows) scores by matrix products, which are quicker than `score`. Equal rows tie only within a call."""
    lines = [probe.scorer.layers[0] for probe in probes if probe.scorer]
    weights, biases = map(np.concatenate, zip(*lines, strict=True))
    scores, first_of, firsts = np.empty((len(probes), len(rows))), dict[int, int](), list[int]()
    for cut in row_panels(len(rows), 8 * features.width, tuning):
        raw = features.take(rows[cut])
        raw += 0.0  # which drops the sign of a zero
        firsts += [first_of.setdefault(hash(row.tobytes()), at) for at, row in enumerate(raw, cut.start)]
        scores[:, cut] = weights @ raw.astype(np.float64).T + biases[:, None]
    return scores if len(first_of) == len(rows) else scores[:, firsts]
