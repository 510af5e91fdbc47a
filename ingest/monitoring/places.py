"""A chain with the places where a probe reads it, and what their states make of it."""

from __future__ import annotations

import json
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress, pairwise
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import NotFiniteError
from featurestore.probes import SavedProbe
from featurestore.probes.saved import flagging
from featurestore.probes.token_choice import TokenChoice
from featurestore.storage import tables
from ingest.prompts.settings import Part, Prompt, trimmed
from ingest.prompts.tokens import Read, Tokens, decode


class Place(NamedTuple):
    """A read point, under the names of the catalog. Its state is the mean from `token_start` to `token_index`."""

    token: str
    token_start: int
    token_index: int
    char_start: int
    char_end: int
    step: int | None
    position: str | None
    role: str | None
    reasoning: bool


@dataclass(frozen=True)
class Placed:
    id: str
    origin: str
    prompt: Prompt
    ids: Sequence[int]
    places: list[Place]


def places_of(
    prompt: Prompt, tokens: Tokens, reads: Sequence[Read], rule: str, tokenizer: Any
) -> list[Place]:
    places = []
    for read in reads:
        span, part = read.span, prompt.part_at(read.char_end)
        step, position = (span.step, span.position) if span else (None, "last" if rule == "last" else None)
        turn = (part.role, part.is_reasoning) if part else (None, False)
        places.append(
            Place(decode(tokenizer, int(tokens.ids[read.token_index])), *read[:4], step, position, *turn)
        )
    return places


def chosen(chains: list[Placed], choice: TokenChoice) -> list[Placed]:
    """With only the places that the probe's choice of tokens keeps."""
    places = [place for chain in chains for place in chain.places]
    if not (choice.where and places):
        return chains
    columns: dict[str, Any] = {
        name: [getattr(place, name) for place in places] for name in Place._fields[:-2]
    }
    columns["extra"] = [
        json.dumps(
            {lead + name: getattr(p, name) for lead in ("", "turn_") for name in ("role", "reasoning")}
        )
        for p in places
    ]
    columns["chain_id"] = [chain.id for chain in chains for _ in chain.places]
    kept = choice.mask(tables.conform({**columns, "row": range(len(places))}, tables.EXAMPLES, len(places)))
    masks = np.split(kept, np.cumsum([len(chain.places) for chain in chains[:-1]], dtype=int))
    return [replace(c, places=list(compress(c.places, mask))) for c, mask in zip(chains, masks, strict=True)]


def check_finite(states: Any) -> None:
    if not np.isfinite(states).all():
        raise NotFiniteError(
            "The model's states for this text are NaN or infinite. Check its weights and dtype."
        )


Figures = tuple[dict[str, Any], list[dict[str, Any]]]  # of a chain, and of each of its read points


def _flags(probe: SavedProbe, states: Any) -> Figures:
    threshold = flagging(probe).threshold
    score, figures = None, list[dict[str, Any]]()
    if len(states) and probe.scores_chains:
        trace = probe.trace(states)
        score = trace.score
        shared = {"probability": None, "flagged": score > threshold}
        columns = (trace.token_scores.tolist(), trace.weights.tolist(), trace.so_far.tolist())
        figures = [{"score": z, **shared, "weight": w, "so_far": s} for z, w, s in zip(*columns, strict=True)]
    elif len(states):
        scores = probe.score(states)
        score = float(scores.max())
        columns = (
            scores.tolist(),
            probe.probability(scores).tolist(),
            np.maximum.accumulate(scores).tolist(),
        )
        figures = [
            {"score": z, "probability": p, "flagged": z > threshold, "weight": None, "so_far": s}
            for z, p, s in zip(*columns, strict=True)
        ]
    probability = None if score is None else float(probe.probability(np.array(score)))
    return {
        "score": score,
        "probability": probability,
        "flagged": score is not None and score > threshold,
    }, figures


def _predictions(probe: SavedProbe, states: Any) -> Figures:
    """Of classes or numbers. Unless the probe pools, a chain has those of its last read point."""

    def figures(scores: Any) -> dict[str, Any]:
        found = {"score": None, "predicted": None, "probability": None, "flagged": False}
        if scores is None:
            return found
        own = {"score": scores.tolist(), "predicted": probe.prediction_of(scores).tolist()}
        return (
            found
            | own
            | ({"probability": float(probe.probability(scores).max())} if probe.task == "classes" else {})
        )

    alone = probe.scorer.rows(probe.scorer.checked(states)) if len(states) else ()
    reads = [figures(own) | {"weight": None, "so_far": None} for own in alone]
    return figures(probe.running().push(states)[-1] if len(states) else None), reads


def scored_chain(probe: SavedProbe, chain: Placed, states: Any, rule: str) -> dict[str, Any]:
    """One of `Scored.chains`, from the (places, width) states."""
    check_finite(states)
    whole, figures = (_flags if probe.task == "binary" else _predictions)(probe, states)
    shown = ("step", "token", "char_start", "char_end", "token_index", "role")
    return {
        "chain_id": chain.id,
        "prompt": chain.prompt.text,
        **whole,
        "passages": list(_passages(chain, rule)),
        "reads": [
            {**{name: getattr(place, name) for name in shown}, **own}
            for place, own in zip(chain.places, figures, strict=True)
        ],
    }


def _judged(chain: Placed, rule: str) -> list[list[int]]:
    """The runs of characters that the read points stand for, in order and apart."""
    prompt, bounds = chain.prompt, []
    for place in chain.places:
        start = place.char_start
        if rule == "last":
            start = 0
        elif place.position == "response" and rule == "span" and prompt.regions:
            start = prompt.regions[-1][0]
        elif rule in ("span", "step-end") and not prompt.parts and place.position != "prompt":
            start = prompt.text.rfind("\n", 0, start) + 1
        bounds.append((start, place.char_end))
    runs: list[list[int]] = []
    for start, end in sorted(bounds):
        if runs and not prompt.text[runs[-1][1] : start].strip():
            runs[-1][1] = max(runs[-1][1], end)
        else:
            runs.append([start, end])
    return runs


def _passages(chain: Placed, rule: str) -> Iterator[dict[str, Any]]:
    """The text, without a chat template's own, cut where its role changes or its scoring begins or ends."""
    text, edges = chain.prompt.text, [edge for run in _judged(chain, rule) for edge in run]
    for part in chain.prompt.parts or [Part(0, len(text), "", False)]:
        cuts = [part.start, *(edge for edge in edges if part.start < edge < part.end), part.end]
        for start, stop in pairwise(cuts):
            first, end = trimmed(text, start, stop)
            if first < end:
                turn = {"role": part.role or None, "reasoning": part.is_reasoning}
                yield {
                    "char_start": first,
                    "char_end": end,
                    **turn,
                    "scored": bisect_right(edges, start) % 2 == 1,
                }
