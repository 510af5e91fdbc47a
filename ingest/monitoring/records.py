"""A scored chain as frozen records, and how they are made from its states."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from featurestore.errors import NotFiniteError
from ingest.monitoring.reading import Reading
from ingest.prompts.read_points import Located
from ingest.prompts.settings import Part, trimmed
from ingest.prompts.tokens import decode

Prediction = str | float | list[float] | None


class _Record:
    def __getitem__(self, name: str) -> Any:
        """A field by its name, as in the JSON."""
        return vars(self)[name]


@dataclass(frozen=True)
class ScoredRead(_Record):
    """One read point. `char_start` and `char_end` are in code points of the prompt.

    `score` is its own, and `so_far` the chain's, had it ended here. If the probe scores chains, `weight` is its
    share in the chain's score, `flagged` is the chain's, and `probability` is None.
    """

    step: int | None
    token: str
    char_start: int
    char_end: int
    token_index: int
    role: str | None
    score: float | list[float]
    probability: float | None
    flagged: bool | None
    weight: float | None
    so_far: float | None
    predicted: Prediction


@dataclass(frozen=True)
class Passage(_Record):
    """A range of the prompt that has one role, and is `scored` throughout or not at all."""

    char_start: int
    char_end: int
    role: str | None
    reasoning: bool
    scored: bool


@dataclass(frozen=True)
class ScoredChain(_Record):
    """One text. `prompt` is what the model saw, and `passages` cover that apart from a chat template's own text."""

    chain_id: str
    prompt: str
    score: float | list[float] | None
    probability: float | None
    flagged: bool | None
    predicted: Prediction
    passages: list[Passage]
    reads: list[ScoredRead]


def check_finite(states: Any) -> None:
    if not np.isfinite(states).all():
        raise NotFiniteError(
            "The model's states for this text are NaN or infinite. Check its weights and dtype."
        )


def scored_chain(located: Located, states: Any, reading: Reading) -> ScoredChain:
    """From the (read points, width) states."""
    check_finite(states)
    (chain, prompt, tokens, points), probe = located, reading.probe
    passages = list(_passages(located, reading.rule))
    if not points:
        flagged = None if reading.changes else False
        return ScoredChain(chain.id, prompt.text, None, None, flagged, None, passages, [])
    weights = so_far = [None] * len(points)
    is_weighted = probe.task == "binary" and probe.scores_chains
    if probe.task == "binary":
        trace = probe.trace(states)
        scores, so_far = np.append(trace.token_scores, trace.score), trace.so_far.tolist()
        weights = trace.weights.tolist() if is_weighted else weights
    else:  # unless the probe pools, a chain has the scores of its last read point
        scores = np.vstack(
            [probe.scorer.rows(probe.scorer.checked(states)), probe.running().push(states)[-1]]
        )
    *verdicts, whole = _verdicts(scores, reading)
    shared: dict[str, Any] = {"probability": None, "flagged": whole["flagged"]} if is_weighted else {}
    reads = [
        ScoredRead(
            point.step,
            decode(reading.tokenizer, int(tokens.ids[point.token_index])),
            point.char_start,
            point.char_end,
            point.token_index,
            point.role,
            **(verdict | shared),
            weight=weight,
            so_far=running,
        )
        for point, verdict, weight, running in zip(points, verdicts, weights, so_far, strict=True)
    ]
    return ScoredChain(chain.id, prompt.text, **whole, passages=passages, reads=reads)


def _verdicts(scores: Any, reading: Reading) -> list[dict[str, Any]]:
    """Each score, with what the probe makes of it."""
    probe = reading.probe
    probability: Any = np.full(len(scores), None)
    flagged = predicted = probability
    if probe.task != "binary":
        flagged, predicted = np.full(len(scores), False), probe.prediction_of(scores)
        if probe.task == "classes" and not reading.changes:
            probability = probe.probability(scores).max(axis=-1)
    elif reading.threshold is not None:
        probability, flagged = probe.probability(scores), scores > reading.threshold
    rows = zip(*(column.tolist() for column in (scores, probability, flagged, predicted)), strict=True)
    return [dict(zip(("score", "probability", "flagged", "predicted"), row, strict=True)) for row in rows]


def _judged(located: Located, rule: str) -> list[int]:
    """The edges of the runs of characters that the read points stand for, in order."""
    prompt, bounds = located.prompt, []
    for point in located.points:
        start = point.char_start
        if rule == "last":
            start = 0
        elif point.position == "response" and rule == "span" and prompt.regions:
            start = prompt.regions[-1][0]
        elif rule in ("span", "step-end") and not prompt.parts and point.position != "prompt":
            start = prompt.text.rfind("\n", 0, start) + 1
        bounds.append((start, point.char_end))
    edges: list[int] = []
    for start, end in sorted(bounds):
        if edges and not prompt.text[edges[-1] : start].strip():
            edges[-1] = max(edges[-1], end)
        else:
            edges += [start, end]
    return edges


def _passages(located: Located, rule: str) -> Iterator[Passage]:
    """The text, without a chat template's own, cut where its role changes or its scoring begins or ends."""
    text, edges = located.prompt.text, _judged(located, rule)
    for part in located.prompt.parts or [Part(0, len(text), None, False)]:
        cuts = [part.start, *(edge for edge in edges if part.start < edge < part.end), part.end]
        for start, stop in pairwise(cuts):
            first, end = trimmed(text, start, stop)
            if first < end:
                yield Passage(first, end, part.role, part.is_reasoning, bisect_right(edges, start) % 2 == 1)
