"""The benchmarks' inputs, made once under .bench. States are real: SmolLM2-135M's, several layers side by side."""

from __future__ import annotations

import json
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import analyses
import featurestore
import ingest
from benchmarks.harness import FOLDER, prompts_of
from featurestore.storage.records import LensRecord
from featurestore.writing.small_entries import write_derived

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS, WIDTH = 29, 3584
_WINDOW = 7  # 7 × 576 columns, cut to 3584


def small_store() -> Any:
    for name in ("cot_chains", "arithmetic", "capitals"):
        ingest.run(name, store=FOLDER / "small", model=MODEL, dtype="float32")
    ingest.lens("arithmetic,capitals", store=FOLDER / "small")
    return featurestore.open(FOLDER / "small")


def _first_of(layer: int) -> int:
    return round(layer * (31 - _WINDOW) / (LAYERS - 1))


def wide_store() -> Path:
    """A store of Qwen2.5-7B's shape, and beside it the same data as .npy files for the rivals.

    `hard` is cot_chains, which this model cannot judge. `easy` has its states, labelled by whether the number
    read is odd, which every layer separates.
    """
    path, done = FOLDER / "wide", FOLDER / "wide.done"
    if done.exists():
        return path
    small, store = small_store(), featurestore.open(path, create=True)
    for name, source in (
        ("hard", "cot_chains"),
        ("easy", "cot_chains"),
        ("arithmetic",) * 2,
        ("capitals",) * 2,
    ):
        rows = small.select(source)
        states, meta = rows.array(), rows.meta.to_pydict()
        windows = [
            states[:, _first_of(i) : _first_of(i) + _WINDOW].reshape(len(rows), -1)[:, :WIDTH]
            for i in range(LAYERS)
        ]
        texts = small.sql(f"SELECT chain_id, prompt FROM chains WHERE dataset = '{source}'").to_pydict()
        prompts = dict(zip(texts["chain_id"], texts["prompt"], strict=True))
        meta["text"] = [prompts[chain] for chain in meta["chain_id"]]
        if name == "easy":
            meta["label"] = [int(token) % 2 for token in meta["token"]]
        store.add(name, np.stack(windows, axis=1), meta, model="wide", label_means="error", replace=True)
        np.save(FOLDER / f"{source}.npy", np.stack(windows))
        with warnings.catch_warnings(action="ignore"):
            folds = analyses.auc(store, layer=0, train=name, pca=1, bootstrap=0).folds or {}
        columns = {key: meta[key] for key in ("label", "position", "step", "group_id")}
        columns.update(
            fold=[folds[group] for group in meta["group_id"]], states=str(FOLDER / f"{source}.npy")
        )
        (FOLDER / f"{name}.json").write_text(json.dumps(columns))
        if source != "cot_chains":
            _copy_lens(small.snapshot(), store.snapshot(), name)
    done.touch()
    return path


def _copy_lens(small: Any, wide: Any, name: str) -> None:
    """Each wide layer gets the lens of the last layer in its window."""
    ((entry, record),) = small.derived(LensRecord, small.find(name, MODEL).states_id).items()
    names = [f"layer-{_first_of(layer) + _WINDOW - 1}.parquet" for layer in range(LAYERS)]
    files = {f"layer-{layer}.parquet": small.file(entry, own, name) for layer, own in enumerate(names)}
    moved = record.model_copy(update={"of": wide.find(name, "wide").states_id})
    write_derived(wide.storage, "lens", moved, files)
    tables = [small.table(entry, own, name) for own in names]
    np.savez(
        FOLDER / f"{name}-lens.npz",
        **{key: [t[key].to_pylist() for t in tables] for key in ("ids", "probabilities")},
    )


def prompts_file(dataset: str, chat: bool) -> Path:
    """The prompts of a built-in dataset, and for each the tokens to read."""
    path = FOLDER / f"prompts-{dataset}-{chat}.json"
    if not path.exists():
        name = f"{dataset}-{chat}"
        ingest.run(dataset, name=name, store=FOLDER / "prompts", model=MODEL, chat=chat, layers=[0])
        path.write_text(json.dumps(prompts_of(featurestore.open(FOLDER / "prompts"), name)))
    return path
