"""The audit across datasets: its time and memory, and its statuses in worlds with a planted direction.

`python -m benchmarks.transfers [RUNS]` prints the statuses.
`SCALE=0.2 python -m benchmarks hold-out` times a smaller case.
"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER, Line, race, running, start

# Each test's shift of label 1, along the training set's direction and across it, and the status that should follow.
WORLDS = {
    "shared": ((2.5, 0.0), "holds"),
    "weakened": ((0.9, 2.3), "degrades"),
    "orthogonal": ((0.0, 2.5), "fails"),
    "reversed": ((-2.5, 0.0), "reversed"),
    "absent": ((0.0, 0.0), "absent"),
}


def statuses(folder: Path, seed: int, n_rows: int = 800, width: int = 16, **options: Any) -> dict[str, str]:
    """Of one audit with a test in each world. Of two layers, the second holds the label."""
    rng, store = np.random.default_rng(seed), featurestore.open(folder, create=True)
    for name, (shift, _) in {"source": WORLDS["shared"], **WORLDS}.items():
        labels, states = rng.integers(0, 2, n_rows), rng.normal(size=(n_rows, 2, width))
        states[:, 1, :2] += np.outer(labels, shift)
        groups = [f"{name} {row}" for row in range(n_rows)]
        store.add(name, states, {"label": labels, "group_id": groups}, model="toy", label_means="error")
    with warnings.catch_warnings(action="ignore"):
        result = analyses.audit(store, train="source", seed=seed, **{"test": list(WORLDS), **options})
    return {row["test"]: row["status"] for row in result.transfers.to_pylist()}


def _store(n_datasets: int, n_rows: int, n_layers: int, width: int) -> str:
    """States with a falling spectrum and an offset for each dataset, and texts of 12 words.

    The label lies along one direction, most clearly at the middle layer.
    """
    rng, store = np.random.default_rng(0), featurestore.open(FOLDER / "scratch" / "store", create=True)
    mixing = (rng.normal(size=(width, width)) / np.sqrt(np.arange(1, width + 1))[:, None]).astype(np.float32)
    strengths = 3 * np.sin(np.linspace(0, np.pi, n_layers))
    for number in range(n_datasets):
        labels = rng.integers(0, 2, n_rows)
        latent = rng.standard_normal((n_rows, n_layers, width), np.float32) + rng.standard_normal(
            width, np.float32
        )
        latent[:, :, width // 10] += np.outer(labels, strengths)
        texts = [" ".join(f"w{word}" for word in words) for words in rng.zipf(1.3, (n_rows, 12)) % 5000]
        meta = {"label": labels, "text": texts, "group_id": [f"{number} {row}" for row in range(n_rows)]}
        states = (latent.reshape(-1, width) @ mixing).reshape(latent.shape)
        store.add(f"d{number}", states, meta, model="toy", label_means="error")
    return store.location


def ours(store: str) -> Callable[[Any], Any]:
    def run(task: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):
            result = analyses.audit(store, **task)
        return lambda: {"aucs": result.transfers["auc"].to_pylist(), "layers": result.layers}

    return run


def hold_out() -> Iterator[Line]:
    shape = [max(3, round(size * float(os.environ.get("SCALE", "1")))) for size in (12, 500, 31, 576)]
    with running(start("ours", "transfers:ours", store=_store(*shape))) as (contender,):
        race((contender,), {"train": [f"d{number}" for number in range(shape[0])], "hold_out": "dataset"}, 1)
        yield Line(
            "Holding out each of {} datasets of {} × {} × {}".format(*shape),
            contender.summary(),
            target="within 3 min and 1 GB",
            met=contender.median < 180 and contender.peak_bytes() < 1e9,
            note=f"{len(contender.results['layers'])} layers tried, mean AUC {contender.results['aucs'].mean():.3f}",
        )


def main(runs: str = "100") -> None:
    counts = {world: Counter[str]() for world in WORLDS}
    for seed in range(int(runs)):
        with tempfile.TemporaryDirectory() as folder:
            for world, status in statuses(Path(folder), seed).items():
                counts[world][status] += 1
    print("| World | Statuses |\n|---|---|")
    for world, count in counts.items():
        print(f"| {world} | {', '.join(f'{n} `{status}`' for status, n in count.most_common())} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
