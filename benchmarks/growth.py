"""Time and memory at 2,000, 20,000 and 200,000 examples."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from typing import Any

import numpy as np

import featurestore
import ingest
from benchmarks import data
from benchmarks.harness import FOLDER, Line, race, running, start

SIZES = (2_000, 20_000, 200_000)


def ingest_growth() -> Iterator[Line]:
    for size in SIZES:
        path = FOLDER / "scratch" / "statements.csv"
        rows = (
            f"{row // 500} + {row % 500} = {row // 500 + row % 500 + row % 2},{row % 2}\n"
            for row in range(size)
        )
        path.write_text("text,label\n" + "".join(rows))
        with running(start("ours", "ours:extract", model=data.MODEL)) as (ours,):
            race((ours,), {"dataset": str(path), "options": {"layers": "0-1"}, "forget": True}, 1)
            yield Line(f"Ingest {size:,} statements, layers 0-1", ours.summary())


class _SideBySide:
    """A selection's first rows with their layers side by side, read when they are asked for."""

    dtype = "float32"

    def __init__(self, rows: Any, size: int) -> None:
        self.rows, self.shape = rows, (size, data.WIDTH)

    def __getitem__(self, cut: slice) -> Any:
        places = np.arange(self.shape[0])[cut]
        return self.rows.read_layers(places, self.rows.layers).reshape(len(places), -1)[:, : data.WIDTH]


def probe_growth() -> Iterator[Line]:
    """Real states of every token of 4,200 chains. The label is that of the token's step."""
    source, path = FOLDER / "scratch" / "tokens", FOLDER / "scratch" / "grown"
    ingest.run("cot_chains", store=source, model=data.MODEL, n=4200, read="every", layers="1-7")
    rows = featurestore.open(source).select()
    labels = rows.meta["label"].to_pandas().bfill().to_numpy()
    for size in SIZES:
        meta = {"label": labels[:size], "group_id": rows.meta["group_id"][:size].to_pylist()}
        featurestore.open(path, create=True).add("rows", _SideBySide(rows, size), meta, model="wide")
        for pca in (256, 0):
            with running(start("ours", "ours:question", store=path)) as (ours,):
                race((ours,), {"operation": "auc", "layer": 0, "train": "rows", "pca": pca}, 1)
                case = f"Five folds and the bootstrap on {size:,} × 3584, {'PCA 256' if pca else 'no PCA'}"
                yield Line(case, ours.summary(), target="under 2 GB", met=ours.peak_bytes() < 2e9)
        shutil.rmtree(path)


def ensemble_memory() -> Iterator[Line]:
    for train, test in (("arithmetic", "capitals"), ("hard:intermediate", "hard:final")):
        with running(start("ours", "ours:question", store=data.wide_store())) as (ours,):
            race((ours,), {"operation": "ensemble", "train": train, "test": test, "pca": 0}, 1)
            case = f"29 × 3584 concatenated, {train} → {test}"
            yield Line(case, ours.summary(), target="under 2 GB", met=ours.peak_bytes() < 2e9)
