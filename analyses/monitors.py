"""Fitting a probe to keep."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from scipy.special import expit

from analyses import metrics, statistics
from analyses.api import emit
from analyses.design import HELD_OUT
from analyses.fitting import Trainer, score
from analyses.lapack import Array
from analyses.scene import Scene
from analyses.single import Setting, described
from analyses.states import States
from analyses.work import Work
from featurestore.disk.commits import latest
from featurestore.errors import InputError
from featurestore.opening import open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe, free_name
from featurestore.query import AucQuery, FitQuery, Fitting
from featurestore.util import text_hash, versions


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
        sample = metrics.Sample(scores, labels, setting.judge.units)
        more = metrics.more_metrics(sample, None, False, asked.bootstrap, asked.seed)
        # Platt scaling. The slight penalty keeps the slope finite where the classes are separable.
        platt = Trainer(States(scores[:, None]), np.arange(len(scores)), Fitting(balanced=False), work)
        line = platt.fit(labels, None, 100.0)
        # A falling line would call the flagged rows the safest. With no signal, every row gets the base rate.
        flat = (0.0, float(np.log(labels.sum() / (1 - labels).sum())))
        calibration = (float(line.weights[0]), line.bias) if line.weights[0] > 0 else flat
        errors, units = (
            (expit(calibration[0] * scores + calibration[1]) - labels) ** 2,
            setting.judge.resamples.units[0],
        )
        more |= metrics.estimates(
            lambda counts: {"brier_calibrated": metrics.share(counts[units].astype(float), errors)},
            setting.judge.resamples,
        )
        probe, norm = probes[whole], np.linalg.norm(probes[whole].weights)
        spread = float(score(states, whole.rows, [probe]).std() / norm) if norm else 0.0
    if asked.per == "chain":
        scores, labels = by_chain(scene.chains[pair.rows], scores, labels)
    if labels.all():
        raise InputError(
            f"Every chain of {asked.train} has a positive step, so none can set a threshold. Use per=step."
        )
    threshold = statistics.threshold(scores[labels == 0], asked.fpr)
    warnings = result.warnings + metrics.few_above(
        scores[labels == 0], asked.fpr, f"{asked.train}, counted by {asked.per},"
    )
    if (result.auc if result.ci_low is None else result.ci_low) <= 0.5:
        warnings.append(
            f"Probe {name!r} is not above chance out of fold (AUC {result.auc:.3f}), so its flags mean little."
        )
    texts = [text for item in scene.datasets for text in scene.snapshot.chains(item)["text"].to_pylist()]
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
            "token_kinds": scene.token_kinds(pair.train),
            "has_line_breaks": any("\n" in (text or "").strip() for text in texts),
            "versions": versions(),
        },
        metrics={
            "auc": {"value": result.auc, "ci_low": result.ci_low, "ci_high": result.ci_high},
            **{key: figure.model_dump() for key, figure in more.items()},
            **{
                key: {"value": float((scores[labels == y] > threshold).mean())}
                for key, y in rate_names(asked.per)
            },
        },
        calibration=calibration,
        threshold=threshold,
        fpr=asked.fpr,
        per=asked.per,
        spread=spread,
        seen=np.unique(row_hashes(scene, whole.rows)),
        warnings=warnings,
    )
    emit(saved.warnings)
    return opened.probes.add(saved, replace=replace)


def by_chain(chains: Array, scores: Array, labels: Array) -> tuple[Array, Array]:
    """Each chain's highest score and label."""
    order = np.argsort(chains, kind="stable")
    starts = np.flatnonzero(np.diff(chains[order], prepend=-1))
    return np.maximum.reduceat(scores[order], starts), np.maximum.reduceat(labels[order], starts)


def rate_names(per: str) -> list[tuple[str, int]]:
    """The rates at a probe's threshold, each with the label that it is about."""
    prefix = "chain_" if per == "chain" else ""
    return [(f"{prefix}tpr_at_threshold", 1), (f"{prefix}fpr_at_threshold", 0)]


def row_hashes(scene: Scene, rows: Array) -> Array:
    """(3, rows): of each row's stored group, its group under `group_by`, and its text or else its place."""
    meta = scene.meta.take(rows).to_pydict()
    owners = [scene.datasets[owner].metadata["fingerprint"] for owner in scene.owner[rows]]
    texts = [
        text or f"{owner}:{row}"
        for text, owner, row in zip(meta["text_hash"], owners, meta["row"], strict=True)
    ]
    regrouped = scene.group_names.take(scene.groups[rows]).to_pylist()
    kinds = (("group", meta["group_id"]), ("group", regrouped), ("text", texts))
    # 52 bits, which JSON readers keep exactly.
    return np.array(
        [[int(text_hash(f"{kind}:{value}")[:13], 16) for value in values] for kind, values in kinds]
    )
