"""The two shapes that built-in datasets take: statements, and chains of steps with an answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import Chain, Source, Span

INSTRUCTION = "Finish the statement by writing only a period."


class Step(NamedTuple):
    lead: str  # the line up to the stated result
    result: str
    label: int | None
    extra: dict[str, Any]


def statements(name: str, rows: Sequence[tuple[str, int, str | None, dict[str, Any]]]) -> Source:
    """From text, label, group and other fields."""
    chains = [
        Chain(
            str(i),
            group or text_hash(text),
            text,
            label=label,
            format=name,
            extra=extra,
            origin=f"{name} {i}",
        )
        for i, (text, label, group, extra) in enumerate(rows)
    ]
    return Source(name, "statements", chains, "error", template=INSTRUCTION + "\n{text}")


def step_chain(name: str, number: int, question: str, steps: Sequence[Step]) -> Chain:
    """One line a step, then an `Answer:` line that repeats the last result and its label."""
    answer = steps[-1]._replace(lead="Answer: ", extra={})
    positions = ["intermediate"] * (len(steps) - 1) + ["final", "answer"]
    text, spans = question, []
    for index, (step, position) in enumerate(zip([*steps, answer], positions, strict=True), start=1):
        text += f"\n{step.lead}{step.result}"
        spans.append(
            Span(len(text) - len(step.result), len(text), step.label, index, position, extra=step.extra)
        )
    return Chain(
        str(number),
        text_hash(text),
        text,
        spans,
        format=name,
        reply_start=len(question) + 1,
        origin=f"{name} {number}",
    )
