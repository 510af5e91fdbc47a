"""Scoring finished text. It takes the path that an ingest takes, so the scores are the same."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.checks import unfamiliar_tokens
from ingest.forward.extractor import Extractor
from ingest.layouts.chains import BadRow, Chain, Source
from ingest.layouts.responses import Question
from ingest.monitoring import openings
from ingest.monitoring.continuation import Continuation
from ingest.monitoring.places import Placed, chosen, places_of, scored_chain
from ingest.monitoring.reading import Reading
from ingest.prompts.plan import check_tokens, locate_chains
from ingest.prompts.settings import Remarks, Unreadable
from ingest.prompts.token_chains import TokenChain
from ingest.scored import Scored

_ROWS_AT_ONCE = 4096
_CHAINS_AT_ONCE = 512


def score_source(source: Source, reading: Reading, extractor: Extractor, prompt_tokens: int | None) -> Scored:
    probe, bad = reading.probe, list(source.bad)
    if reason := probe.token_choice.why_not():
        raise InputError(reason)
    if prompt_tokens and not any(chain.input_ids for chain in source.chains):
        raise InputError("--prompt-tokens is for token ids, and these are not. Leave it out.")
    order = {chain.id: at for at, chain in enumerate(source.chains)}
    chains = sorted(_placed(source, reading, prompt_tokens, bad), key=lambda chain: order[chain.id])
    chains = chosen(chains, probe.token_choice)
    where = f"the tokens where {probe.token_where}" if probe.token_where else "other turns or positions"
    bad += [BadRow(c.origin, f"the probe reads {where}, and it has none") for c in chains if not c.places]
    if bad:
        raise InputError(
            "\n".join(["This cannot be scored:", *(f"  {r.origin}: {r.reason}" for r in bad[:50])])
        )
    found = [
        scored_chain(probe, chain, states, reading.rule)
        for some in _portions(chains)
        for chain, states in zip(some, _states(some, extractor, reading.shape.width), strict=True)
    ]
    remarks = Remarks()
    for chain in chains:
        remarks.add(chain.prompt, chain.origin)
    notes = source.warnings + reading.warnings(any(chain.messages for chain in source.chains))
    notes += remarks.warnings() + reading.length_warnings([len(chain.places) for chain in chains])
    if not (
        probe.scores_chains and reading.trained.read == "every"
    ):  # there, rare tokens are part of any text
        notes += unfamiliar_tokens(probe, [place.token for chain in chains for place in chain.places])
    return Scored.of(probe, found, notes)


def _placed(
    source: Source, reading: Reading, prompt_tokens: int | None, bad: list[BadRow]
) -> Iterator[Placed]:
    trained, tokenizer = reading.trained, reading.tokenizer
    # A probe of single rows may have been fitted on a column of ids without recording it, and reads one as given.
    is_reply = source.kind == "responses" or reading.probe.scores_chains or trained.chat or trained.template
    follows_ids = (is_reply or prompt_tokens) and not trained.token_ids
    texts = []
    for chain in source.chains:
        if not (follows_ids and chain.input_ids and not chain.spans):
            texts.append(
                replace(chain, positions=reading.positions) if isinstance(chain, Question) else chain
            )
            continue
        try:
            yield _from_ids(chain, reading, prompt_tokens)
        except Unreadable as reason:
            bad.append(BadRow(chain.origin, str(reason)))
    for start in range(0, len(texts), _CHAINS_AT_ONCE):
        settings = reading.settings(source.kind, any(chain.messages for chain in texts))
        some, template = texts[start : start + _CHAINS_AT_ONCE], reading.template(settings)
        for chain, prompt, tokens, reads in locate_chains(
            some, settings, tokenizer, template, reading.shape, bad
        ):
            places = places_of(prompt, tokens, reads, reading.rule, tokenizer)
            if isinstance(chain, Question):
                places = [place for place in places if place.position in chain.positions]
            yield Placed(chain.id, chain.origin, prompt, tokens.ids.tolist(), places)


def _from_ids(chain: Chain, reading: Reading, prompt_tokens: int | None) -> Placed:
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
    ids = ids[first:]
    opening = openings.from_ids(ids, prompt_tokens and prompt_tokens - first, reading)
    text = Continuation(opening, reading, padding)
    for token in ids[len(opening.tokens.ids) :]:
        text.add(token)
    text.end()
    check_tokens(np.array(text.ids, dtype=np.int32), reading.shape)
    return text.placed(chain.id, chain.origin)


def _portions(chains: list[Placed]) -> Iterator[list[Placed]]:
    start = rows = 0
    for stop, chain in enumerate(chains, start=1):
        rows += len(chain.places)
        if rows >= _ROWS_AT_ONCE or stop == len(chains):
            yield chains[start:stop]
            start, rows = stop, 0


def _states(chains: list[Placed], extractor: Extractor, width: int) -> list[np.ndarray]:
    edges = np.cumsum([0, *(len(chain.places) for chain in chains)])
    items = [
        TokenChain(
            np.array(chain.ids, dtype=np.int32),
            np.array([place.token_start for place in chain.places]),
            np.array([place.token_index for place in chain.places]),
            first + np.arange(len(chain.places)),
        )
        for chain, first in zip(chains, edges, strict=False)
    ]
    states = np.empty((edges[-1], 1, width), dtype=np.float32)
    extractor.run(items, states)
    return np.split(states[:, 0], edges[1:-1])
