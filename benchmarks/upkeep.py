"""A store of a thousand small datasets, each added by its own commit."""

from __future__ import annotations

import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import featurestore
from benchmarks.harness import FOLDER, Line
from featurestore.storage.objects import connect
from featurestore.writing import adding

_SETTINGS: dict[str, Any] = {"model": "noise", "label_means": "error", "site": "residual", "replace": False}
_SETTINGS |= {"task": "binary", "target": "label", "group": None}


def _median(work: Callable[[int], Any], repeats: int) -> float:
    taken = []
    for repeat in range(repeats):
        began = time.perf_counter()
        work(repeat)
        taken.append(time.perf_counter() - began)
    return statistics.median(taken)


def _rows(seed: int) -> tuple[Any, dict[str, Any]]:
    hidden = np.random.default_rng(seed).normal(size=(100, 2, 80))
    return hidden, {"label": np.arange(100) % 2, "group_id": np.arange(100)}


def grown_store(n_datasets: int) -> tuple[Path, list[float]]:
    """Made once. With the megabytes of its log at half its size, and at the end."""
    path = FOLDER / f"many-{n_datasets}"
    if not (sizes := path.with_suffix(".json")).exists():
        shutil.rmtree(path, ignore_errors=True)
        storage, logs = connect(featurestore.open(path, create=True).location), []
        for number in range(1, n_datasets + 1):  # without the catalog, which the first query then builds
            adding.add(storage, f"d{number}", *_rows(number), layers=None, weights_id=None, **_SETTINGS)
            if number in (n_datasets // 2, n_datasets):
                logs.append(sum(storage.sizes("commits").values()) / 1e6)
        sizes.write_text(json.dumps(logs))
    return path, json.loads(sizes.read_text())


def many_datasets(n_datasets: int = 1000) -> Iterator[Line]:
    path, logs = grown_store(n_datasets)
    store = featurestore.open(shutil.copytree(path, FOLDER / "scratch" / "many"))
    storage = connect(store.location)
    os.sync()
    note = f"{logs[0]:.1f} MB at half as many; entries {sum(storage.sizes('entries').values()) / 1e6:.0f} MB"
    case = f"{n_datasets:,} datasets"
    yield Line(
        f"{case}: the log", f"{logs[1]:.1f} MB", target="linear", met=logs[1] < 2.1 * logs[0], note=note
    )
    store.sql("SELECT 1")

    def command(name: str) -> None:
        words = [sys.executable, "-m", "featurestore", name, "--store", store.location]
        subprocess.run(words, check=True, capture_output=True)

    add = _median(
        lambda repeat: store.add(f"d{repeat}-more", *_rows(n_datasets + 1 + repeat), **_SETTINGS), 5
    )
    yield Line(f"{case}: one more `add`", f"{add:.2f} s", target="0.5 s", met=add < 0.5)
    ls = _median(lambda _: command("ls"), 5)
    yield Line(f"{case}: `featurestore ls`", f"{ls:.2f} s", target="0.7 s", met=ls < 0.7)
    yield Line(f"{case}: `featurestore verify`", f"{_median(lambda _: command('verify'), 1):.1f} s")
