"""A saved probe on stored rows."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import pyarrow as pa

from analyses import metrics, statistics
from analyses.api import emit
from analyses.design import HELD_OUT
from analyses.fitting import Probe, score
from analyses.judging import score_table
from analyses.lapack import Array
from analyses.monitors import by_chain, rate_names, row_hashes
from analyses.results import ApplyResult, Estimate
from analyses.scene import Scene
from analyses.single import described
from analyses.states import Layers
from analyses.work import Work
from featurestore.errors import InputError
from featurestore.opening import open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.query import ApplyQuery
from featurestore.snapshot import Snapshot


def _scene(snapshot: Snapshot, probe: SavedProbe, asked: ApplyQuery, work: Work) -> tuple[Scene, list[str]]:
    """With the probe's own target and groups, where these rows have the columns for them."""
    options, warnings = {**dict(asked), "target": "label", "group_by": None}, []

    def build(**changes: Any) -> Scene:
        model = asked.model or probe._model_in(snapshot.datasets)
        return Scene(
            snapshot, SimpleNamespace(**{**options, **changes}), [(asked.test, asked.test_where)], model, work
        )

    scene = build()
    for name, otherwise, loss in (
        ("group_by", None, "rows related to its training rows may count as unseen"),
        ("target", "NULL", "there are scores but no metrics"),
    ):
        if (own := probe.training["query"][name]) != options[name]:
            try:
                scene, options[name] = build(**{name: own}), own
            except InputError:
                scene = build(**{name: otherwise})
                warnings.append(f"The probe's {name}, {own}, has no value for these rows, so {loss}.")
    return scene, warnings


def _differences(scene: Scene, probe: SavedProbe, rows: Array) -> list[str]:
    """Refuses what makes the scores meaningless, and warns of what may move them."""
    found = []
    for dataset in scene.datasets:
        states, means = dataset.states, scene.meaning(dataset)
        probe._check_model(dataset.model, states["weights_id"], states["site"])
        if states["width"] != len(probe.direction):
            raise InputError(
                f"The probe is {len(probe.direction)} wide and the states {states['width']}. Use its model."
            )
        if {means, probe.label_means} == {"error", "true"}:
            raise InputError(
                f"Label 1 means {probe.label_means} to the probe and {means} in {dataset.name}. "
                f"Invert the labels: --flip {dataset.name} (flip= in Python)."
            )
        if means not in (probe.label_means, "NULL"):
            found.append(f"Label 1 means {probe.label_means} to the probe and {means} in {dataset.name}.")
        facts = {"template": "template", "chat": "chat setting", "read": "read rule"}
        differing = [
            fact for key, fact in facts.items() if states["prompt"].get(key) != probe.prompt.get(key)
        ]
        if differing := differing + ["dtype"] * (states["dtype"] != probe.dtype):
            found.append(
                f"{dataset.name} has another {' and '.join(differing)} than the probe was fitted on, so the "
                "threshold may not hold."
            )
    return found + probe._unfamiliar(scene.meta["token"].take(rows).drop_null().to_pylist())


@takes(ApplyQuery)
def apply_probe(store: Any, probe: str | SavedProbe, **options: Any) -> ApplyResult:
    """Score a stored slice with a saved probe. Metrics use the labelled rows that the probe has not seen."""
    asked, opened = ApplyQuery.of(options), open_local(store)
    saved = probe if isinstance(probe, SavedProbe) else opened.probes[probe]
    with Work() as work:
        scene, warnings = _scene(opened._snapshot(), saved, asked, work)
        (part,) = scene.slices.values()
        rows = np.union1d(part.rows, part.unlabelled)
        warnings += _differences(scene, saved, rows)
        states = Layers(scene, scene.layers([saved.layer]), rows, "none", work)
        scores = statistics.with_exact_ties(score(states, rows, [Probe(saved.direction, saved.bias)])[:, 0])
    seen = np.isin(row_hashes(scene, rows), saved.seen).any(axis=0)
    if seen.any():
        warnings.append(
            f"{seen.sum()} of the {len(rows)} rows share a group or a text with the probe's training rows, and are "
            "left out of the metrics. `featurestore auc` cross-fits such rows."
        )
    labels, flagged = scene.labels[rows], scores > saved.threshold
    table = score_table(scene, rows, labels, scores, np.full(len(rows), HELD_OUT)).drop_columns("fold")
    for name, column in {"probability": saved.probability(scores), "flagged": flagged, "seen": seen}.items():
        table = table.append_column(name, pa.array(column))
    fair = (labels >= 0) & ~seen
    figures = _metrics(saved, asked, scene, rows[fair], scores[fair], warnings) if fair.any() else {}
    emit(warnings)
    return ApplyResult(
        query=described(asked),
        datasets=scene.provenance(),
        warnings=warnings,
        probe=saved.name,
        test=asked.test,
        n_scored=len(rows),
        n_flagged=int(flagged.sum()),
        n_seen=int(seen.sum()),
        metrics=figures,
        scores=table,
    )


def _metrics(
    probe: SavedProbe, asked: ApplyQuery, scene: Scene, rows: Array, scores: Array, warnings: list[str]
) -> dict[str, Estimate]:
    labels = scene.labels[rows]
    units = scene.groups[rows] if asked.resample == "groups" else rows
    resamples = statistics.Resamples([units], asked.bootstrap, asked.seed)
    auc = statistics.weighted_auc(scores, labels, resamples.units[0])
    # The rates are of what the threshold was set on: steps, or whole chains.
    judged = scene.chains[rows] if probe.per == "chain" else rows
    (highest, worst), (owners, _) = (
        by_chain(judged, scores, labels),
        by_chain(judged, resamples.units[0], labels),
    )
    if 0 < (negatives := int((worst == 0).sum())) < 3 / probe.fpr:
        warnings.append(
            f"The false-positive rate rests on {negatives} negative {probe.per}s, too few to tell it from "
            f"{100 * probe.fpr:g}%, whatever its interval says."
        )

    def statistic(counts: Array) -> dict[str, Array]:
        weights, own = counts[resamples.units[0]].astype(np.float64), counts[owners].astype(np.float64)
        return {
            "auc": auc(counts),
            "brier_calibrated": metrics.share(weights, (probe.probability(scores) - labels) ** 2),
            **{
                name: metrics.share(own, highest > probe.threshold, worst == y)
                for name, y in rate_names(probe.per)
            },
        }

    return metrics.estimates(statistic, resamples)
