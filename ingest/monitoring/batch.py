"""Scoring finished text. It takes the path that an ingest takes, so the scores are the same."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from featurestore.errors import InputError
from featurestore.probes.checks import unfamiliar_tokens
from featurestore.storage import tables
from ingest.forward.extractor import Extractor
from ingest.layouts.assembly import NUMBERED
from ingest.layouts.chains import BadRow, Chain, Logged, Question, Source
from ingest.layouts.messages import REASONING_PARTS
from ingest.monitoring import drafts, inputs, records
from ingest.monitoring.reader import STOPPED, ProbeReader
from ingest.monitoring.results import Scored
from ingest.prompts.margins import parted
from ingest.prompts.plan import check_tokens, locate_chains, noting, portions, remarks_on
from ingest.prompts.read_points import Located, find_read_points
from ingest.prompts.rendering import render
from ingest.prompts.responses import open_ended, response_prompt, settled
from ingest.prompts.settings import Unreadable
from ingest.prompts.tokens import TokenChain, given_ids, tokenise

_ROWS_AT_ONCE = 4096


def score_source(
    source: Source, reader: ProbeReader, extractor: Extractor, prompt_tokens: int | None
) -> Scored:
    probe, bad = reader.probe, source.bad
    if prompt_tokens and not any(chain.input_ids for chain in source.chains):
        raise InputError("--prompt-tokens is for token ids, and these are not. Leave it out.")
    order = {chain.id: at for at, chain in enumerate(source.chains)}
    unanswered = [chain for chain in source.chains if _is_unanswered(chain, reader)]
    source.chains = [chain for chain in source.chains if not _is_unanswered(chain, reader)]
    chains = _chosen(_located(source, reader, prompt_tokens), reader)
    where = f"the tokens where {probe.token_where}" if probe.token_where else "other turns or positions"
    bad += [
        BadRow(c.chain.origin, f"the probe reads {where}, and it has none") for c in chains if not c.points
    ]
    if bad:
        lines = [f"  {row.origin}: {row.reason}" for row in sorted(bad, key=BadRow.place)[:50]]
        raise InputError("\n".join(["This cannot be scored:", *lines]))
    batches = portions(chains, lambda chain: len(chain.points), _ROWS_AT_ONCE)
    scored = [chain for batch in batches for chain in _scored(batch, reader, extractor)]
    if unanswered:
        source.warnings.append(f"{len(unanswered)} of the log's samples have no response, and so no score.")
        scored += [records.ScoredChain(chain.id, "", None, None, None, None, [], []) for chain in unanswered]
    scored.sort(key=lambda chain: order[chain.chain_id])
    longest = max((len(chain.points) for chain in chains), default=0)
    source.warnings += [note for note in source.notes if note.endswith(NUMBERED)]
    notes = [*dict.fromkeys(source.warnings), *remarks_on(chains), *reader.warnings(longest)]
    if not (probe.scores_chains and probe.prompt["read"] == "every"):  # rare tokens are part of any text
        notes += unfamiliar_tokens(probe, [read.token for chain in scored for read in chain.reads])
    return Scored.of(reader, scored, notes)


def _is_unanswered(chain: Chain, reader: ProbeReader) -> bool:
    """Most logs have a few such samples, which nobody can correct. A probe of prompts alone still reads them."""
    if not isinstance(chain, Logged):
        return False
    if not reader.reads_reply and (chain.messages or reader.kind == "responses"):
        return False
    has_parts = any(map((chain.reply or {}).get, (REASONING_PARTS, "tool_calls")))
    return not (has_parts or (chain.response and parted(chain.response.text)[1]))


def locate_conversation(chain: Chain, reader: ProbeReader) -> Located:
    """One conversation as `score_source` reads it, but it may have no read points, or pass the model's context."""
    settings, tokenizer = reader.settings, reader.tokenizer
    chain = _from_text(chain, Source(None, "chats", [chain]), reader)
    if isinstance(chain, Question):
        prompt, tokens = response_prompt(chain, settings, tokenizer, reader.template)
    else:
        prompt = render(chain, settings, reader.template)
        (tokens,) = tokenise([prompt], tokenizer)
    return _chosen([Located(chain, prompt, tokens, find_read_points(prompt, tokens, reader.rule))], reader)[0]


