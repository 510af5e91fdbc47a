"""Scoring finished text. It takes the path that an ingest takes, so the scores are the same."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.checks import unfamiliar_tokens
from featurestore.storage import tables
from ingest.forward.extractor import Extractor
from ingest.layouts.chains import BadRow, Chain
from ingest.layouts.responses import Question
from ingest.monitoring import openings
from ingest.monitoring.continuation import Continuation, Holdback
from ingest.monitoring.inputs import Input
from ingest.monitoring.reading import STOPPED, Reading
from ingest.monitoring.records import ScoredChain, scored_chain
from ingest.monitoring.results import Scored
from ingest.monitoring.shaping import as_trained
from ingest.prompts.plan import check_tokens, locate_chains, noting, portions, remarks_on
from ingest.prompts.read_points import Located
from ingest.prompts.rendering import render
from ingest.prompts.responses import open_ended, settled
from ingest.prompts.settings import Unreadable
from ingest.prompts.token_chains import TokenChain
from ingest.prompts.tokens import decode

_ROWS_AT_ONCE = 4096


def score_input(given: Input, reading: Reading, extractor: Extractor, prompt_tokens: int | None) -> Scored:
    probe, bad = reading.probe, given.bad
    if prompt_tokens and not any(chain.input_ids for chain in given.chains):
        raise InputError("--prompt-tokens is for token ids, and these are not. Leave it out.")
    chains = _chosen(_located(given, reading, prompt_tokens), reading)
    where = f"the tokens where {probe.token_where}" if probe.token_where else "other turns or positions"
    bad += [
        BadRow(c.chain.origin, f"the probe reads {where}, and it has none") for c in chains if not c.points
    ]
    if bad:
        lines = [f"  {row.origin}: {row.reason}" for row in sorted(bad, key=BadRow.place)[:50]]
        raise InputError("\n".join(["This cannot be scored:", *lines]))
    batches = portions(chains, lambda chain: len(chain.points), _ROWS_AT_ONCE)
    scored = [chain for batch in batches for chain in _scored(batch, reading, extractor)]
    notes = [*dict.fromkeys(given.warnings), *remarks_on(chains)]
    notes += reading.warnings(max(len(chain.points) for chain in chains))
    reads_all = probe.scores_chains and probe.prompt["read"] == "every"  # rare tokens are part of any text
    if not reads_all:
        notes += unfamiliar_tokens(probe, [read.token for chain in scored for read in chain.reads])
    return Scored.of(reading, scored, notes)


def _located(given: Input, reading: Reading, prompt_tokens: int | None) -> list[Located]:
    """What cannot be read is added to `given.bad`."""
    settings, tokenizer, texts, located = reading.settings, reading.tokenizer, [], []
    for chain in given.chains:
        with noting(chain, given.bad):
            if not chain.input_ids:
                texts.append(_as_text(chain, given, reading))
            elif chain.spans or settings.token_ids:
                texts.append(chain)
            else:
                located.append(_from_ids(chain, reading, prompt_tokens, given.warnings))
    for portion in locate_chains(texts, settings, tokenizer, reading.template, reading.shape, given.bad):
        located += portion
    order = {chain.id: at for at, chain in enumerate(given.chains)}
    return sorted(located, key=lambda each: order[each.chain.id])


def _as_text(chain: Chain, given: Input, reading: Reading) -> Chain:
    settings, tokenizer = reading.settings, reading.tokenizer
    if settings.chat and not chain.messages and reading.is_rendered(chain.text):
        raise Unreadable(
            "it is already in the chat template, which would be applied twice. Give the messages"
        )
    chain = as_trained(chain, given.layout, reading)
    if isinstance(chain, Question) and chain.response:
        response = settled(chain.response, settings.stop or (), sorted(reading.end_tokens), tokenizer)
        if len(response.text) < len(chain.response.text.rstrip()):
            given.warnings.append(STOPPED)
        return replace(chain, response=response)
    if settings.token_ids and not chain.spans:  # a token that the tokenizer adds is read too
        (tokens,) = open_ended([render(chain, settings, reading.template)], tokenizer)
        return replace(chain, input_ids=tokens.ids.tolist())
    return chain


def _from_ids(chain: Chain, reading: Reading, prompt_tokens: int | None, warnings: list[str]) -> Located:
    """As they are read while they are written. A row of a batch may have padding at both ends."""
    ids, tokenizer = chain.input_ids or [], reading.tokenizer
    if not 0 <= min(ids) <= max(ids) < reading.shape.vocabulary:
        raise Unreadable(
            f"input_ids must be from 0 to {reading.shape.vocabulary - 1}, the model's vocabulary"
        )
    padding = {*reading.end_tokens, tokenizer.pad_token_id} - {None}
    first = next((at for at, token in enumerate(ids) if token not in padding), len(ids))
    if first and ids[first - 1 : first] == tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
        first -= 1
    if not first < (prompt_tokens or len(ids)) <= len(ids):
        raise Unreadable(
            f"it has {len(ids)} token ids, of which {first} are padding. Check them and --prompt-tokens"
        )
    opening = openings.from_ids(ids[first:], prompt_tokens and prompt_tokens - first, reading)
    text, holdback = Continuation(opening, reading, chain), Holdback(opening, reading, padding)
    reply = [piece for token in ids[first + len(opening.tokens.ids) :] for piece in holdback.add(token)]
    for piece in reply + holdback.rest():
        text.append(*piece)
    if holdback.is_stopped:
        warnings.append(STOPPED)
    check_tokens(text.tokens.ids, reading.shape)
    return text.located()


def _chosen(chains: list[Located], reading: Reading) -> list[Located]:
    """With only the read points that the probe's choice of tokens keeps."""
    choice = reading.probe.token_choice
    points = [(chain, point) for chain in chains for point in chain.points]
    if not (choice.where and points):
        return chains
    names = ("token_start", "token_index", "char_start", "char_end", "step", "position")
    columns: dict[str, Any] = {
        **{name: [getattr(point, name) for _, point in points] for name in names},
        "token": [decode(reading.tokenizer, int(c.tokens.ids[point.token_index])) for c, point in points],
        "chain_id": [located.chain.id for located, _ in points],
        "row": range(len(points)),
        "extra": [
            json.dumps(
                {"role": p.role, "turn_role": p.role, "reasoning": p.reasoning, "turn_reasoning": p.reasoning}
            )
            for _, p in points
        ],
    }
    kept = iter(choice.mask(tables.conform(columns, tables.EXAMPLES, len(points))))
    return [chain._replace(points=[point for point in chain.points if next(kept)]) for chain in chains]


def _scored(chains: list[Located], reading: Reading, extractor: Extractor) -> Iterator[ScoredChain]:
    edges = np.cumsum([0, *(len(chain.points) for chain in chains)])
    items = [
        TokenChain(
            chain.tokens.ids,
            np.array([point.token_start for point in chain.points]),
            np.array([point.token_index for point in chain.points]),
            first + np.arange(len(chain.points)),
        )
        for chain, first in zip(chains, edges, strict=False)
    ]
    states = np.empty((edges[-1], 1, reading.shape.width), dtype=np.float32)
    extractor.run(items, states)
    for chain, item in zip(chains, items, strict=True):
        yield scored_chain(chain, states[item.rows, 0], reading)
