"""`controls`: what a figure would be without the labels, without the fit, or without the states."""

from __future__ import annotations

import numpy as np

from analyses.data.features import Features
from analyses.data.splits import Fit
from analyses.data.targets import Target, score_shape
from analyses.evaluation.baselines.confidence import Confidence
from analyses.evaluation.baselines.text import NO_TEXT, TextBaseline
from analyses.evaluation.diagnostics import REVERSAL, cell_cautions, is_reversed
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.probes.fitted import LinearProbe, Probe, score
from analyses.probes.training import TrainingSet
from analyses.results import Control, ControlsResult
from analyses.solvers.panels import Standardised
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, WarningCode, warning_fields
from featurestore.query import ControlsQuery, described


def _shuffled(experiment: Experiment, features: Features, usable: list[Target]) -> list[float]:
    engine, pair, evaluator = experiment.engine, experiment.pair, experiment.evaluator
    scores = np.empty((len(usable), len(pair.rows), *score_shape(evaluator.target)))
    folds = {fit: fold for fold, fit in pair.fits.items()}
    bases = engine.bases(features, list(folds))

    jobs = [(fit, target) for fit in folds for target in usable] if engine.family.network else []
    networks = dict(zip(jobs, engine.train_networks(features, jobs), strict=True))

    def fitted(data: TrainingSet, fit: Fit, target: Target) -> Probe:
        C = engine.choose_C(features, fit, bases, target, data)
        engine.execution.advance()
        return engine.family.train(data, target.take(fit.rows), C)

    def refit(fit: Fit) -> None:
        data = engine.training_set(features, fit, bases)
        probes = [networks.get((fit, target)) or fitted(data, fit, target) for target in usable]
        own = pair.folds == folds[fit]
        scores[:, own] = score(features, pair.rows[own], probes, engine.execution.tuning).swapaxes(0, 1)

    engine.each_fit(refit, list(folds), features)
    return [
        evaluator.metric.of(evaluator.pooled(own), evaluator.pooled_labels(target.values))
        for own, target in zip(scores, usable, strict=True)
    ]


def _length_cautions(experiment: Experiment) -> list[Caution]:
    """A pooled score can grow with the chain's length, and shuffles do not keep a label with its length."""
    if not experiment.question.scores_chains or experiment.examples.target.kind != "binary":
        return []
    from scipy.stats import mannwhitneyu

    examples, labels = experiment.examples, experiment.evaluator.labels
    sizes = np.bincount(examples.stored.chains[examples.stored_rows(experiment.pair.rows)])
    lengths = sizes[examples.chains[experiment.evaluator.rows]]
    if not np.ptp(lengths) or mannwhitneyu(lengths[labels == 1], lengths[labels == 0]).pvalue > 0.01:
        return []
    message = (
        f"The number of rows in a chain of {experiment.pair.test.name} predicts its label, with AUC "
        f"{AUC.of(lengths, labels):.3f}. A pooled score can follow length alone, so a small p-value against "
        "shuffled labels need not come from the states. Compare chains of similar length."
    )
    return [Caution(WarningCode.LENGTH_PREDICTS_LABEL, message)]


def _random(experiment: Experiment, features: Features, count: int) -> list[float]:
    """Directions drawn evenly in the standardised space, where no one large coordinate decides them all."""
    pair, evaluator = experiment.pair, experiment.evaluator
    scale = Standardised(features, pair.train_rows, np.float64, experiment.engine.execution).scale
    directions = (
        np.random.default_rng([experiment.question.seed, 4]).normal(size=(count, features.width)) / scale
    )
    scores = score(
        features,
        pair.rows,
        [LinearProbe(direction, 0.0) for direction in directions],
        experiment.engine.execution.tuning,
    )
    return [AUC.of(evaluator.pooled(own), evaluator.labels) for own in scores.T]


def _baselines(experiment: Experiment) -> tuple[dict[str, list[Array]], list[Caution]]:
    """Their scores on the evaluator's pairs."""
    pairs = experiment.evaluator.pairs
    scores, text = {}, TextBaseline.of(experiment.engine, experiment.pair)
    if text:
        scores["text only"] = [pair.gathered(text.scores) for pair in pairs]
    cautions = [] if text else [NO_TEXT]
    if experiment.examples.target.kind == "binary":
        confidence = Confidence(experiment.examples, experiment.pair)
        if confidence.field:
            scores["model confidence"] = [confidence.scores(pair, confidence.field) for pair in pairs]
        cautions += confidence.cautions()
    return scores, cautions


def controls(snapshot: Snapshot, question: ControlsQuery, execution: Execution) -> ControlsResult:
    experiment = Experiment(snapshot, question, execution)
    engine, evaluator, pairs = experiment.engine, experiment.evaluator, experiment.evaluator.pairs
    targets, left_out = shuffles(experiment, question.shuffles)
    execution.expect(len(experiment.pair.fits) * (len(targets) + len(pairs)))
    features = engine.features(experiment.examples.layers([question.layer]), pairs)
    probes = engine.fit(features, pairs)
    scores = [engine.scores(features, pair, probes)[0] for pair in pairs]
    cell, found = evaluator.cell(scores, question.layer), []
    if targets:
        found.append(
            against_chance(
                "shuffled labels", _shuffled(experiment, features, targets), cell.value, cell.metric
            )
        )
    if question.features == "states" and cell.task == "binary":  # a direction alone names no class or number
        found.append(
            against_chance("random direction", _random(experiment, features, question.directions), cell.value)
        )
    baselines, lacking = _baselines(experiment)
    cautions = (
        experiment.cautions() + cell_cautions([cell]) + _length_cautions(experiment) + left_out + lacking
    )
    for name, own in baselines.items():
        alone, lead = evaluator.estimate(own), evaluator.difference(scores, own)
        if cell.task == "binary" and is_reversed(alone.value, alone.ci_high):
            message = f"The {name} baseline is far below 0.5, so the lead over it is inflated. {REVERSAL}"
            cautions.append(Caution(WarningCode.BASELINE_REVERSED, message))
        leads = {"lead": lead.value, "lead_low": lead.ci_low, "lead_high": lead.ci_high}
        found.append(Control.of(name, cell.metric, alone.value, alone.ci_low, alone.ci_high, **leads))
    return ControlsResult(
        query=described(experiment.question),
        datasets=experiment.examples.provenance(),
        **warning_fields(cautions),
        probe=cell,
        controls=found,
    )
