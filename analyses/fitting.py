"""Fitting one probe to one set of rows, and scoring rows with probes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from analyses.blocks import ImpreciseError, row_blocks
from analyses.discriminant import discriminant
from analyses.lapack import Array
from analyses.reduction import Reduction, first_precision
from analyses.siblings import Siblings
from analyses.solver import minimise
from analyses.states import States, Tokens
from analyses.work import Work
from featurestore.errors import InputError
from featurestore.query import Fitting

R = TypeVar("R")

KEPT_TOKENS = 50
PENALISED = ("logistic", "ridge")
_FLOAT32_C = 100  # under a weaker penalty, directions as small as float32's rounding get weight


@dataclass(frozen=True, eq=False)
class Probe:
    """`score = raw states @ weights + bias`, or else `function(raw states)`. `columns` are its tokens."""

    weights: Array
    bias: float
    C: float | None = None
    columns: Array | None = None
    function: Callable[[Array], Array] | None = None


class Trainer:
    """Fits probes to one set of rows. Fits with other labels or another C share the label-blind work."""

    def __init__(
        self,
        states: States,
        rows: Array,
        options: Fitting,
        work: Work,
        basis: Reduction | None = None,
        siblings: Siblings | None = None,
    ) -> None:
        self._states, self._rows, self._options, self._work, self._basis = states, rows, options, work, basis
        # Each is tried when the one before proves too coarse: (dtype, components, rotate). The last finds the rank
        # first, for rows that repeat.
        rotate, rank = options.probe not in PENALISED, options.pca or min(len(rows), states.width)
        dtypes = dict.fromkeys([first_precision(len(rows), states.width), np.float64])
        self._ways = [*((dtype, options.pca, rotate) for dtype in dtypes), (np.float64, rank, True)]
        self._reduction: Reduction | None = None
        self._siblings = siblings

    def reduced(self, use: Callable[[Reduction], R]) -> R:
        """`use(reduction)`, in the cheapest way that proves precise enough."""
        while self._ways:
            dtype, pca, rotate = self._ways[0]
            try:
                if self._reduction is None:
                    self._reduction = Reduction(
                        self._states, self._rows, pca, dtype, self._work, self._basis, rotate
                    )
                return use(self._reduction)
            except ImpreciseError:
                self._ways, self._reduction = self._ways[1:], None
        raise InputError("The fit does not converge. Choose a smaller C, or fewer components.")

    def fit(self, labels: Array, weights: Array | None, C: float) -> Probe:
        """`weights` are the rows' own, before the classes are balanced."""
        kind = self._options.probe
        if isinstance(self._states, Tokens):
            return self._on_tokens(self._states, labels, weights, C)
        if C > _FLOAT32_C and self._ways[0][0] == np.float32:
            self._ways, self._reduction = self._ways[1:], None
        if not isinstance(kind, str):
            return self.reduced(lambda reduction: _classifier(kind, reduction, labels, weights))
        weights = np.ones(len(labels)) if weights is None else weights
        if self._options.balanced:
            weights = weights * (weights.sum() / 2 / np.bincount(labels, weights))[labels]
        if kind == "mass-mean":
            return self._mass_mean(labels, weights)
        if kind == "lda":
            return self.reduced(
                lambda r: Probe(*r.from_weights(*discriminant(r.features.whole(), labels, weights)))
            )
        if self._siblings and C <= _FLOAT32_C:
            with suppress(ImpreciseError):
                return Probe(*self._siblings.fit(self._rows, labels, C * weights, kind == "ridge"), C)
        return self.reduced(
            lambda r: Probe(*r.from_solution(minimise(r.space(), labels, C * weights, kind == "ridge")), C)
        )

    def _mass_mean(self, labels: Array, weights: Array) -> Probe:
        shares = np.eye(2)[:, labels] * weights / np.bincount(labels, weights)[:, None]
        # Differences from one row, so that equal rows give exactly no direction.
        origin = self._states.take(self._rows[:1])[0].astype(np.float64)
        means = np.zeros((2, len(origin)))
        for cut in row_blocks(len(labels), len(origin)):
            means += shares[:, cut] @ (self._states.take(self._rows[cut]) - origin)
        direction = means[1] - means[0]
        return Probe(direction, float(-direction @ (origin + means.mean(axis=0))))

    def _on_tokens(self, tokens: Tokens, labels: Array, weights: Array | None, C: float) -> Probe:
        rows = tokens.matrix[self._rows]
        seen = np.unique(rows.indices)
        rows = rows[:, seen]
        sides = [rows[labels == label] for label in (0, 1)]
        means = [side.sum(axis=0) / side.shape[0] for side in sides]
        squares = sum(s.power(2).sum(axis=0) - s.shape[0] * m**2 for s, m in zip(sides, means, strict=True))
        # The floor is far below any real spread, and keeps rounding from ranking a constant probability.
        pooled = np.sqrt(np.maximum(squares / max(len(labels) - 2, 1), 1e-14 * (means[0] + means[1]) ** 2))
        cohens_d = np.abs(means[1] - means[0]) / np.maximum(pooled, 1e-300)
        kept = np.sort(np.argsort(-cohens_d, kind="stable")[:KEPT_TOKENS])
        dense = States(rows[:, kept].toarray())
        probe = Trainer(dense, np.arange(len(labels)), self._options, self._work).fit(labels, weights, C)
        return Probe(probe.weights, probe.bias, probe.C, seen[kept], probe.function)


def _classifier(prototype: Any, reduction: Reduction, labels: Array, weights: Array | None) -> Probe:
    from sklearn.base import clone
    from sklearn.utils.validation import has_fit_parameter

    if not any(hasattr(prototype, name) for name in ("decision_function", "predict_proba")):
        raise InputError(
            f"{prototype!r:.80} gives no scores. Use one with decision_function or predict_proba."
        )
    if weights is not None and not has_fit_parameter(prototype, "sample_weight"):
        raise InputError(
            f"{prototype!r:.80} takes no sample_weight, so chains cannot weigh equally. Use another."
        )
    extra = {} if weights is None else {"sample_weight": weights}
    fitted = clone(prototype).fit(reduction.features.whole(), labels, **extra)
    mean, scale, axes = reduction.scaled.mean, reduction.scaled.scale, reduction.axes

    def function(raw: Array) -> Array:
        features = (raw - mean) / scale if axes is None else (raw - mean) / scale @ axes
        if hasattr(fitted, "decision_function"):
            return np.asarray(fitted.decision_function(features), dtype=np.float64)
        logs = np.log(np.maximum(fitted.predict_proba(features).astype(np.float64), 1e-300))
        return logs[:, 1] - logs[:, 0]

    return Probe(np.empty(0), 0.0, function=function)


def score(states: States, rows: Array, probes: Sequence[Probe]) -> Array:
    """(rows, probes) float64 scores."""

    def apply(probe: Probe, raw: Array) -> Array:
        return probe.function(raw) if probe.function else raw @ probe.weights + probe.bias

    if isinstance(states, Tokens):
        chosen = states.matrix[rows]
        return np.stack([apply(probe, chosen[:, probe.columns].toarray()) for probe in probes], axis=1)
    scores = np.empty((len(rows), len(probes)))
    weights = np.stack([probe.weights for probe in probes], axis=1)
    for cut in row_blocks(len(rows), 8 * states.width):
        raw = states.take(rows[cut]).astype(np.float64, copy=False)
        if probes[0].function:
            scores[cut] = np.stack([apply(probe, raw) for probe in probes], axis=1)
        else:
            scores[cut] = raw @ weights + [probe.bias for probe in probes]
    return scores
