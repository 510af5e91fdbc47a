"""Every row of a dataset and the token behind it, fixed before any weights are loaded."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.errors import InputError
from featurestore.storage import tables
from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import BadRow, Chain
from ingest.layouts.responses import Question
from ingest.models.shapes import Shape
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.rendering import render
from ingest.prompts.responses import locate_response
from ingest.prompts.settings import Prompt, PromptSettings, Remarks, TurnFields, Unreadable
from ingest.prompts.token_chains import Ints, TokenChain
from ingest.prompts.tokens import (
    Read,
    Tokens,
    decode,
    from_ids,
    locate,
    scored_tokens,
    tokenise,
    tokens_hash,
)

# How much is tokenised at once. The tokenizer holds some hundred bytes for each token.
_CHAINS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**19


@dataclass(frozen=True)
class TokenIds:
    """Each chain's tokens, in one array. An array for each would take four times the room for short texts."""

    flat: NDArray[np.int32]
    edges: Ints

    def __getitem__(self, chain: int) -> NDArray[np.int32]:
        return self.flat[self.edges[chain] : self.edges[chain + 1]]


@dataclass(frozen=True)
class Plan:
    examples: pa.Table
    chains: pa.Table
    ids: TokenIds
    chain_of: Ints  # for each row, rising
    starts: Ints
    ends: Ints
    bad: list[BadRow]
    warnings: list[str]
    scored: Ints | None = None  # see `TokenChain.scored`

    def items(self, rows: Ints, first_row: int = 0) -> list[TokenChain]:
        """The chains to run for these rising rows. Outputs are numbered from `first_row`."""
        runs = np.split(rows, np.flatnonzero(np.diff(self.chain_of[rows])) + 1) if len(rows) else []
        return [
            TokenChain(
                self.ids[self.chain_of[r[0]]],
                self.starts[r],
                self.ends[r],
                r - first_row,
                None if self.scored is None else self.scored[r],
            )
            for r in runs
        ]

    def content(self) -> str:
        """A hash of what decides the states, for a given model."""
        hasher = hashlib.sha256()
        for part in self.chains["tokens_hash"].chunks:
            hasher.update("".join(part.to_pylist()).encode())
        for column in (self.chain_of, self.starts, self.ends):
            hasher.update(column.astype("<i8").tobytes())
        return hasher.hexdigest()


def template_for(tokenizer: Any, settings: PromptSettings, model: str) -> ChatTemplate:
    if settings.chat and not (tokenizer.chat_template or "chat_template" in (settings.chat_args or {})):
        raise InputError(
            f"{model} has no chat template. Choose an instruction-tuned model, or give plain text."
        )
    return ChatTemplate(tokenizer, settings)


def check_tokens(ids: NDArray[np.int32], shape: Shape, to_follow: int = 0) -> None:
    """Raises unless the model can take these tokens, and `to_follow` more."""
    if shape.context and len(ids) + to_follow > shape.context:
        fault = "which leaves no room for a response in" if to_follow else "more than"
        raise Unreadable(
            f"it has {len(ids)} tokens, {fault} the model's context of {shape.context}. "
            "Shorten it, or choose a model with a longer context"
        )
    if len(ids) and ids.max() >= shape.vocabulary:
        raise Unreadable("the tokenizer gives it a token that the model lacks. Use the model's own tokenizer")


def make_plan(
    chains: Iterable[Chain],
    settings: PromptSettings,
    tokenizer: Any,
    shape: Shape,
    name: str,
    model: str,
    turn_fields: TurnFields | None = None,
    confidence: bool = False,
) -> Plan:
    """The plan keeps no chain, so those that an iterator has given can be freed.

    With `turn_fields`, each row's `extra` says under those names which part of a turn it is read in.
    """
    chat_template = template_for(tokenizer, settings, model)
    remarks = Remarks()
    token_text = cache(partial(decode, tokenizer))
    example_parts, chain_parts = [tables.EXAMPLES.empty_table()], [tables.CHAINS.empty_table()]
    ids = [np.empty(0, dtype=np.int32)]
    counts: list[int] = []
    scored = [np.empty((0, 2), dtype=np.int64)]
    bad: list[BadRow] = []
    n_rows = 0
    for some in _portions(chains):
        examples: dict[str, list[Any]] = defaultdict(list)
        texts: dict[str, list[Any]] = defaultdict(list)
        located = locate_chains(some, settings, tokenizer, chat_template, shape, bad)
        for chain, prompt, tokens, reads in located:
            _describe(chain, prompt, tokens, reads, settings.read, turn_fields, token_text, examples, texts)
            remarks.add(prompt, chain.origin)
            counts.append(len(reads))
            if confidence:
                scored.append(
                    np.array([scored_tokens(prompt, tokens, read, settings.read) for read in reads])
                )
        ids.append(np.concatenate([ids[0], *(tokens.ids for _, _, tokens, _ in located)]))
        added, owner = len(examples["label"]), {"dataset": name, "model": model}
        rows = range(n_rows, n_rows + added)
        example_parts.append(tables.conform({**examples, **owner, "row": rows}, tables.EXAMPLES, added))
        chain_parts.append(tables.conform({**texts, **owner}, tables.CHAINS, len(texts["chain_id"])))
        n_rows += added
    table, chain_table = pa.concat_tables(example_parts), pa.concat_tables(chain_parts)
    edges = np.append(0, chain_table["n_tokens"].to_numpy().cumsum(dtype=np.int64))
    starts, ends = (table[column].to_numpy().astype(np.int64) for column in ("token_start", "token_index"))
    chain_of = np.repeat(np.arange(len(counts)), counts)
    return Plan(
        table,
        chain_table,
        TokenIds(np.concatenate(ids), edges),
        chain_of,
        starts,
        ends,
        bad,
        remarks.warnings(),
        np.concatenate(scored) if confidence else None,
    )


