"""The side-by-side cases. Each yields lines of the table."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import featurestore
import ingest
from benchmarks import data
from benchmarks.harness import FOLDER, REPEATS, Line, agree, race, running, start, state_error, tuned, versus

# The rivals stop their solvers early and use randomised PCA, so on hard tasks their AUCs differ a little.
_AUC_BOUND = 0.06


def _same_aucs(ours: Any, rival: Any) -> str:
    gaps = np.abs(ours.results["aucs"] - rival.results["aucs"])
    return agree("AUCs", gaps.max(), _AUC_BOUND) + f", median {np.median(gaps):.1g}"


def _useful_flops(prompts: Path) -> float:
    """Two operations for each weight of the decoder layers and each distinct prefix."""
    import transformers

    tokenizer, config = (
        kind.from_pretrained(data.MODEL) for kind in (transformers.AutoTokenizer, transformers.AutoConfig)
    )
    chains = [
        tuple(tokenizer(row["prompt"])["input_ids"][: row["reads"][-1] + 1])
        for row in json.loads(prompts.read_text())
    ]
    distinct = len({ids[:end] for ids in chains for end in range(1, len(ids) + 1)})
    width, shared = config.hidden_size, config.num_key_value_heads / config.num_attention_heads
    return float(
        2
        * distinct
        * config.num_hidden_layers
        * width
        * (2 * width * (1 + shared) + 3 * config.intermediate_size)
    )


def extraction() -> Iterator[Line]:
    cases = (
        ("Ingest 600 chat-templated statements", "arithmetic", True, 4),
        ("Ingest 600 plain statements", "arithmetic", False, 4),
        ("Ingest cot_chains", "cot_chains", False, 1.5),
    )
    pilot = {"prompts": str(data.prompts_file("arithmetic", True)), "n": 128}
    script = tuned("script", "script_ingest:extract", pilot, model=data.MODEL)
    with running(start("ours", "ours:extract", model=data.MODEL), script) as (ours, _):
        for case, dataset, chat, target in cases:
            task = {
                "dataset": dataset,
                "options": {"chat": chat},
                "prompts": str(data.prompts_file(dataset, chat)),
            }
            with running(
                *([tuned("lmprobe", "tools:lmprobe_extract", pilot, model=data.MODEL)] if chat else [])
            ) as tools:
                race((ours, script, *tools), task)
                states = ours.results["states"]
                yield versus(
                    case,
                    ours,
                    script,
                    target,
                    agree("states", state_error(states, script.results["states"]), 1e-4),
                )
                for tool in tools:  # its layer l is our l + 1, and its last has no final norm
                    error = state_error(states[:16, 1:-1], tool.results["states"].reshape(16, 30, -1)[:, :-1])
                    yield versus(case, ours, tool, 5, agree("states", error, 1e-4))
        peak = 0.0
        for processes in (1, len(os.sched_getaffinity(0))):
            with running(start("rate", "script_ingest:matrix_product", processes)) as (rate,):
                rate.run(None)
                peak = max(peak, float(rate.results["flops"]))
        reached = _useful_flops(data.prompts_file("cot_chains", False)) / ours.median
        rates = f"{reached / 1e9:.0f} GFLOP/s", f"matrix product: {peak / 1e9:.0f} GFLOP/s"
        yield Line(
            "Ingest cot_chains, on distinct tokens",
            *rates,
            f"{reached / peak:.0%}",
            "80%",
            reached >= 0.8 * peak,
        )


def auc() -> Iterator[Line]:
    ours, narrow = (
        start(name, "ours:auc", store=data.wide_store(), interval=interval)
        for name, interval in (("ours", "refit"), ("interval=test", "test"))
    )
    with running(ours, narrow, tuned("script", "script_probes:auc", {"dataset": "hard", "layer": 20})) as (
        *_,
        script,
    ):
        for name in ("hard", "easy"):
            task = {"dataset": name, "layer": 27}
            race((ours, script), task)
            yield versus(f"One new /auc, {name}", ours, script, 12, _same_aucs(ours, script))
            race((ours, narrow), task, 2 * REPEATS + 5)
            ratio, rival = ours.median / narrow.median, f"{narrow.name}: {narrow.summary()}"
            yield Line(
                f"One new /auc, {name}",
                ours.summary(),
                rival,
                f"{ratio:.1f}× its time",
                "under 3×",
                ratio < 3,
            )
        race((ours,), {"again": True}, 51)
        yield Line("The same again", ours.summary(), target="under 10 ms", met=ours.median < 0.01)


def sweep() -> Iterator[Line]:
    """Ours has its default intervals, and lmprobe gives none. LAYERS=2 runs it on fewer layers."""
    layers = list(range(data.LAYERS))[-int(os.environ.get("LAYERS", data.LAYERS)) :]
    rival = tuned("lmprobe", "tools:lmprobe_sweep", {"dataset": "hard", "pca": 256, "layers": [9, 20]})
    with running(start("ours", "ours:sweep", store=data.wide_store()), rival) as both:
        for name in ("hard", "easy"):
            race(both, {"dataset": name, "pca": 256, "layers": layers})
            yield versus(f"Sweep of {len(layers)} layers, {name}", *both, 1, _same_aucs(*both))


def sweep_without_intervals() -> Iterator[Line]:
    rivals = {
        "script": "script_probes:sweep",
        "lmprobe": "tools:lmprobe_sweep",
        "probelab": "tools:probelab_sweep",
    }
    with running(start("ours", "ours:sweep", store=data.wide_store(), bootstrap=0)) as (ours,):
        for name, pca in (("hard", 0), ("easy", 0), ("hard", 256), ("easy", 256)):
            task = {"dataset": name, "pca": pca, "layers": list(range(data.LAYERS))}
            usable = {rival: target for rival, target in rivals.items() if not (pca and rival == "probelab")}
            with running(*(tuned(*rival, {**task, "layers": [9, 20]}) for rival in usable.items())) as tried:
                pilots = ", ".join(f"{rival.name} {rival.median:.1f} s" for rival in tried)
                fastest = min(tried, key=lambda rival: rival.median)
                race((ours, fastest), task)
                note = f"{_same_aucs(ours, fastest)}; two-layer pilots: {pilots}"
                yield versus(f"Sweep, {name}, {'PCA 256' if pca else 'no PCA'}", ours, fastest, 4, note)


def study(name: str) -> Iterator[Line]:
    script = tuned("script", "script_studies:study", {"study": name, "layers": [9, 20]})
    with running(start("ours", "ours:study", store=data.wide_store()), script) as both:
        race(both, {"study": name, "layers": list(range(data.LAYERS))}, 1)  # the script takes minutes
        yield versus(f"The {name} study", *both, 10, _same_aucs(*both))


def read() -> Iterator[Line]:
    data.wide_store()
    states = (
        np.load(FOLDER / "cot_chains.npy", mmap_mode="r")[4:]
        .reshape(-1, data.WIDTH)[: 4 * 8192]
        .reshape(4, 8192, -1)
    )
    np.save(FOLDER / "scratch" / "rows.npy", states)
    store = featurestore.open(FOLDER / "scratch" / "rows", create=True)
    store.add("rows", states.transpose(1, 0, 2), {"label": [0] * 8192, "group_id": range(8192)}, model="wide")
    mapped = start("memory-mapped .npy", "script_probes:read", path=FOLDER / "scratch" / "rows.npy")
    with running(start("ours", "ours:read", store=store.location), mapped) as (ours, _):
        race((ours, mapped), {"layers": [2]}, 4 * REPEATS + 1)
        ratio = statistics.median(
            own / theirs for own, theirs in zip(ours.seconds, mapped.seconds, strict=True)
        )
        note = agree("states", np.abs(ours.results["states"] - mapped.results["states"]).max(), 0)
        rival = f"{mapped.name}: {mapped.summary()}"
        yield Line(
            "Read one layer of 8,192 × 3584",
            ours.summary(),
            rival,
            f"{ratio:.1f}× its time",
            "within 4×",
            ratio <= 4,
            note,
        )


def disk() -> Iterator[Line]:
    import torch

    path = FOLDER / "scratch" / "bfloat16"
    ingest.run("arithmetic", store=path, model=data.MODEL, dtype="bfloat16", n=256)
    states = torch.from_numpy(featurestore.open(path).select().array())
    note = agree("bfloat16 values", float((states - states.bfloat16().float()).abs().max()), 0)
    size = (
        sum(file.stat().st_size for file in path.glob("entries/*/hidden.zarr/**/*") if file.is_file())
        / states.numel()
    )
    yield Line(
        "bfloat16 states on disk", f"{size:.2f} bytes a value", target="under 2", met=size < 2, note=note
    )


def startup() -> Iterator[Line]:
    store, folder = ["--store", str(data.wide_store())], Path(sys.executable).parent
    helps = [[], *([name] for name in ("auc", "study", "serve", "score", "export")), ["probe", "fit"]]
    groups = {
        "featurestore ls": [["featurestore", "ls", *store]],
        "featurestore sql": [
            ["featurestore", "sql", "SELECT position, avg(label) FROM examples GROUP BY 1", *store]
        ],
        "The slowest --help": [
            ["ingest", "run", "--help"],
            *(["featurestore", *words, "--help"] for words in helps),
        ],
    }

    def seconds(command: list[str]) -> float:
        began = time.perf_counter()
        subprocess.run([folder / command[0], *command[1:]], check=True, capture_output=True)
        return time.perf_counter() - began

    for case, commands in groups.items():
        slowest = max(statistics.median(seconds(command) for _ in range(5)) for command in commands)
        yield Line(case, f"{slowest:.2f} s", target="under 0.7 s", met=slowest < 0.7)
