"""The OpenAI API: what probes add to a completion, and what concurrent requests gain. TOKENS=16 makes it smaller.

The servers are real, and run in this process on one copy of the weights, so that they can alternate as in `live`.
"""

from __future__ import annotations

import socket
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import analyses
import featurestore
import ingest
from benchmarks import data
from benchmarks.harness import FOLDER, REPEATS, Line, agree
from benchmarks.live import N_TOKENS, TOPICS, chat_of, timed

_CHATS = [
    chat_of(f"Write a very long {form} about {topic}.") for form in ("essay", "story") for topic in TOPICS
]
_PROBES = {"multimax": {"probe": "multimax"}, "mean": {"pool": "mean"}, "attention": {"probe": "attention"}}


def _store(name: str, probes: dict[str, dict[str, str]]) -> Any:
    """The probes flag nothing, so that every reply is written in full. What they have learnt plays no part."""
    rows = [
        {"messages": [*chat_of(f"Is {n} even?"), {"role": "assistant", "content": "Yes."}], "label": n % 2}
        for n in range(20)
    ]
    options = {"read": "every", "roles": "user,assistant", "layers": "10-12", "dtype": "float32"}
    ingest.run(rows, name="chats", store=FOLDER / "scratch" / name, model=data.MODEL, **options)
    store = featurestore.open(FOLDER / "scratch" / name)
    for layer, (probe, family) in enumerate(probes.items(), start=10):
        fitted = analyses.fit_probe(store, probe, train="chats", layer=layer, bootstrap=0, **family)
        store.probes.add(fitted.model_copy(update={"threshold": 1e9, "live_threshold": 1e9}), replace=True)
    return store


@contextmanager
def _asking(store: Any, stop_on_flag: bool = False) -> Iterator[Callable[[Any], Any]]:
    """A function that asks a new server of the store for one completion."""
    # Imported here, since the GPU benchmark runs where there are no server libraries.
    import openai
    import uvicorn

    from server.app import create_app

    app = create_app(store.location, with_model=True, stop_on_flag=stop_on_flag)
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
    with socket.socket(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
        (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
        client = openai.OpenAI(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1",
            api_key="none",
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        create = partial(client.chat.completions.create, model=data.MODEL, temperature=0)
        try:
            create(messages=_CHATS[0], max_tokens=2)  # which loads the model
            yield lambda chat: create(messages=chat, max_tokens=N_TOKENS)
        finally:
            server.should_exit = True
            thread.join()


def _text(completion: Any) -> str:
    return completion.choices[0].message.content


def _overhead(case: str, monitor: Any, ours: Callable[[Any], Any], bare: Callable[[Any], Any]) -> Line:
    runs: dict[Any, list[tuple[Any, float, float]]] = {ours: [], bare: []}
    for turn in range(4 * REPEATS):
        for ask in (ours, bare)[:: (-1) ** turn]:
            runs[ask].append(timed(monitor.model, partial(ask, _CHATS[0])))
    (replies, seconds, multiples), (bare_replies, bare_seconds, bare_multiples) = (
        zip(*runs[ask], strict=True) for ask in (ours, bare)
    )
    ratios = [with_probes / without - 1 for with_probes, without in zip(seconds, bare_seconds, strict=True)]
    added, by_passes = (
        statistics.median(ratios),
        statistics.median(multiples) / statistics.median(bare_multiples),
    )
    finished = monitor.score([*_CHATS[0], {"role": "assistant", "content": _text(replies[0])}]).chains[0]
    gap = abs(replies[0].choices[0].probes[monitor.probe.name]["score"] - finished.score)
    return Line(
        case,
        f"{statistics.median(seconds):.2f} s",
        f"no probes: {statistics.median(bare_seconds):.2f} s",
        f"{added:+.1%} ({min(ratios):+.1%} to {max(ratios):+.1%}); by its own passes {by_passes - 1:+.1%}",
        "+5%",
        added < 0.05,
        f"{agree('replies', _text(replies[0]) != _text(bare_replies[0]), 0)}; {agree('the score', gap, 1e-3)}",
    )


def _concurrency(case: str, ask: Callable[[Any], Any]) -> Line:
    rates: dict[int, list[float]] = {1: [], len(_CHATS): []}
    first_texts = set()
    with ThreadPoolExecutor(len(_CHATS)) as callers:
        for count in [*rates] * REPEATS:
            began = time.perf_counter()
            replies = list(callers.map(ask, _CHATS[:count]))
            rates[count].append(
                sum(r.usage.completion_tokens for r in replies) / (time.perf_counter() - began)
            )
            first_texts.add(_text(replies[0]))
    alone, together = map(statistics.median, rates.values())
    return Line(
        case,
        f"{together:.0f} tokens/s",
        f"one request: {alone:.0f} tokens/s",
        f"{together / alone:.1f}×",
        "3×",
        together >= 3 * alone,
        agree("replies", len(first_texts) - 1, 0),
    )


def completions() -> Iterator[Line]:
    warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
    bare_store, store = _store("bare", {}), _store("probed", _PROBES)
    monitor = ingest.Monitor("multimax", store=store)
    reprompted = _store("reprompted", {})
    prompt = monitor.probe.prompt | {
        "kind": "responses",
        "roles": None,
        "instruction": "\n\nMark the answer.",
    }
    reprompted.probes.add(monitor.probe.model_copy(update={"prompt": prompt}), replace=True)
    with ExitStack() as stack:
        bare, scoring, stopping = map(
            stack.enter_context, (_asking(bare_store), _asking(store), _asking(store, True))
        )
        yield _overhead(f"A completion of {N_TOKENS} tokens, three probes", monitor, scoring, bare)
        yield _overhead("The same with --stop-on-flag", monitor, stopping, bare)
        yield _overhead(
            "One probe with a prompt of its own, so another pass",
            ingest.Monitor("multimax", store=reprompted),
            stack.enter_context(_asking(reprompted)),
            bare,
        )
        yield _concurrency("Eight concurrent completions, three probes", scoring)
        yield _concurrency("Eight with --stop-on-flag", stopping)
