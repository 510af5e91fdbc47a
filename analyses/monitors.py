"""Fitting a probe to keep, and applying it to stored rows."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses import metrics, statistics
from analyses.api import emit
from analyses.design import HELD_OUT
from analyses.fitting import Probe, Trainer, score
from analyses.judging import score_table
from analyses.lapack import Array
from analyses.results import ApplyResult
from analyses.scene import Scene
from analyses.single import Setting, described
from analyses.states import Layers, States
from analyses.work import Work
from featurestore.disk.commits import latest
from featurestore.errors import FeatureStoreError, InputError
from featurestore.opening import open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe, free_name
from featurestore.query import ApplyQuery, AucQuery, FitQuery, Fitting
from featurestore.selection import select
from featurestore.snapshot import Snapshot
from featurestore.util import versions


@takes(FitQuery)
def fit_probe(store: Any, name: str, *, replace: bool = False, **options: Any) -> SavedProbe:
    """Fit a probe on a whole slice and save it. Its metrics, calibration and threshold are out of fold."""
    asked, opened = FitQuery.of(options), open_local(store)
    if not isinstance(asked.probe, str):
        raise InputError("A saved probe is one direction. Choose logistic, mass-mean, lda or ridge.")
    free_name(latest(opened._storage), name, replace)  # refuse before the work is done
    question = AucQuery.of({**asked.model_dump(exclude={"fpr", "per"}), "test_where": asked.train_where})
    with Work() as work:
        setting = Setting(opened._snapshot(), question, work)
        scene, engine, pair = setting.scene, setting.engine, setting.pair
        whole = setting.design.fit(pair.train)
        everything = dataclasses.replace(pair, fits={HELD_OUT: whole, **pair.fits})
        states = engine.states(scene.layers([asked.layer]), [everything])
        probes = engine.fit(states, [everything])
        scores = setting.judge.pooled(engine.scores(states, pair, probes)[0])
        result, labels = setting.result(scores, asked.layer), setting.judge.labels
        more = metrics.more_metrics(
            metrics.Sample(scores, labels, setting.judge.units),
            None,
            asked.probe in ("logistic", "lda"),
            asked.bootstrap,
            asked.seed,
        )
        # Platt scaling. The slight penalty keeps the slope finite where the classes are separable.
        platt = Trainer(States(scores[:, None]), np.arange(len(scores)), Fitting(balanced=False), work)
        line = platt.fit(labels, None, 100.0)
        # A falling line would call the flagged rows the safest. With no signal, every row gets the base rate.
        flat = (0.0, float(np.log(labels.sum() / (1 - labels).sum())))
        calibration = (float(line.weights[0]), line.bias) if line.weights[0] > 0 else flat
        probe, norm = probes[whole], np.linalg.norm(probes[whole].weights)
        spread = float(score(states, whole.rows, [probe]).std() / norm) if norm else 0.0
    if asked.per == "chain":
        scores, labels = _by_chain(scene.chains[pair.rows], scores, labels)
    if labels.all():
        raise InputError(
            f"Every chain of {asked.train} has a positive step, so none can set a threshold. Use per=step."
        )
    threshold = statistics.threshold(scores[labels == 0], asked.fpr)
    warnings = result.warnings + metrics.few_above(scores[labels == 0], asked.fpr, asked.train)
    if (result.auc if result.ci_low is None else result.ci_low) <= 0.5:
        warnings.append(
            f"Probe {name!r} is not above chance out of fold (AUC {result.auc:.3f}), so its flags mean little."
        )
    made_by = scene.datasets[0].states
    saved = SavedProbe(
        name=name,
        direction=probe.weights,
        bias=probe.bias,
        layer=asked.layer,
        model=scene.model,
        **{key: made_by[key] for key in ("weights_id", "site", "dtype", "source", "prompt")},
        label_means=scene.meaning(scene.datasets[0]),
        training={
            "query": described(asked),
            "C": probe.C,
            "n_train": len(whole.rows),
            "datasets": scene.provenance(),
            "versions": versions(),
        },
        metrics={
            "auc": {"value": result.auc, "ci_low": result.ci_low, "ci_high": result.ci_high},
            **{key: figure.model_dump() for key, figure in more.items()},
            "tpr_at_threshold": {"value": float((scores[labels == 1] > threshold).mean())},
            "fpr_at_threshold": {"value": float((scores[labels == 0] > threshold).mean())},
        },
        calibration=calibration,
        threshold=threshold,
        fpr=asked.fpr,
        per=asked.per,
        spread=spread,
        warnings=warnings,
    )
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)


def _by_chain(chains: Array, scores: Array, labels: Array) -> tuple[Array, Array]:
    """Each chain's highest score and label."""
    order = np.argsort(chains, kind="stable")
    starts = np.flatnonzero(np.diff(chains[order], prepend=-1))
    return np.maximum.reduceat(scores[order], starts), np.maximum.reduceat(labels[order], starts)


