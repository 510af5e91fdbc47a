"""A scored chain as frozen records, and how they are made from its states."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from featurestore.errors import NotFiniteError
from ingest.monitoring.reader import ProbeReader
from ingest.prompts.read_points import Located
from ingest.prompts.settings import Part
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


def finite(states: Any) -> Any:
    if not np.isfinite(states).all():
        raise NotFiniteError(
            "The model's states for this text are NaN or infinite. Check its weights and dtype."
        )
    return states


def point_rows(located: Located, reader: ProbeReader) -> list[dict[str, Any]]:
    """Each read point's fields, under the names that they have in a store."""
    chain, _, tokens, points = located
    texts = (decode(reader.tokenizer, int(tokens.ids[point.token_index])) for point in points)
    return [
        {**point._asdict(), "token": text, "chain_id": chain.id}
        for point, text in zip(points, texts, strict=True)
    ]


def scored_chain(located: Located, states: Any, reader: ProbeReader) -> ScoredChain:
    """From the (read points, width) states."""
    (chain, prompt, tokens, points), probe = located, reader.probe
    passages = list(_passages(located, reader.rule))
    if not points:
        return ScoredChain(
            chain.id, prompt.text, None, None, None if reader.overridden else False, None, passages, []
        )
    weights = so_far = [None] * len(points)
    if probe.task == "binary":
        trace = probe.trace(finite(states))
        *verdicts, whole = _verdicts(np.append(trace.token_scores, trace.score), reader)
        so_far = trace.so_far.tolist()
        if probe.scores_chains:
            weights = trace.weights.tolist()
            verdicts = [verdict | {"probability": None, "flagged": whole["flagged"]} for verdict in verdicts]
    else:  # unless the probe pools, a chain has the scores of its last read point
        of_rows = probe.scorer.rows(probe.scorer.checked(finite(states)))
        *verdicts, whole = _verdicts(np.vstack([of_rows, probe.running().push(states)[-1]]), reader)
    reads = [
        ScoredRead(
            point.step,
            decode(reader.tokenizer, int(tokens.ids[point.token_index])),
            point.char_start,
            point.char_end,
            point.token_index,
            point.role,
            **verdict,
            weight=weight,
            so_far=running,
        )
        for point, verdict, weight, running in zip(points, verdicts, weights, so_far, strict=True)
    ]
    return ScoredChain(chain.id, prompt.text, **whole, passages=passages, reads=reads)


def chain_verdict(states: Any, reader: ProbeReader) -> dict[str, Any]:
    """Of `scored_chain`, only the chain's own `score`, `probability`, `flagged` and any `predicted`."""
    (verdict,) = _verdicts(reader.probe.running().push(states)[-1:], reader)
    return {name: value for name, value in verdict.items() if value is not None or name != "predicted"}


def _verdicts(scores: Any, reader: ProbeReader) -> list[dict[str, Any]]:
    """Each score, with what the probe makes of it."""
    probe = reader.probe
    probability = flagged = predicted = np.full(len(scores), None)
    if probe.task != "binary":
        flagged, predicted = np.full(len(scores), False), probe.prediction_of(scores)
        if probe.task == "classes" and not reader.overridden:
            probability = probe.probability(scores).max(axis=-1)
    elif reader.threshold is not None:
        probability, flagged = probe.probability(scores), scores > reader.threshold
    rows = zip(*(column.tolist() for column in (scores, probability, flagged, predicted)), strict=True)
    return [dict(zip(("score", "probability", "flagged", "predicted"), row, strict=True)) for row in rows]


def _passages(located: Located, rule: str) -> Iterator[Passage]:
    """The text, without a chat template's own, cut where its role changes or its scoring begins or ends."""
    prompt, text = located.prompt, located.prompt.text
    is_scored = np.zeros(len(text), dtype=bool)  # whether a read point stands for the character
    for point in located.points:
        start = 0 if rule == "last" else point.char_start
        if point.position == "response" and rule == "span" and prompt.regions:
            start = prompt.regions[-1][0]
        elif rule in ("span", "step-end") and not prompt.parts and point.position != "prompt":
            start = text.rfind("\n", 0, start) + 1
        is_scored[start : point.char_end] = True
    for part in prompt.parts or [Part(0, len(text), None, False)]:
        visible = (at for at in range(part.start, part.end) if not text[at].isspace())
        for scored, run in groupby(visible, is_scored.item):
            places = list(run)
            yield Passage(places[0], places[-1] + 1, part.role, part.is_reasoning, scored)
