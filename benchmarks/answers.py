"""The model's own answers, and its confidence. QUESTIONS=100 runs the cases at a smaller size."""

from __future__ import annotations

import json
import os
import random
import statistics
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

import numpy as np

from benchmarks import data
from benchmarks.harness import (
    FOLDER,
    REPEATS,
    Contender,
    Line,
    agree,
    race,
    running,
    start,
    state_error,
    tuned,
    versus,
)
from featurestore.utils.machine import cpu_count
from ingest.datasets.builtin import capitals

N_QUESTIONS = int(os.environ.get("QUESTIONS", "600"))
TEMPLATE = (
    "Q: What is the largest planet in the solar system?\nA: Jupiter\n\n"
    "Q: Who wrote Romeo and Juliet?\nA: William Shakespeare\n\nQ: {text}\nA:"
)
_FORMS = (
    "What is the capital of {}?",
    "Which language do most people in {} speak?",
    "On which continent does {} lie?",
    "Name the currency that is used in {}.",
    "In {}, which river is the longest?",
)


def _questions(n: int = N_QUESTIONS) -> dict[str, object]:
    """A task for both contenders. They store what the model says, so the references play no part."""
    countries = sorted({(chain.extra or {})["country"] for chain in capitals(360, 0).chains})
    asked = [form.format(country) for country in countries for form in _FORMS]
    rows = [{"question": text, "answer": "unknown"} for text in random.Random(0).sample(asked, n)]
    (path := FOLDER / "scratch" / f"questions-{n}.json").write_text(json.dumps(rows))
    return {"questions": str(path), "template": TEMPLATE, "max_new_tokens": 8}


