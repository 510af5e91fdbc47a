"""Every row of a dataset and the token behind it, fixed before any weights are loaded."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.disk import tables
from featurestore.errors import InputError
from featurestore.util import text_hash
from ingest.chains import BadRow, Chain
from ingest.loading import Shape
from ingest.packing import Ints, Item
from ingest.prompts import Prompt, PromptSettings, Unreadable, render
from ingest.tokens import Read, Tokens, decode, from_ids, locate, tokenise, tokens_hash

_CHAINS_AT_ONCE = 512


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

    def items(self, rows: Ints, first_row: int = 0) -> list[Item]:
        """The chains to run for these rising rows. Outputs are numbered from `first_row`."""
        runs = np.split(rows, np.flatnonzero(np.diff(self.chain_of[rows])) + 1) if len(rows) else []
        return [
            Item(self.ids[self.chain_of[r[0]]], self.starts[r], self.ends[r], r - first_row) for r in runs
        ]

    def content(self) -> str:
        """A hash of what decides the states, for a given model."""
        hasher = hashlib.sha256()
        for part in self.chains["tokens_hash"].chunks:
            hasher.update("".join(part.to_pylist()).encode())
        for column in (self.chain_of, self.starts, self.ends):
            hasher.update(column.astype("<i8").tobytes())
        return hasher.hexdigest()


def make_plan(
    chains: list[Chain], settings: PromptSettings, tokenizer: Any, shape: Shape, name: str, model: str
) -> Plan:
    """`chains` is emptied on the way, as the plan has all that is still needed."""
    if settings.chat and not (tokenizer.chat_template or "chat_template" in (settings.chat_args or {})):
        raise InputError(
            f"{model} has no chat template. Choose an instruction-tuned model, or give plain text."
        )
    token_text = cache(partial(decode, tokenizer))
    example_parts, chain_parts = [tables.EXAMPLES.empty_table()], [tables.CHAINS.empty_table()]
    ids = [np.empty(0, dtype=np.int32)]
    counts: list[int] = []
    bad: list[BadRow] = []
    n_rows = 0
    chains.reverse()
    while chains:
        some = [chains.pop() for _ in range(min(len(chains), _CHAINS_AT_ONCE))]
        examples: dict[str, list[Any]] = defaultdict(list)
        texts: dict[str, list[Any]] = defaultdict(list)
        located = _located(some, settings, tokenizer, shape, bad)
        for chain, prompt, tokens, reads in located:
            _describe(chain, prompt, tokens, reads, settings.read, token_text, examples, texts)
            counts.append(len(reads))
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
    return Plan(table, chain_table, TokenIds(np.concatenate(ids), edges), chain_of, starts, ends, bad)


def _located(
    chains: Sequence[Chain], settings: PromptSettings, tokenizer: Any, shape: Shape, bad: list[BadRow]
) -> list[tuple[Chain, Prompt, Tokens, list[Read]]]:
    prompts: dict[int, Prompt] = {}
    tokens: dict[int, Tokens] = {}
    faults: dict[int, str] = {}
    for index, chain in enumerate(chains):
        try:
            if chain.input_ids is None:
                prompts[index] = render(chain, settings, tokenizer)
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
        ids = tokens[index].ids
        try:
            if shape.context and len(ids) > shape.context:
                raise Unreadable(
                    f"it has {len(ids)} tokens, more than the model's context of {shape.context}. "
                    "Shorten it, or choose a model with a longer context"
                )
            if len(ids) and ids.max() >= shape.vocabulary:
                raise Unreadable(
                    "the tokenizer gives it a token that the model lacks. Use the model's own tokenizer"
                )
            found.append((chains[index], prompt, tokens[index], locate(prompt, tokens[index], settings.read)))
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
    token_text: Callable[[int], str],
    examples: dict[str, list[Any]],
    chains: dict[str, list[Any]],
) -> None:
    """Append the chain's row and its examples' rows to the columns."""
    text, chain_label = chain.text or prompt.text, chain.label
    if rule == "last" and chain_label is None:
        chain_label = max((span.label for span in chain.spans if span.label is not None), default=None)
    # A template's {column} fields can make different inputs of one text.
    identity = text_hash(prompt.text if chain.fields else text)
    chain_extra = tables.extra_json(chain.extra or {})
    for read in reads:
        span = read.span
        own_extra = span and span.extra and tables.extra_json({**(chain.extra or {}), **span.extra})
        row: dict[str, Any] = {
            "chain_id": chain.id,
            "group_id": chain.group,
            "step": span and span.step,
            "position": "last" if rule == "last" else span and span.position,
            "format": chain.format,
            "label": chain_label if span is None or span.label is None else span.label,
            "token": token_text(int(tokens.ids[read.token_index])),
            "token_index": read.token_index,
            "token_start": read.token_start,
            "char_start": read.char_start,
            "char_end": read.char_end,
            "text_hash": identity,
            "extra": own_extra or chain_extra,
        }
        for name, value in row.items():
            examples[name].append(value)
    values = (chain.id, text, prompt.text, len(tokens.ids), tokens_hash(tokens.ids))
    for name, value in zip(("chain_id", "text", "prompt", "n_tokens", "tokens_hash"), values, strict=True):
        chains[name].append(value)