def _seen(snapshot: Snapshot, probe: SavedProbe, meta: pa.Table) -> Array | None:
    """Which rows share a group or a text with the probe's training slice; None if that slice is gone."""
    asked, names = probe.training["query"], [item["dataset"] for item in probe.training["datasets"]]
    try:
        trained = select(
            snapshot,
            asked["train"],
            dataset=",".join(names),
            model=probe._model_in(snapshot.datasets),
            where=asked["train_where"],
        ).meta
    except FeatureStoreError:
        return None
    masks = (
        pc.is_in(meta[name], trained[name].drop_null().combine_chunks()).to_numpy()
        for name in ("group_id", "text_hash")
    )
    return np.asarray(np.logical_or(*masks))


@takes(ApplyQuery)
def apply_probe(store: Any, probe: str | SavedProbe, **options: Any) -> ApplyResult:
    """Score a stored slice with a saved probe. Metrics use the labelled rows that the probe has not seen."""
    asked, opened = ApplyQuery.of(options), open_local(store)
    saved, snapshot = probe if isinstance(probe, SavedProbe) else opened.probes[probe], opened._snapshot()
    with Work() as work:
        key = (asked.test, asked.test_where)
        scene = Scene(snapshot, asked, [key], asked.model or saved._model_in(snapshot.datasets), work)
        for dataset in scene.datasets:
            saved._check_model(dataset.model, dataset.states["weights_id"], dataset.states["site"])
            if {scene.meaning(dataset), saved.label_means} == {"error", "true"}:
                raise InputError(
                    f"Label 1 means {saved.label_means} to the probe and {scene.meaning(dataset)} in {dataset.name}. "
                    f"Invert the labels: --flip {dataset.name} (flip= in Python)."
                )
        if scene.selection.width != len(saved.direction):
            raise InputError(
                f"The probe is {len(saved.direction)} wide and the states {scene.selection.width}."
            )
        rows = np.union1d(scene.slices[key].rows, scene.slices[key].unlabelled)
        states = Layers(scene, scene.layers([saved.layer]), rows, "none", work)
        scores = statistics.with_exact_ties(score(states, rows, [Probe(saved.direction, saved.bias)])[:, 0])
    warnings = [
        f"{dataset.name} was stored with another {fact} than the probe was fitted on, so its threshold may not hold."
        for dataset in scene.datasets
        for fact, differs in (
            ("dtype", dataset.states["dtype"] != saved.dtype),
            (
                "template",
                any(dataset.states["prompt"].get(k) != saved.prompt.get(k) for k in ("template", "chat")),
            ),
            ("read rule", dataset.states["prompt"].get("read") != saved.prompt.get("read")),
            ("meaning of label 1", scene.meaning(dataset) != saved.label_means),
        )
        if differs
    ]
    if (seen := _seen(snapshot, saved, scene.meta.take(rows))) is None:
        seen = np.zeros(len(rows), dtype=bool)
        warnings.append(
            "The probe's training slice is not in this store, so rows that it has seen cannot be told."
        )
    elif seen.any():
        warnings.append(
            f"{seen.sum()} of the {len(rows)} rows share a group or a text with the probe's training rows, and are "
            "left out of the metrics. `featurestore auc` cross-fits such rows."
        )
    labels, flagged = scene.labels[rows], scores > saved.threshold
    table = score_table(scene, rows, labels, scores, np.full(len(rows), HELD_OUT)).drop_columns("fold")
    for name, column in {"probability": saved.probability(scores), "flagged": flagged, "seen": seen}.items():
        table = table.append_column(name, pa.array(column))
    fair = (labels >= 0) & ~seen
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
        metrics=_fair_metrics(saved, asked, scene, rows[fair], scores[fair]) if fair.any() else {},
        scores=table,
    )


def _fair_metrics(
    probe: SavedProbe, asked: ApplyQuery, scene: Scene, rows: Array, scores: Array
) -> dict[str, Any]:
    labels = scene.labels[rows]
    units = scene.groups[rows] if asked.resample == "groups" else rows
    resamples = statistics.Resamples([units], asked.bootstrap, asked.seed)
    auc = statistics.weighted_auc(scores, labels, resamples.units[0])
    # The rates are of what the threshold was set on: steps, or whole chains.
    judged = scene.chains[rows] if probe.per == "chain" else rows
    (highest, worst), (owners, _) = (
        _by_chain(judged, scores, labels),
        _by_chain(judged, resamples.units[0], labels),
    )

    def statistic(counts: Array) -> dict[str, Array]:
        weights, own = counts[resamples.units[0]].astype(np.float64), counts[owners].astype(np.float64)
        return {
            "auc": auc(counts),
            "brier": metrics.share(weights, (probe.probability(scores) - labels) ** 2),
            "tpr_at_threshold": metrics.share(own, highest > probe.threshold, worst == 1),
            "fpr_at_threshold": metrics.share(own, highest > probe.threshold, worst == 0),
        }

    return metrics.estimates(statistic, resamples)