def _located(source: Source, reader: ProbeReader, prompt_tokens: int | None) -> list[Located]:
    """What cannot be read is added to `source.bad`."""
    settings, tokenizer, texts, located = reader.settings, reader.tokenizer, [], []
    for chain in source.chains:
        with noting(chain, source.bad):
            if not chain.input_ids:
                texts.append(_from_text(chain, source, reader))
            elif chain.spans or settings.token_ids:
                texts.append(chain)
            else:
                located.append(_from_ids(chain, source, reader, prompt_tokens))
    for portion in locate_chains(texts, settings, tokenizer, reader.template, reader.shape, source.bad):
        located += portion
    return located


def _from_text(chain: Chain, source: Source, reader: ProbeReader) -> Chain:
    settings, tokenizer = reader.settings, reader.tokenizer
    if settings.chat and not chain.messages and reader.reply_marker and reader.reply_marker in chain.text:
        chain = inputs.without_template(chain, reader)
    chain = inputs.as_trained(chain, source.kind, reader)
    if isinstance(chain, Question) and chain.response:
        given = chain.response
        response = settled(given, settings.stop or (), sorted(reader.end_tokens), tokenizer)
        if response.ids != given.ids if given.ids else len(response.text) < len(given.text.rstrip()):
            source.warnings.append(STOPPED)
        return replace(chain, response=response)
    if settings.token_ids and not chain.spans:  # a token that the tokenizer adds is read too
        (tokens,) = open_ended([render(chain, settings, reader.template)], tokenizer)
        return replace(chain, input_ids=tokens.ids.tolist())
    return chain


def _from_ids(chain: Chain, source: Source, reader: ProbeReader, prompt_tokens: int | None) -> Located:
    """As they are read while they are written. A row of a batch may have padding at both ends."""
    ids, tokenizer = given_ids(chain, reader.shape.vocabulary), reader.tokenizer
    padding = {*reader.end_tokens, tokenizer.pad_token_id}
    first = next((at for at, token in enumerate(ids) if token not in padding), len(ids))
    if first and ids[first - 1 : first] == tokenizer("")["input_ids"][:1] == [tokenizer.bos_token_id]:
        first -= 1
    if not first < (prompt_tokens or len(ids)) <= len(ids):
        raise Unreadable(
            f"it has {len(ids)} token ids, of which {first} are padding. Check them and --prompt-tokens"
        )
    draft = drafts.from_ids(chain, ids[first:], prompt_tokens and prompt_tokens - first, reader)
    draft.end()
    while draft.can_accept:
        draft.accept()
    if draft.is_stopped:
        source.warnings.append(STOPPED)
    check_tokens(draft.tokens.ids, reader.shape)
    return draft.located()


def _chosen(chains: list[Located], reader: ProbeReader) -> list[Located]:
    """With only the read points that the probe's choice of tokens keeps."""
    if not reader.probe.token_where:
        return chains
    rows = [row for chain in chains for row in records.point_rows(chain, reader)]
    names = ("chain_id", "token", "token_start", "token_index", "char_start", "char_end", "step", "position")
    turns = ({at + name: row[name] for at in ("", "turn_") for name in ("role", "reasoning")} for row in rows)
    columns = {name: [row[name] for row in rows] for name in names}
    examples = tables.conform(
        {**columns, "row": range(len(rows)), "extra": list(map(json.dumps, turns))},
        tables.EXAMPLES,
        len(rows),
    )
    kept = iter(reader.probe.token_choice.mask(examples))
    return [chain._replace(points=list(compress(chain.points, kept))) for chain in chains]


def _scored(
    chains: list[Located], reader: ProbeReader, extractor: Extractor
) -> Iterator[records.ScoredChain]:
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
    states = np.empty((edges[-1], 1, reader.shape.width), dtype=np.float32)
    extractor.run(items, states)
    for chain, item in zip(chains, items, strict=True):
        yield records.scored_chain(chain, states[item.rows, 0], reader)
