"""`controls`: what a metric would be without the labels, without the fit, or without the states."""

from itertools import product

import numpy as np

from analyses.data.features import Features
from analyses.evaluation import baselines
from analyses.evaluation.diagnostics import reversed_baseline
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import against_chance, shuffles
from analyses.probes.probe import Probe, score
from analyses.results import Control, ControlsResult
from analyses.solvers.panels import Standardised
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.query import ControlsQuery

_TITLES = {"text": "text only", "confidence": "model confidence"}


def _random_directions(experiment: Experiment, features: Features) -> list[float]:
    """Drawn evenly in the standardised space, where no one large coordinate decides them all."""
    query, pair, execution = experiment.query, experiment.pair, experiment.execution
    scale = Standardised(features, pair.train_rows, np.float64, execution).scale
    directions = np.random.default_rng([query.seed, 4]).normal(size=(query.directions, features.width))
    probes = [Probe.linear(direction, 0.0) for direction in directions / scale]
    return list(map(experiment.evaluator.value, score(features, pair.rows, probes, execution.tuning).T))


def controls(snapshot: Snapshot, query: ControlsQuery, execution: Execution) -> ControlsResult:
    experiment = Experiment(snapshot, query, execution, for_differences=True)
    engine, evaluator, pairs = experiment.engine, experiment.evaluator, experiment.pairs
    fits, (targets, cautions) = experiment.pair.fits.values(), shuffles(experiment, query.shuffles)
    execution.expect(len(fits) * (len(targets) + len(pairs)))
    features = engine.features(experiment.examples.layers([query.layer]), pairs)
    probes = engine.fit(features, pairs)
    scores = [engine.scores(features, pair, probes)[0] for pair in pairs]
    cell, rows = evaluator.cell(scores, query.layer), []
    if targets:
        trained = engine.fit_jobs(features, list(product(fits, targets)))
        of_targets = ({fit: trained[fit, target][0] for fit in fits} for target in targets)
        values = map(evaluator.value, engine.scores(features, experiment.pair, *of_targets), targets)
        rows.append(against_chance("shuffled labels", list(values), cell.value, cell.metric))
    if query.features == "states" and cell.task == "binary":  # a direction alone names no class or number
        rows.append(against_chance("random direction", _random_directions(experiment, features), cell.value))
    available, about_baselines = baselines.available(experiment, query.baseline or ())
    for name, baseline in available.items():
        baseline.prepare(fits_of(pairs))
        rival = evaluator.scores(baseline.scores)
        alone, lead = evaluator.estimate(rival), evaluator.difference(scores, rival, baseline.unscored)
        cautions += reversed_baseline(name, alone) if cell.task == "binary" else []
        leads = {"lead": lead.value, "lead_low": lead.ci_low, "lead_high": lead.ci_high}
        title = _TITLES.get(name, name)
        rows.append(Control.of(title, cell.metric, alone.value, alone.ci_low, alone.ci_high, **leads))
    return ControlsResult(
        **experiment.result_fields([cell], cautions + about_baselines), probe=cell, controls=rows
    )
