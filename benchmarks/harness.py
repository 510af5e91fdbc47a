"""Running contenders in turn, and collecting their times, results and memory."""

from __future__ import annotations

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from featurestore.utils.machine import cpu_count

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".bench"
RIVALS_PYTHON = ROOT / ".venv-rivals" / "bin" / "python"
REPEATS = int(os.environ.get("REPEATS", "3"))
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass
class Line:
    """A row of the final table."""

    case: str
    ours: str
    rival: str = ""
    result: str = ""
    target: str = ""
    met: bool | None = None
    note: str = ""


@dataclass
class Contender:
    name: str
    process: subprocess.Popen[str]
    setting: str
    seconds: list[float] = field(default_factory=list)
    results: dict[str, Any] = field(default_factory=dict)

    def run(self, task: Any) -> float:
        assert self.process.stdin and self.process.stdout
        with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
            print(json.dumps({"task": task, "out": f"{folder}/out.npz"}), file=self.process.stdin, flush=True)
            if not (answer := self.process.stdout.readline()):
                raise RuntimeError(f"{self.name} failed. See {FOLDER / 'log.txt'}.")
            self.results = dict(np.load(f"{folder}/out.npz"))
        return float(answer)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def peak_bytes(self) -> int:
        """The high-water marks of the process and its children, added up. Linux only."""
        import psutil

        family = [self.process.pid, *(child.pid for child in psutil.Process(self.process.pid).children(True))]
        marks = (re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()) for pid in family)
        return sum(1024 * int(mark[1]) for mark in marks if mark)

    def summary(self) -> str:
        time = f"{self.median:.2f} s" if self.median >= 0.1 else f"{1000 * self.median:.1f} ms"
        return f"{time}, {self.peak_bytes() / 1e9:.2f} GB" + (f" ({self.setting})" if self.setting else "")

    def stop(self) -> None:
        import psutil

        family = psutil.Process(self.process.pid).children(True) if self.process.poll() is None else []
        for process in (*family, self.process):
            process.kill()
        self.process.wait()


def start(name: str, target: str, processes: int | None = None, **settings: Any) -> Contender:
    """`processes` share the cores equally. None is our own default, with nothing set."""
    environment = {key: value for key, value in os.environ.items() if key not in _THREAD_VARIABLES}
    setting = ""
    if processes:
        threads = cpu_count() // processes
        environment.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
        settings["processes"], setting = processes, f"{processes} × {threads} threads"
    python = RIVALS_PYTHON if target.startswith("tools:") else sys.executable
    with (FOLDER / "log.txt").open("a") as log:
        process = subprocess.Popen(
            [python, "-m", "benchmarks.worker", target, json.dumps(settings, default=str)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            cwd=ROOT,
            env={**environment, "FEATURESTORE_CACHE": tempfile.mkdtemp(dir=FOLDER / "scratch")},
        )
    if not (process.stdout and process.stdout.readline()):
        raise RuntimeError(f"{name} did not start. See {FOLDER / 'log.txt'}.")
    return Contender(name, process, setting)


def tuned(name: str, target: str, pilot: Any, **settings: Any) -> Contender:
    """The rival with its better thread setting on a pilot task, whose time it keeps."""
    tried = []
    for processes in dict.fromkeys((1, cpu_count())):
        tried.append(start(name, target, processes, **settings))
        tried[-1].seconds = [tried[-1].run(pilot)]
        print(f"  pilot: {name} {tried[-1].summary()}", file=sys.stderr, flush=True)
    times = [contender.median for contender in tried]
    if len(tried) > 1 and max(times) < 1.25 * min(times):  # too close for one turn to tell
        race(tuple(tried), pilot, 3)
    best, *others = sorted(tried, key=lambda contender: contender.median)
    for other in others:
        other.stop()
    return best


@contextmanager
def running(*contenders: Contender) -> Iterator[tuple[Contender, ...]]:
    try:
        yield contenders
    finally:
        for contender in contenders:
            contender.stop()


def race(contenders: tuple[Contender, ...], task: Any, repeats: int = REPEATS) -> None:
    for contender in contenders:
        contender.seconds = []
    for _ in range(repeats):
        for contender in contenders:
            contender.seconds.append(contender.run(task))


def versus(case: str, ours: Contender, rival: Contender, target: float, note: str) -> Line:
    ratio = statistics.median(theirs / own for own, theirs in zip(ours.seconds, rival.seconds, strict=True))
    return Line(
        case,
        ours.summary(),
        f"{rival.name}: {rival.summary()}",
        f"{ratio:.1f}×",
        f"{target:g}×",
        ratio >= target,
        note,
    )


def agree(what: str, difference: float, bound: float) -> str:
    if not difference <= bound:
        raise AssertionError(
            f"The results differ: {what} by {difference:.2g}, and at most {bound:g} is allowed."
        )
    return f"{what} within {difference:.1g}"


def state_error(ours: Any, theirs: Any) -> float:
    return float((np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max())


def prompts_of(store: Any, name: str) -> list[dict[str, Any]]:
    """A stored dataset's prompts, and for each the tokens to read: what the rivals are given."""
    return store.sql(
        "SELECT any_value(prompt) AS prompt, list(token_index ORDER BY row) AS reads FROM examples "
        f"JOIN chains USING (dataset, chain_id) WHERE dataset = '{name}' GROUP BY chain_id ORDER BY min(row)"
    ).to_pylist()
