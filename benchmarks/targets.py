"""Sweeps of a number and of 77 classes, against a scikit-learn script."""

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

_FIRST_LAYERS = (4, 10, 16, 22)  # of the seven that lie side by side in each wide layer
_CLASSES = 77


def ours(store: str) -> Callable[[Any], Any]:
    warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
    opened = featurestore.open(store)
    analyses.evaluate(opened, layer=0, train="rows", train_where="row < 100", target="number", task="number")

    def run(task: Any) -> Any:
        cells = analyses.sweep(opened, train="rows", target=task["task"], bootstrap=0, **task).cells
        return lambda: {"values": [cell.value for cell in cells]}

    return run


def _store() -> str:
    """The states of cot_chains. The number is the digit that is read, and a row's class is the nearest of 77 rows
    in the model's last layer. Also files for the script.
    """
    from benchmarks import data

    rows, scratch = data.small_store().select("cot_chains"), FOLDER / "scratch"
    states = rows.array()
    wide = np.stack(
        [states[:, first : first + 7].reshape(len(rows), -1)[:, : data.WIDTH] for first in _FIRST_LAYERS]
    )
    last = states[:, -1] - states[:, -1].mean(axis=0)
    last /= np.linalg.norm(last, axis=1, keepdims=True)
    centres = np.random.default_rng(0).choice(np.unique(last, axis=0), _CLASSES, replace=False)
    meta = {
        "number": [int(token) for token in rows.meta["token"].to_pylist()],
        "classes": (last @ centres.T).argmax(axis=1).tolist(),
        "group_id": list(range(len(rows))),
    }
    store = featurestore.open(scratch / "targets", create=True)
    with warnings.catch_warnings(action="ignore"):
        store.add("rows", wide.swapaxes(0, 1), meta, model="wide", task="number", target="number")
        scores = analyses.evaluate(store, layer=0, train="rows", pca=1, C=1, bootstrap=0).scores
    np.save(scratch / "targets.npy", wide)
    meta |= {"fold": scores["fold"].to_pylist(), "states": str(scratch / "targets.npy")}
    (scratch / "targets.json").write_text(json.dumps(meta))
    return store.location


def sweeps() -> Iterator[Line]:
    own, layers = start("ours", "targets:ours", store=_store()), list(range(len(_FIRST_LAYERS)))
    with running(own, start("script", "script_targets:sweep", cpu_count())) as (_, script):
        for task, case in (("number", "Ridge sweep with C=cv"), ("classes", f"Sweep of {_CLASSES} classes")):
            script.run({"task": task, "layers": layers[:1], "tight": True})
            exact = script.results["values"][0]
            race((own, script), {"task": task, "layers": layers})
            found = own.results["values"]
            note = agree("the figure of a tight fit", abs(found[0] - exact), 0.002)
            note += f"; the script's within {np.abs(found - script.results['values']).max():.1g}"
            yield versus(f"{case}, 2,000 × {len(layers)} × 3584", own, script, 3, f"{note}")
