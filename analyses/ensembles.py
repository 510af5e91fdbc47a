"""`ensemble`: one AUC from several layers."""

from __future__ import annotations

import numpy as np

from analyses.lapack import Array
from analyses.results import AucResult
from analyses.single import Setting
from analyses.work import Work
from featurestore.query import EnsembleQuery
from featurestore.snapshot import Snapshot


def ensemble(snapshot: Snapshot, question: EnsembleQuery, work: Work) -> AucResult:
    setting = Setting(snapshot, question, work)
    engine, pair = setting.engine, setting.pair
    layers = sorted(setting.scene.layers(question.layers, but_last=question.method == "top"))
    chosen = setting.at(layers)
    if question.method == "mean":

        def at_layer(layer: int) -> Array:
            return engine.run([pair], setting.at([layer]))[0][0]

        scores = np.mean(engine.each_layer(at_layer, layers, [pair]), axis=0)
        return setting.result(scores, None, chosen_layers=[layers] * len(pair.fits))
    if question.method == "top":
        chosen = {
            fit: sorted(best[: question.top]) for fit, best in engine.ranked_layers(pair, layers).items()
        }
    (scores,), probes = engine.run([pair], chosen)
    used = [chosen[fit] for fit in pair.fits.values()]
    is_short = question.method == "top" and question.top > len(layers)
    warnings = [f"top is {question.top}, but there are only {len(layers)} layers to choose from."] * is_short
    return setting.result(scores, None, warnings, chosen_layers=used, chosen_C=setting.chosen_C(probes))