def _portions(chains: Iterable[Chain]) -> Iterator[list[Chain]]:
    some: list[Chain] = []
    size = 0
    for chain in chains:
        some.append(chain)
        size += len(chain.text) + len(chain.input_ids or ()) + len(str(chain.messages or chain.fields))
        if len(some) == _CHAINS_AT_ONCE or size >= _CHARACTERS_AT_ONCE:
            yield some
            some, size = [], 0
    if some:
        yield some


def locate_chains(
    chains: Sequence[Chain],
    settings: PromptSettings,
    tokenizer: Any,
    chat_template: ChatTemplate,
    shape: Shape,
    bad: list[BadRow],
) -> list[tuple[Chain, Prompt, Tokens, list[Read]]]:
    """Each chain's prompt, tokens and read points. One that cannot be read is added to `bad`."""
    prompts: dict[int, Prompt] = {}
    tokens: dict[int, Tokens] = {}
    reads: dict[int, list[Read]] = {}
    faults: dict[int, str] = {}
    for index, chain in enumerate(chains):
        try:
            if isinstance(chain, Question):
                prompts[index], tokens[index], reads[index] = locate_response(
                    chain, settings, tokenizer, chat_template
                )
            elif chain.input_ids is None:
                prompts[index] = render(chain, settings, chat_template)
            elif settings.chat or settings.template:
                raise Unreadable("input_ids are used as given, so --chat and --template cannot apply")
            else:
                prompts[index], tokens[index] = from_ids(chain, tokenizer, shape.vocabulary)
        except Unreadable as reason:
            faults[index] = str(reason)
    plain = [index for index in prompts if index not in tokens]
    tokens.update(zip(plain, tokenise([prompts[index] for index in plain], tokenizer), strict=True))
    found = []
    for index, prompt in prompts.items():
        try:
            check_tokens(tokens[index].ids, shape)
            own = reads.get(index) or locate(prompt, tokens[index], settings.read)
            found.append((chains[index], prompt, tokens[index], own))
        except Unreadable as reason:
            faults[index] = str(reason)
    bad += [BadRow(chains[index].origin, reason) for index, reason in sorted(faults.items())]
    return found


def _describe(
    chain: Chain,
    prompt: Prompt,
    tokens: Tokens,
    reads: list[Read],
    rule: str,
    turn_fields: TurnFields | None,
    token_text: Callable[[int], str],
    examples: dict[str, list[Any]],
    chains: dict[str, list[Any]],
) -> None:
    """Append the chain's row and its examples' rows to the columns."""
    text, chain_label = chain.text or prompt.text, chain.label
    if isinstance(chain, Question) and chain.response:
        text += "\n" + chain.response.text.strip()
    if rule == "last" and chain_label is None:
        chain_label = max((span.label for span in chain.spans if span.label is not None), default=None)
    # A template's {column} fields can make different inputs of one text.
    identity = text_hash(prompt.text if chain.fields else text)
    if chain_label is None:
        chain_label = chain.unmarked_label
    extras: dict[tuple[Any, ...], str] = {}  # many rows share one
    for read in reads:
        span, part = read.span, prompt.part_at(read.char_end) if turn_fields else None
        own_extra, turn = span and span.extra, (part.role, part.is_reasoning) if part else (None, False)
        if (key := (id(own_extra), *turn)) not in extras:
            of_turn = dict(zip(turn_fields, turn, strict=True)) if turn_fields else {}
            extras[key] = tables.extra_json({**(chain.extra or {}), **(own_extra or {}), **of_turn})
        outer_label = chain_label if read.char_end > prompt.label_from or not prompt.label_from else None
        row: dict[str, Any] = {
            "chain_id": chain.id,
            "group_id": chain.group,
            "step": span and span.step,
            "position": "last" if rule == "last" else span and span.position,
            "format": chain.format,
            "label": outer_label if span is None or span.label is None else span.label,
            "token": token_text(int(tokens.ids[read.token_index])),
            "token_index": read.token_index,
            "token_start": read.token_start,
            "char_start": read.char_start,
            "char_end": read.char_end,
            "text_hash": identity,
            "extra": extras[key],
        }
        for name, value in row.items():
            examples[name].append(value)
    values = (chain.id, text, prompt.text, len(tokens.ids), tokens_hash(tokens.ids))
    for name, value in zip(("chain_id", "text", "prompt", "n_tokens", "tokens_hash"), values, strict=True):
        chains[name].append(value)
