"""`controls`: what a metric would be without the labels, without the fit, or without the states."""

import numpy as np

from analyses.data.features import Features
from analyses.data.splits import Fit
from analyses.data.targets import Target
from analyses.evaluation import baselines
from analyses.evaluation.diagnostics import REVERSAL, is_reversed
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.results import Control, ControlsResult
from analyses.solvers.panels import Standardised
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, WarningCode
from featurestore.query import ControlsQuery

_TITLES = {"text": "text only", "confidence": "model confidence"}


def _shuffled(experiment: Experiment, features: Features, targets: list[Target]) -> list[float]:
    engine, pair = experiment.engine, experiment.pair
    folds = {fit: fold for fold, fit in pair.fits.items()}
    bases = engine.bases(features, list(folds))
    jobs = [(fit, target) for fit in folds for target in targets] if engine.family.network else []
    networks = dict(zip(jobs, engine.train_networks(features, jobs), strict=True))

    def fitted(data: TrainingSet, fit: Fit, target: Target) -> Probe:
        C = engine.choose_C(features, fit, bases, target, data)
        engine.execution.advance()
        return engine.family.train(data, target.take(fit.rows), C)

    def fold_scores(fit: Fit) -> Array:
        data = engine.training_set(features, fit, bases)
        probes = [networks.get((fit, target)) or fitted(data, fit, target) for target in targets]
        return score(features, pair.rows[pair.folds == folds[fit]], probes, engine.execution.tuning)

    of_fit = dict(zip(folds, engine.each_fit(fold_scores, list(folds), features), strict=True))
    scores = pair.gathered(lambda fit, _: of_fit[fit]).swapaxes(0, 1)
    return list(map(experiment.evaluator.shuffled_value, scores, targets))


def _random_directions(experiment: Experiment, features: Features) -> list[float]:
    """Drawn evenly in the standardised space, where no one large coordinate decides them all."""
    query, pair, execution = experiment.query, experiment.pair, experiment.execution
    scale = Standardised(features, pair.train_rows, np.float64, execution).scale
    directions = (
        np.random.default_rng([query.seed, 4]).normal(size=(query.directions, features.width)) / scale
    )
    scores = score(
        features, pair.rows, [Probe.linear(direction, 0.0) for direction in directions], execution.tuning
    )
    return list(experiment.evaluator.values(list(scores.T)))


def controls(snapshot: Snapshot, query: ControlsQuery, execution: Execution) -> ControlsResult:
    experiment = Experiment(snapshot, query, execution)
    engine, evaluator, pairs = experiment.engine, experiment.evaluator, experiment.evaluator.pairs
    targets, cautions = shuffles(experiment, query.shuffles)
    execution.expect(len(experiment.pair.fits) * (len(targets) + len(pairs)))
    features = engine.features(experiment.examples.layers([query.layer]), pairs)
    probes = engine.fit(features, pairs)
    scores = [engine.scores(features, pair, probes)[0] for pair in pairs]
    cell, rows = evaluator.cell(scores, query.layer), []
    if targets:
        rows.append(
            against_chance(
                "shuffled labels", _shuffled(experiment, features, targets), cell.value, cell.metric
            )
        )
    if query.features == "states" and cell.task == "binary":  # a direction alone names no class or number
        rows.append(against_chance("random direction", _random_directions(experiment, features), cell.value))
    available, about_baselines = baselines.available(experiment)
    for name, baseline in available.items():
        rival = [pair.gathered(baseline.scores) for pair in pairs]
        alone, lead = evaluator.estimate(rival), evaluator.difference(scores, rival)
        if cell.task == "binary" and is_reversed(alone.value, alone.ci_high):
            message = f"The {name} baseline is far below 0.5, so the lead over it is inflated. {REVERSAL}"
            cautions.append(Caution(WarningCode.BASELINE_REVERSED, message))
        leads = {"lead": lead.value, "lead_low": lead.ci_low, "lead_high": lead.ci_high}
        rows.append(
            Control.of(
                _TITLES.get(name, name), cell.metric, alone.value, alone.ci_low, alone.ci_high, **leads
            )
        )
    return ControlsResult(
        **experiment.result_fields([cell], cautions + about_baselines), probe=cell, controls=rows
    )
