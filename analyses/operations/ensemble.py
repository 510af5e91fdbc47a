"""`ensemble`: one AUC from several layers."""

from __future__ import annotations

import numpy as np

from analyses.evaluation.experiment import Experiment
from analyses.results import AucResult
from analyses.utils.arrays import Array
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, WarningCode
from featurestore.query import EnsembleQuery


def ensemble(snapshot: Snapshot, question: EnsembleQuery, execution: Execution) -> AucResult:
    experiment = Experiment(snapshot, question, execution)
    engine, pair, pairs = experiment.engine, experiment.pair, experiment.evaluator.pairs
    choose = experiment.examples.candidate_layers if question.method == "top" else experiment.examples.layers
    layers = sorted(choose(question.layers))
    chosen = experiment.at(layers)
    if question.method == "mean":

        def at_layer(layer: int) -> list[Array]:
            return engine.run(pairs, experiment.at([layer]))[0]

        scores = list(np.mean(engine.each_layer(at_layer, layers, pairs), axis=0))
        return experiment.result(scores, None, chosen_layers=[layers] * len(pair.fits))
    if question.method == "top":
        chosen = {
            fit: sorted(best[: question.top]) for fit, best in engine.ranked_layers(pairs, layers).items()
        }
    scores, probes = engine.run(pairs, chosen)
    used = [chosen[fit] for fit in pair.fits.values()]
    is_short = question.method == "top" and question.top > len(layers)
    message = f"top is {question.top}, but there are only {len(layers)} layers to choose from."
    cautions = [Caution(WarningCode.OPTION_HAS_NO_EFFECT, message)] * is_short
    return experiment.result(scores, None, cautions, chosen_layers=used, chosen_C=experiment.chosen_C(probes))