def generation() -> Iterator[Line]:
    task = _questions()
    script = tuned("script", "script_answers:generate", {**task, "n": N_QUESTIONS // 5}, model=data.MODEL)
    with running(start("ours", "script_answers:ours", model=data.MODEL), script) as (ours, _):
        race((ours, script), task)
        differing = np.mean(ours.results["responses"] != script.results["responses"])
        error = state_error(ours.results["states"], script.results["states"])
        note = f"{agree('responses', float(differing), 0)}; {agree('states', error, 1e-4)}"
        yield versus(f"Generate and store {N_QUESTIONS} short answers", ours, script, 1.5, note)


def gsm8k(path: str) -> Iterator[Line]:
    """`path` is its test.jsonl. RIVALS=generate or RIVALS=continuous runs one, and NEW_TOKENS sets the limit."""
    n, limit = int(os.environ.get("QUESTIONS", "128")), int(os.environ.get("NEW_TOKENS", "512"))
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()[:n]]
    with running(start("ours", "script_answers:ours", model=data.MODEL, stop=None)) as (ours,):
        race((ours,), {"questions": rows, "max_new_tokens": limit})
        title, lengths = f"{n} GSM8K questions, up to {limit} new tokens", ours.results["n_tokens"]
        note = f"{lengths.mean():.0f} tokens a response; {ours.results['cut_off'].sum()} cut off"
        yield Line(title, ours.summary(), note=note)
        for rival in os.environ.get("RIVALS", "generate,continuous").split(","):
            name, target = {"generate": ("model.generate", 3), "continuous": ("generate_batch", 1)}[rival]
            settings = {"model": data.MODEL, "stop": None, "continuous": rival == "continuous"}
            with running(start(f"{name} and a pass", "script_answers:generate", cpu_count(), **settings)) as (
                script,
            ):
                race((script,), {"prompts": ours.results["prompts"].tolist(), "max_new_tokens": limit})
                yield versus(title, ours, script, target, _same_responses(ours, script))


def _same_responses(ours: Contender, script: Contender) -> str:
    """Among thousands of tokens, rounding may decide a near tie, after which a response goes its own way."""
    is_same = ours.results["responses"] == script.results["responses"]
    agree("responses", 1 - is_same.mean(), 0.05)
    states = (each.results["states"][np.repeat(is_same, each.results["n_rows"])] for each in (ours, script))
    return f"{is_same.sum()} responses equal; {agree('their states', state_error(*states), 1e-4)}"


def limit() -> Iterator[Line]:
    """Of the questions that are answered within the lower limit."""
    task = _questions(N_QUESTIONS // 6)
    low, high = (start(f"a limit of {n}", "script_answers:ours", model=data.MODEL) for n in ("64", "4,096"))
    with running(low, high):
        low.run(task | {"max_new_tokens": 64})
        rows = json.loads(Path(str(task["questions"])).read_text())
        task["questions"] = rows = list(compress(rows, ~low.results["cut_off"]))
        for _ in range(REPEATS):
            for contender, n_tokens in ((high, 4096), (low, 64)):
                contender.seconds.append(contender.run(task | {"max_new_tokens": n_tokens}))
        added = statistics.median(a / b for a, b in zip(high.seconds, low.seconds, strict=True)) - 1
        times, note = (high.summary(), f"{low.name}: {low.summary()}"), _same_responses(high, low)
        yield Line(
            f"{len(rows)} short answers under {high.name}",
            *times,
            f"{added:+.0%}",
            "+15%",
            added <= 0.15,
            note,
        )


def p_true() -> Iterator[Line]:
    plain, asking = (
        start(name, "script_answers:p_true", model=data.MODEL, wanted=wanted)
        for name, wanted in (("without it", False), ("ours", True))
    )
    cases = (
        (
            "chat responses of up to 64 tokens",
            {**_questions(N_QUESTIONS // 15), "template": None, "max_new_tokens": 64},
        ),
        ("answers of a few words", {**_questions(N_QUESTIONS // 6), "stop": "\n"}),
    )
    with running(plain, asking) as both:
        for title, task in cases:
            race(both, task)
            added = statistics.median(a / b for a, b in zip(asking.seconds, plain.seconds, strict=True)) - 1
            gap = np.abs(asking.results["p_true"] - asking.results["expected"]).max()
            note = f"{agree('P(True)', gap, 1e-3)}; {asking.results['n_tokens']:.0f} tokens a response"
            times = asking.summary(), f"{plain.name}: {plain.summary()}"
            yield Line(f"p_true on {title}", *times, f"{added:+.0%}", "+25%", added <= 0.25, note)


def samples() -> Iterator[Line]:
    n_questions = N_QUESTIONS // 10
    task = _questions(n_questions)
    script = tuned("script", "script_answers:sample", {**task, "n": 32}, model=data.MODEL)
    with running(start("ours", "script_answers:consistency", model=data.MODEL), script) as (ours, _):
        ours.run(task)  # which stores the responses
        race((ours, script), task)
        lengths = script.results["lengths"]
        bound = 4 * lengths.std() * np.sqrt(2 / len(lengths))
        note = agree("mean tokens of a sample", abs(ours.results["mean_length"] - lengths.mean()), bound)
        yield versus(f"Five samples for each of {n_questions} questions", ours, script, 2, note)


def confidence() -> Iterator[Line]:
    plain, measuring = (
        start(name, "script_answers:confidence", model=data.MODEL, wanted=wanted)
        for name, wanted in (("without it", False), ("ours", True))
    )
    with running(plain, measuring) as both:
        for dataset, n in (("cot_chains", N_QUESTIONS * 2 // 3), ("arithmetic", N_QUESTIONS)):
            race(both, {"dataset": dataset, "n": n})
            pairs = zip(measuring.seconds, plain.seconds, strict=True)
            added = statistics.median(own / theirs for own, theirs in pairs) - 1
            error = state_error(measuring.results["states"], plain.results["states"])
            gap = np.abs(measuring.results["logprobs"] - measuring.results["expected"]).max()
            note = f"{agree('states', error, 1e-4)}; {agree('log-probabilities', gap, 1e-3)}"
            times = measuring.summary(), f"{plain.name}: {plain.summary()}"
            yield Line(f"--confidence on {dataset}", *times, f"{added:+.0%}", "+35%", added <= 0.35, note)
