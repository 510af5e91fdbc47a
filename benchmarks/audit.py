"""The audit, against a scikit-learn script that does the same, and at a large model's size."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER, Line, agree, race, running, start, versus
from featurestore.utils.machine import cpu_count

_ROWS, _WIDTH = 400, 576
_LAYERS = int(os.environ.get("LAYERS", "29"))  # fewer make a quick trial


def ours(store: str) -> Callable[[Any], Any]:
    analyses.auc(store, layer=0, train="hard:final" if store.endswith("wide") else "answers", bootstrap=0)

    def run(task: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            report = analyses.study(store, "audit", out=FOLDER / "scratch" / "audit", **task)
        found = report.to_dict()
        return lambda: {
            "aucs": [own["auc"] for own in found["detectors"].values()] + [found["gain"]["value"]],
            "is_thinned": "thinned to" in repr(report),
        }

    return run


def _answers() -> str:
    """The start of `arithmetic` at a small model's width, with a made-up confidence. Also files for the script."""
    from benchmarks import data

    wide, scratch = featurestore.open(data.wide_store()), FOLDER / "scratch"
    rows = wide.select("arithmetic", where=f"row < {_ROWS}")
    states, meta = (
        rows.array()[:, -_LAYERS:, :_WIDTH],
        rows.meta.select(["label", "group_id", "chain_id"]).to_pydict(),
    )
    chains = wide.sql("SELECT chain_id, prompt FROM chains WHERE dataset = 'arithmetic'").to_pydict()
    meta["text"] = list(map(dict(zip(*chains.values(), strict=True)).get, meta["chain_id"]))
    meta["logprob"] = (np.random.default_rng(0).normal(-3, 1, _ROWS) - meta["label"]).tolist()
    store = featurestore.open(scratch / "answers", create=True)
    store.add("answers", states, meta, model="narrow", label_means="error")
    with warnings.catch_warnings(action="ignore"):
        folds = analyses.auc(store, layer=0, train="answers", bootstrap=0).folds or {}
    np.save(scratch / "answers.npy", states.transpose(1, 0, 2))
    meta |= {"fold": [folds[group] for group in meta["group_id"]], "states": str(scratch / "answers.npy")}
    (scratch / "answers.json").write_text(json.dumps(meta))
    return store.location


def against_script() -> Iterator[Line]:
    own = start("ours", "audit:ours", store=_answers())
    with running(own, start("script", "script_audit:audit", cpu_count())) as both:
        race(both, {"train": "answers"}, 1)  # the script takes minutes
        gap = np.abs(both[0].results["aucs"] - both[1].results["aucs"]).max()
        yield versus(
            f"The audit of {_ROWS} × {_LAYERS} × {_WIDTH}", *both, 20, agree("AUCs and the gain", gap, 0.03)
        )


def _alone(case: str, store: object, task: dict[str, Any], most_bytes: float = np.inf) -> Line:
    with running(start("ours", "audit:ours", store=store)) as (own,):
        race((own,), task, 1)
        is_met = own.median < 60 and own.peak_bytes() < most_bytes and not own.results["is_thinned"]
        target = "under 60 s" + (f" and {most_bytes / 1e9:g} GB" if most_bytes < np.inf else "")
        return Line(
            case,
            own.summary(),
            target=target,
            met=is_met,
            note="thinned" if own.results["is_thinned"] else "every layer",
        )


def at_scale() -> Iterator[Line]:
    from benchmarks import data

    task = {"train": "hard", "layers": None if _LAYERS == data.LAYERS else list(range(1, _LAYERS + 1))}
    yield _alone(f"The audit of 2,000 × {_LAYERS} × 3584", data.wide_store(), task, 1e9)


def with_texts() -> Iterator[Line]:
    """Words are drawn by Zipf's law from 5,000 made-up ones. ROWS=500 makes a quick trial."""
    rng, n_rows = np.random.default_rng(0), int(os.environ.get("ROWS", "10000"))
    letters, chances = list("abcdefghijklmnopqrstuvwxyz"), 1 / np.arange(1, 5001)
    vocabulary = np.array(["".join(rng.choice(letters, rng.integers(2, 10))) for _ in chances])
    labels, words = rng.integers(0, 2, n_rows), rng.choice(5000, (n_rows, 20), p=chances / chances.sum())
    words[:, 0] = np.where(rng.random(n_rows) < 0.3, 100 + labels, words[:, 0])
    states = rng.normal(size=(n_rows, 2, 256)).astype(np.float32)
    states[:, 1, :8] += 0.4 * labels[:, None]
    store = featurestore.open(FOLDER / "scratch" / "texts", create=True)
    meta = {"label": labels, "group_id": range(n_rows), "text": list(map(" ".join, vocabulary[words]))}
    store.add("answers", states, meta, model="simulated")
    yield _alone(
        f"The audit of {n_rows:,} × 2 × 256, with 20-word texts", store.location, {"train": "answers"}
    )
