"""What scoring adds to generating. TOKENS=16 runs the case at a smaller size.

The overhead is smaller than the swings of a shared machine, so the contenders alternate in one process. Each run's
time is also taken as a multiple of the time of its own first TOKENS passes, which those swings hardly touch. That
counts all work outside the passes, and the extra one, but would miss a slowing of the passes themselves.
"""

from __future__ import annotations

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import analyses
import ingest
from benchmarks import data
from benchmarks.harness import FOLDER, REPEATS, Line, agree
from featurestore import FeatureStoreWarning

N_TOKENS = int(os.environ.get("TOKENS", "100"))
TOPICS = ("a lighthouse", "the history of tea", "how bridges are built", "a long walk in the mountains")


def _monitor() -> Any:
    """Multimax is the dearest family. What it has learnt plays no part."""
    rows = [
        {"messages": [*chat_of(f"Is {n} even?"), {"role": "assistant", "content": "Yes."}], "label": n % 2}
        for n in range(20)
    ]
    store = FOLDER / "scratch" / "live"
    options = {"read": "every", "roles": "user,assistant", "layers": "12", "dtype": "float32"}
    ingest.run(rows, name="chats", store=store, model=data.MODEL, **options)
    return ingest.Monitor(analyses.fit_probe(store, "p", train="chats", layer=12, probe="multimax"))


def chat_of(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def timed(model: Any, run: Callable[[], Any]) -> tuple[Any, float, float]:
    """The result, its seconds, and those as a multiple of the passes that generating alone needs."""
    edges: list[float] = []

    def mark(*_: Any) -> None:
        edges.append(time.perf_counter())

    with model.register_forward_pre_hook(mark), model.register_forward_hook(mark):
        began = time.perf_counter()
        result = run()
        seconds = time.perf_counter() - began
    needed = edges[: 2 * N_TOKENS]
    return result, seconds, seconds / (sum(needed[1::2]) - sum(needed[::2]))


def _line(case: str, monitor: Any, ours: Callable[[], Any], plain: Callable[[], Any]) -> Line:
    seconds: dict[Any, list[float]] = {ours: [], plain: []}
    multiples: dict[Any, list[float]] = {ours: [], plain: []}
    results = {}
    for turn in range(4 * REPEATS):
        for run in (ours, plain)[:: (-1) ** turn]:
            results[run], time_taken, multiple = timed(monitor.model, run)
            seconds[run].append(time_taken)
            multiples[run].append(multiple)
    chains, written = results[ours], results[plain][:, -N_TOKENS:].tolist()
    differing = sum(row != [e.token_id for e in c.events] for c, row in zip(chains, written, strict=True))
    afterwards = monitor.score([chain.input_ids for chain in chains]).chains
    gap = max(abs(chain.score - own["score"]) for chain, own in zip(chains, afterwards, strict=True))
    ratios = [own / theirs - 1 for own, theirs in zip(*seconds.values(), strict=True)]
    added = statistics.median(ratios)
    by_passes = statistics.median(multiples[ours]) / statistics.median(multiples[plain]) - 1
    return Line(
        case,
        f"{statistics.median(seconds[ours]):.2f} s",
        f"model.generate: {statistics.median(seconds[plain]):.2f} s",
        f"{added:+.1%} ({min(ratios):+.1%} to {max(ratios):+.1%}); by its own passes {by_passes:+.1%}",
        "+5%",
        added < 0.05,
        f"{agree('responses', differing, 0)}; {agree('the score afterwards', gap, 1e-3)}",
    )


def overhead() -> Iterator[Line]:
    warnings.simplefilter("ignore", FeatureStoreWarning)
    monitor = _monitor()
    chats = [chat_of(f"Write a very long essay about {topic}.") for topic in TOPICS]
    one, four = monitor.watch(chats[:1]).inputs, monitor.watch(chats).inputs

    def plain(inputs: dict[str, Any]) -> Any:
        return monitor.model.generate(**inputs, max_new_tokens=N_TOKENS, do_sample=False)

    def watched(inputs: dict[str, Any]) -> Any:
        with monitor.watch() as watch:
            plain(inputs)
        return watch.chains

    def generated() -> Any:
        list(response := monitor.generate(chats[0], max_new_tokens=N_TOKENS))
        return [response]

    monitor.model.generate(**four, max_new_tokens=4)
    yield _line(f"Monitor.generate, {N_TOKENS} tokens", monitor, generated, lambda: plain(one))
    yield _line("Monitor.watch, one row", monitor, lambda: watched(one), lambda: plain(one))
    yield _line("Monitor.watch, four rows", monitor, lambda: watched(four), lambda: plain(four))
