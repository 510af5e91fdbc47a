"""`controls`: what an AUC would be without the labels, without the fit, or without the states."""

from __future__ import annotations

import json

import numpy as np

from analyses import statistics
from analyses.blocks import Standardised
from analyses.design import Fit, Pair
from analyses.engine import fits_of
from analyses.fitting import Probe, score
from analyses.judging import REVERSAL, cell_warnings, is_reversed
from analyses.lapack import Array
from analyses.results import Control, ControlsResult
from analyses.scene import Scene
from analyses.single import Setting, described
from analyses.states import States
from analyses.text_baseline import text_scores
from analyses.work import Work
from featurestore.query import ControlsQuery
from featurestore.snapshot import Snapshot


class Shuffler:
    """Moves labels between groups, and keeps how they hang together inside one.

    Shuffling rows freely would break that, and make chance look narrower than it is. So groups of one shape
    exchange all their labels, in a new order. Where each of them has a single label, that can go to any shape.
    A held-out test slice keeps its labels.
    """

    def __init__(self, scene: Scene, pair: Pair) -> None:
        self._labels = scene.labels
        rows = pair.train_rows if pair.protocol == "held-out" else np.union1d(pair.train_rows, pair.rows)
        sides = np.isin(rows, pair.train_rows) + 2 * np.isin(rows, pair.rows)
        order = np.lexsort([sides, scene.groups[rows]])
        self._uniform: list[Array] = []
        shapes: dict[tuple[int, ...], list[Array]] = {}
        for own in np.split(order, np.flatnonzero(np.diff(scene.groups[rows][order])) + 1):
            shapes.setdefault(tuple(sides[own]), []).append(rows[own])
        self._mixed = []
        for shape, groups in shapes.items():
            if np.ptp(scene.labels[np.array(groups)], axis=1).any():
                self._mixed.append((np.array(shape), np.array(groups)))
            else:
                self._uniform += groups

    def draw(self, rng: np.random.Generator) -> Array:
        labels = self._labels.copy()
        if self._uniform:
            drawn = rng.permutation([labels[group[0]] for group in self._uniform])
            labels[np.concatenate(self._uniform)] = np.repeat(drawn, [len(group) for group in self._uniform])
        for sides, groups in self._mixed:
            # A group's train and test rows are put in the same new order.
            keys = rng.random(groups.shape)[:, np.arange(len(sides)) - np.searchsorted(sides, sides)]
            within = np.argsort(sides + keys, axis=1)
            labels[groups] = self._labels[np.take_along_axis(rng.permutation(groups), within, axis=1)]
        return labels


def _chance(name: str, aucs: list[float], observed: float) -> Control:
    low, high = statistics.percentile_interval(np.array(aucs))
    p_value = (1 + sum(value >= observed - 1e-12 for value in aucs)) / (1 + len(aucs))
    return Control(control=name, auc=float(np.mean(aucs)), low=low, high=high, p_value=p_value)


def _shuffled(setting: Setting, states: States, count: int) -> list[float]:
    engine, pair, judge = setting.engine, setting.pair, setting.judge
    shuffler, rng = Shuffler(setting.scene, pair), np.random.default_rng([setting.question.seed, 3])
    draws = (shuffler.draw(rng).astype(np.int8) for _ in range(count))
    usable = [
        labels
        for labels in draws
        if np.ptp(judge.pooled_labels(labels)) and all(np.ptp(labels[fit.rows]) for fit in pair.fits.values())
    ]
    scores, folds = np.empty((len(usable), len(pair.rows))), {fit: fold for fold, fit in pair.fits.items()}
    bases = engine.bases(states, list(folds))

    def refit(fit: Fit) -> None:
        trainer, weights, probes = engine.trainer(states, fit, bases), setting.design.weights(fit), []
        for labels in usable:
            C = engine.strength(states, fit, bases, labels)
            probes.append(trainer.fit(labels[fit.rows].astype(np.int64), weights, C))
            engine.work.advance()
        own = pair.folds == folds[fit]
        scores[:, own] = score(states, pair.rows[own], probes).T

    if usable:
        engine.each_fit(refit, list(folds), states)
    return [
        statistics.auc(judge.pooled(own), judge.pooled_labels(labels))
        for own, labels in zip(scores, usable, strict=True)
    ]


def _random(setting: Setting, states: States, count: int) -> list[float]:
    """Directions drawn evenly in the standardised space, where no one large coordinate decides them all."""
    pair, judge = setting.pair, setting.judge
    scale = Standardised(states, pair.train_rows, np.float64, setting.engine.work).scale
    directions = np.random.default_rng([setting.question.seed, 4]).normal(size=(count, states.width)) / scale
    scores = score(states, pair.rows, [Probe(direction, 0.0) for direction in directions])
    return [statistics.auc(judge.pooled(own), judge.labels) for own in scores.T]


def _doubt(scene: Scene, pair: Pair) -> Array | None:
    """How unsure the model was of what it wrote, where every test row has a `logprob`."""
    if not all("logprob" in dataset.metadata["extra_types"] for dataset in pair.test.datasets):
        return None
    try:
        logprobs = [
            float(json.loads(text)["logprob"]) for text in scene.meta["extra"].take(pair.rows).to_pylist()
        ]
    except (KeyError, TypeError, ValueError):
        return None
    return np.array(logprobs) * (1 if scene.meaning(pair.test.datasets[0]) == "true" else -1)


def controls(snapshot: Snapshot, question: ControlsQuery, work: Work) -> ControlsResult:
    setting = Setting(snapshot, question, work)
    engine, pair, judge = setting.engine, setting.pair, setting.judge
    work.expect(len(fits_of([pair])) * (question.shuffles + 1))
    states = engine.states(setting.scene.layers([question.layer]), [pair])
    pooled = judge.pooled(engine.scores(states, pair, engine.fit(states, [pair]))[0])
    cell, resampled = judge.cell(pooled, question.layer), judge.resampled(pooled)
    warnings, found = setting.warnings() + cell_warnings([cell]), []
    if shuffled := _shuffled(setting, states, question.shuffles):
        found.append(_chance("shuffled labels", shuffled, cell.auc))
    if len(shuffled) < question.shuffles:
        warnings.append(
            f"{question.shuffles - len(shuffled)} shuffles left a fit with one class, and were left out."
        )
    if question.features == "states":
        found.append(_chance("random direction", _random(setting, states, question.directions), cell.auc))
    baselines = {
        "text only": text_scores(setting.design, pair),
        "model confidence": _doubt(setting.scene, pair),
    }
    if baselines["text only"] is None:
        warnings.append(
            "There is no text-only baseline, because the store has no text for some of these rows."
        )
    for name, scores in baselines.items():
        if scores is not None:
            value, own = (
                statistics.auc(judge.pooled(scores), judge.labels),
                judge.resampled(judge.pooled(scores)),
            )
            low, high = statistics.percentile_interval(own)
            lead_low, lead_high = statistics.percentile_interval(resampled - own)
            lead = {"lead": cell.auc - value, "lead_low": lead_low, "lead_high": lead_high}
            if is_reversed(value, high):
                warnings.append(
                    f"The {name} baseline is far below 0.5, so the lead over it is inflated. {REVERSAL}"
                )
            found.append(Control(control=name, auc=value, low=low, high=high, **lead))
    return ControlsResult(
        query=described(question),
        datasets=setting.scene.provenance(),
        warnings=warnings,
        probe=cell,
        controls=found,
    )
