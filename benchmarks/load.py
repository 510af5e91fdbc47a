"""32 clients on loopback for 30 seconds, while a real ingest writes to the store and a dataset is replaced.

    python benchmarks/load.py

Every answer is checked against the store's own files. It exits with 1 on a wrong answer, on any error but the
overload refusal, or if the server's memory grows.
"""

from __future__ import annotations

import argparse
import io
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import numpy as np
import psutil

import analyses
import featurestore
from featurestore.utils.display import text_table
from featurestore.utils.machine import cpu_count

CHAINS, LAYERS, WIDTH = 400, 6, 576
MOST_GROWTH = 1.10  # of the memory in the run's last third, over that in its middle third
SHARES = {
    "health": 10,
    "cached auc": 40,
    "replaced auc": 10,
    "new auc": 6,
    "new matrix": 1,
    "sql": 13,
    "examples": 10,
    "activations": 10,
}
# A path, its parameters, and whether a response is right.
Request = tuple[str, dict[str, Any], Callable[[httpx.Response], bool]]


def add(store: Any, name: str, chains: int, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 2, 2 * chains)
    hidden = rng.normal(size=(2 * chains, LAYERS, WIDTH)).astype("float32")
    hidden[:, :, :8] += labels[:, None, None] * np.linspace(0, 1, LAYERS)[:, None]
    groups = [f"{name}{row // 2}" for row in range(2 * chains)]
    meta = {"label": labels, "group_id": groups, "position": ["final", "answer"] * chains}
    store.add(name, hidden, meta, model="synthetic", label_means="error", replace=True)
    return hidden


def metrics(answer: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in answer.items() if key not in ("query", "options", "datasets")}


class Workload:
    """The store, and requests whose right answers are known."""

    def __init__(self, path: Path) -> None:
        self.store = store = featurestore.open(path, create=True)
        self.hidden = add(store, "steady", CHAINS, seed=0)
        self.meta = store.select("steady").meta.to_pylist()
        self.pair = {"train": "steady:final", "test": "steady:answer"}
        self.aucs = [analyses.auc(store, layer=layer, **self.pair).to_dict() for layer in range(LAYERS)]
        self.matrix = analyses.matrix(store, **self.pair).to_dict()
        self.versions = []
        for version in (2, 1, 0):
            add(store, "changing", 50, seed=1 + version)
            self.versions.insert(0, metrics(analyses.auc(store, layer=3, train="changing").to_dict()))
        self.begun = self.committed = 0  # replacements

    def replace(self) -> None:
        self.begun += 1
        add(self.store, "changing", 50, seed=1 + self.begun % 3)
        self.committed += 1

    def request(self, kind: str, rng: random.Random) -> Request:
        layer, row, oldest = rng.randrange(LAYERS), rng.randrange(2 * CHAINS - 100), self.committed
        new = {"train_where": f"row > -{rng.randrange(1, 10**12)}"}  # every row, but never cached
        count = f"SELECT count(*) AS n FROM examples WHERE dataset = 'steady' AND row < {row}"
        requests: dict[str, Request] = {
            "health": ("/health", {}, lambda r: r.json()["status"] == "ok"),
            "cached auc": ("/auc", {"layer": layer, **self.pair}, lambda r: r.json() == self.aucs[layer]),
            "replaced auc": (
                "/auc",
                {"layer": 3, "train": "changing"},
                lambda r: metrics(r.json()) in [self.versions[n % 3] for n in range(oldest, self.begun + 1)],
            ),
            "new auc": (
                "/auc",
                {"layer": layer, **self.pair, **new},
                lambda r: metrics(r.json()) == metrics(self.aucs[layer]),
            ),
            "new matrix": (
                "/matrix",
                {**self.pair, **new},
                lambda r: metrics(r.json()) == metrics(self.matrix),
            ),
            "sql": ("/sql", {"q": count}, lambda r: r.json()["rows"] == [{"n": row}]),
            "examples": (
                "/examples",
                {"slice": "steady", "offset": row},
                lambda r: r.json()["rows"] == self.meta[row : row + 100],
            ),
            "activations": (
                "/activations",
                {"slice": "steady:final", "layer": layer},
                lambda r: np.array_equal(np.load(io.BytesIO(r.content)), self.hidden[::2, layer]),
            ),
        }
        return requests[kind]


