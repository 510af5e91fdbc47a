"""The audit, against a scikit-learn script that does the same, and at a large model's size."""

from __future__ import annotations

import json
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER, Line, agree, race, running, start, versus
from featurestore.utils.machine import cpu_count

_ROWS, _WIDTH = 400, 576


def ours(store: str) -> Callable[[Any], Any]:
    analyses.auc(store, layer=1, train="hard:final" if store.endswith("wide") else "answers")

    def run(task: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            found = analyses.study(store, "audit", out=FOLDER / "scratch" / "audit", **task).to_dict()
        return lambda: {
            "aucs": [own["auc"] for own in found["detectors"].values()] + [found["gain"]["value"]]
        }

    return run


def _answers() -> str:
    """The start of `arithmetic` at a small model's width, with a made-up confidence. Also files for the script."""
    from benchmarks import data

    wide, scratch = featurestore.open(data.wide_store()), FOLDER / "scratch"
    rows = wide.select("arithmetic", where=f"row < {_ROWS}")
    states, meta = (
        rows.array()[:, :, :_WIDTH],
        rows.meta.select(["label", "group_id", "chain_id"]).to_pydict(),
    )
    chains = wide.sql("SELECT chain_id, prompt FROM chains WHERE dataset = 'arithmetic'").to_pydict()
    meta["text"] = list(map(dict(zip(*chains.values(), strict=True)).get, meta["chain_id"]))
    meta["logprob"] = (np.random.default_rng(0).normal(-3, 1, _ROWS) - meta["label"]).tolist()
    store = featurestore.open(scratch / "answers", create=True)
    store.add("answers", states, meta, model="narrow", label_means="error")
    with warnings.catch_warnings(action="ignore"):
        folds = analyses.auc(store, layer=1, train="answers", bootstrap=0).folds or {}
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
            f"The audit of {_ROWS} × 29 × {_WIDTH}", *both, 10, agree("AUCs and the gain", gap, 0.03)
        )


def at_scale() -> Iterator[Line]:
    from benchmarks import data

    with running(start("ours", "audit:ours", store=data.wide_store())) as (own,):
        race((own,), {"train": "hard"}, 1)
        yield Line(
            "The audit of 2,000 × 29 × 3584", own.summary(), target="within 5 min", met=own.median < 300
        )
