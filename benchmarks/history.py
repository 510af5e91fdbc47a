"""What recording an answer costs, and listing a long history."""

from __future__ import annotations

import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import analyses
import featurestore
from analyses.operations.recording import answered
from analyses.results import Result
from benchmarks.harness import FOLDER, Line
from featurestore import query
from featurestore.history import records
from featurestore.opening import open_local

LONG = 10_000


def _times(work: Callable[[], Any], repeats: int) -> list[float]:
    found = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        found.append(time.perf_counter() - began)
    return found


def cost(long: int = LONG) -> Iterator[Line]:
    """The cost follows the size of the result, and not the width of the states, so these are narrow noise."""
    store, rng = featurestore.open(FOLDER / "scratch" / "history", create=True), np.random.default_rng(0)
    for name, n_rows, n_layers in (("a", 400, 29), ("b", 400, 29), ("tall", 50_000, 1)):
        meta = {"label": np.arange(n_rows) % 2, "group_id": [f"{name}{row}" for row in range(n_rows)]}
        store.add(name, rng.normal(size=(n_rows, n_layers, 8)), meta, model="noise")
    with records.paused(), warnings.catch_warnings(action="ignore"):
        results: dict[str, Result] = {
            "an AUC of 50,000 rows": analyses.auc(store, train="tall", layer=0, bootstrap=0),
            "a sweep of 29 layers": analyses.sweep(store, train="a", test="b", bootstrap=100),
            "a matrix of 29 × 29 layers": analyses.matrix(store, train="a", test="b", bootstrap=0),
            "an AUC of 400 rows": analyses.auc(store, train="a", layer=0),
        }
    snapshot = open_local(store).snapshot()
    for case, result in results.items():
        name = str(result.operation)
        model = getattr(query, f"{name.capitalize()}Query")
        taken = _times(lambda: answered(name, model, snapshot, result), 50)  # noqa: B023
        size = len(records.read(snapshot.storage, records.names(snapshot.storage)[0]))
        median = statistics.median(taken)
        note = f"slowest of 50: {1000 * max(taken):.1f} ms; {size / 1000:.1f} kB"
        yield Line(f"Record {case}", f"{1000 * median:.1f} ms", target="10 ms", met=median < 0.01, note=note)
    for _ in range(long - len(records.names(snapshot.storage))):
        answered(name, model, snapshot, result)
    first, again = _times(lambda: store.history(limit=30), 2)
    yield Line(f"List the newest 30 of {long:,} answers", f"{first:.2f} s", note=f"again: {again:.2f} s")