@contextmanager
def command(name: str, *arguments: object) -> Iterator[subprocess.Popen[str]]:
    line = [str(Path(sys.executable).parent / name), *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def wait_for(process: subprocess.Popen[str], pattern: str) -> re.Match[str]:
    """Read its messages up to this one. The rest are passed on."""
    lines, said = process.stderr or io.StringIO(), ""
    for line in lines:
        said += line
        if found := re.search(pattern, line):
            threading.Thread(target=lambda: sys.stderr.writelines(lines), daemon=True).start()
            return found
    sys.exit(f"It stopped before it was ready:\n{said}")


def memory_mb(pid: int) -> float:
    """Of the server and its SQL processes. Their short-lived forks share their pages."""
    server, total = psutil.Process(pid), 0
    for process in (server, *server.children()):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total / 1e6


def client(url: str, workload: Workload, seed: int, end: float) -> list[tuple[str, str, float]]:
    """The kind, outcome and seconds of each request."""
    rng, log = random.Random(seed), []
    with httpx.Client(base_url=url, timeout=300, trust_env=False, verify=False) as http:
        while time.monotonic() < end:
            [kind] = rng.choices(list(SHARES), list(SHARES.values()))
            path, parameters, is_right = workload.request(kind, rng)
            began = time.monotonic()
            try:
                response = http.get(path, params=parameters)
            except httpx.HTTPError as error:
                print(f"{kind}: {error!r}", file=sys.stderr)
                log.append((kind, "errors", time.monotonic() - began))
                continue
            seconds = time.monotonic() - began
            if response.status_code == 429 and "Retry-After" in response.headers:
                log.append((kind, "refused", seconds))
                time.sleep(int(response.headers["Retry-After"]))
            elif response.status_code != 200:
                print(f"{kind}: {response.status_code} {response.text}", file=sys.stderr)
                log.append((kind, "errors", seconds))
            else:
                log.append((kind, "right" if is_right(response) else "wrong", seconds))
    return log


def summarise(log: list[tuple[str, str, float]]) -> list[dict[str, Any]]:
    counts, times = Counter(entry[:2] for entry in log), defaultdict(list)
    for kind, outcome, seconds in log:
        if outcome == "right":
            times[kind].append(1000 * seconds)
    return [
        {
            "request": kind,
            **{outcome: counts[kind, outcome] for outcome in ("right", "wrong", "errors", "refused")},
            **{f"p{q}_ms": round(np.percentile(times[kind], q)) if times[kind] else None for q in (50, 99)},
        }
        for kind in SHARES
    ]


def measure(folder: Path, clients: int, seconds: float, model: str) -> dict[str, Any]:
    os.environ["FEATURESTORE_CACHE"] = str(folder / "cache")
    os.environ.pop("FEATURESTORE_TOKEN", None)
    workload, store = Workload(folder / "store"), ("--store", folder / "store")
    ingest = ("run", "--dataset", "cot_chains", "--n", 20_000, "--model", model, "--layers", "8,16", *store)
    with (
        command("featurestore", "serve", "--port", 0, *store) as server,
        command("ingest", *ingest) as writer,
    ):
        url = wait_for(server, r"Serving at (\S+)")[1]
        for layer in range(LAYERS):
            httpx.get(f"{url}/auc", params={"layer": layer, **workload.pair}, timeout=300, trust_env=False)
        wait_for(writer, r"/s, .* left")
        end, memory = time.monotonic() + seconds, []
        with ThreadPoolExecutor(clients) as pool:
            logs = [pool.submit(client, url, workload, seed, end) for seed in range(clients)]
            while time.monotonic() < end:
                memory.append(memory_mb(server.pid))
                time.sleep(0.5)
                if len(memory) % 8 == 0:
                    workload.replace()
            ingesting = writer.poll() is None
    thirds = [round(float(np.median(part))) for part in np.array_split(memory, 3)]
    rows = summarise([entry for log in logs for entry in log.result()])
    checks = {
        "no wrong answer": not any(row["wrong"] for row in rows),
        "no error": not any(row["errors"] for row in rows),
        "every kind answered": all(row["right"] for row in rows),
        "flat memory": thirds[2] <= MOST_GROWTH * thirds[1],
        "ingest ran throughout": ingesting,
    }
    facts = {"cores": cpu_count(), "clients": clients, "seconds": seconds, "replacements": workload.committed}
    return {**facts, "requests": rows, "memory_mb_by_third": thirds, "checks": checks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clients", type=int, default=32)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="What is ingested.")
    parser.add_argument("--json", action="store_true")
    asked = parser.parse_args()
    warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
    with tempfile.TemporaryDirectory() as folder:
        report = measure(Path(folder), asked.clients, asked.seconds, asked.model)
    if asked.json:
        print(json.dumps(report, indent=1))
    else:
        print(text_table(report["requests"]))
        print(f"Median memory in each third of the run, in MB: {report['memory_mb_by_third']}")
        for name, passed in report["checks"].items():
            print(f"{'pass' if passed else 'FAIL'}  {name}")
    sys.exit(not all(report["checks"].values()))


if __name__ == "__main__":
    main()
