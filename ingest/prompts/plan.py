"""Every row of a dataset and the token behind it, fixed before any weights are loaded."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.errors import InputError
from featurestore.storage import tables
from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import BadRow, Chain, Question
from ingest.models.shapes import Shape
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.read_points import Located, find_read_points, scored_tokens
from ingest.prompts.rendering import render
from ingest.prompts.responses import response_prompt
from ingest.prompts.settings import Prompt, PromptSettings, TurnFields, Unreadable
from ingest.prompts.tokens import Ints, TokenChain, Tokens, decode, from_ids, tokenise, tokens_hash

T = TypeVar("T")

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
    chat_template, token_text = template_for(tokenizer, settings, model), cache(partial(decode, tokenizer))
    examples, texts = [tables.EXAMPLES.empty_table()], [tables.CHAINS.empty_table()]
    ids, scored = [np.empty(0, dtype=np.int32)], [np.empty((0, 2), dtype=np.int64)]
    counts, bad, remarks = list[int](), list[BadRow](), set[str]()
    owner, numbers = {"dataset": name, "model": model}, count()
    for portion in locate_chains(chains, settings, tokenizer, chat_template, shape, bad):
        example_rows, chain_rows = [], []
        for located in portion:
            _, prompt, tokens, points = located
            chain_rows.append(_chain_row(located) | owner)
            for row in _example_rows(located, settings.read, turn_fields, token_text):
                example_rows.append({**row, **owner, "row": next(numbers)})
            counts.append(len(points))
            if confidence:
                scored.append(np.array([scored_tokens(prompt, tokens, at, settings.read) for at in points]))
        remarks.update(remarks_on(portion))
        ids.append(np.concatenate([ids[0], *(located.tokens.ids for located in portion)]))
        examples.append(pa.Table.from_pylist(example_rows, tables.EXAMPLES))
        texts.append(pa.Table.from_pylist(chain_rows, tables.CHAINS))
    table, chain_table = pa.concat_tables(examples), pa.concat_tables(texts)
    edges = np.append(0, chain_table["n_tokens"].to_numpy().cumsum(dtype=np.int64))
    starts, ends = (table[column].to_numpy().astype(np.int64) for column in ("token_start", "token_index"))
    return Plan(
        table,
        chain_table,
        TokenIds(np.concatenate(ids), edges),
        np.repeat(np.arange(len(counts)), counts),
        starts,
        ends,
        bad,
        sorted(remarks),
        np.concatenate(scored) if confidence else None,
    )


def remarks_on(chains: Iterable[Located]) -> list[str]:
    return sorted({f"In some chains, {remark}." for chain in chains for remark in chain.prompt.remarks})


def portions(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    """Runs of the items, each ended once their sizes reach the limit."""
    portion, size = list[T](), 0
    for item in items:
        portion.append(item)
        size += size_of(item)
        if len(portion) == _CHAINS_AT_ONCE or size >= limit:
            yield portion
            portion, size = [], 0
    if portion:
        yield portion


@contextmanager
def noting(chain: Chain, bad: list[BadRow]) -> Iterator[None]:
    """If the chain cannot be read, the block ends and it is added to `bad`."""
    try:
        yield
    except Unreadable as reason:
        bad.append(BadRow(chain.origin, str(reason)))


def locate_chains(
    chains: Iterable[Chain],
    settings: PromptSettings,
    tokenizer: Any,
    chat_template: ChatTemplate,
    shape: Shape,
    bad: list[BadRow],
) -> Iterator[list[Located]]:
    """Each chain's prompt, tokens and read points, a portion at a time. One that cannot be read is added to `bad`."""
    for portion in portions(chains, _characters, _CHARACTERS_AT_ONCE):
        prompts: list[tuple[Chain, Prompt, Tokens | None]] = []
        for chain in portion:
            with noting(chain, bad):
                if isinstance(chain, Question):
                    prompts.append((chain, *response_prompt(chain, settings, tokenizer, chat_template)))
                elif chain.input_ids is None:
                    prompts.append((chain, render(chain, settings, chat_template), None))
                elif settings.chat or settings.template:
                    raise Unreadable("input_ids are used as given, so --chat and --template cannot apply")
                else:
                    prompts.append((chain, *from_ids(chain, tokenizer, shape.vocabulary)))
        encoded = iter(tokenise([prompt for _, prompt, known in prompts if not known], tokenizer))
        located = []
        for chain, prompt, known in prompts:
            with noting(chain, bad):
                tokens = known or next(encoded)
                check_tokens(tokens.ids, shape)
                points = find_read_points(prompt, tokens, settings.read)
                if not points:
                    nothing = f"--read {settings.read} finds nothing to read in it"
                    raise Unreadable("its response is empty" if prompt.response else nothing)
                located.append(Located(chain, prompt, tokens, points))
        yield located


def _characters(chain: Chain) -> int:
    return len(chain.text) + len(chain.input_ids or ()) + len(str(chain.messages or chain.fields))


def _text(chain: Chain, prompt: Prompt) -> str:
    reply = f"\n{chain.response.text.strip()}" if isinstance(chain, Question) and chain.response else ""
    return (chain.text or prompt.text) + reply


def _chain_row(located: Located) -> dict[str, Any]:
    chain, prompt, tokens, _ = located
    return {
        "chain_id": chain.id,
        "text": _text(chain, prompt),
        "prompt": prompt.text,
        "n_tokens": len(tokens.ids),
        "tokens_hash": tokens_hash(tokens.ids),
    }


def _example_rows(
    located: Located, rule: str, turn_fields: TurnFields | None, token_text: Callable[[int], str]
) -> Iterator[dict[str, Any]]:
    chain, prompt, tokens, points = located
    chain_label = chain.label
    if rule == "last" and chain_label is None:
        chain_label = max((span.label for span in chain.spans if span.label is not None), default=None)
    if chain_label is None:
        chain_label = chain.unmarked_label
    # A template's {column} fields can make different inputs of one text.
    identity = text_hash(prompt.text if chain.fields else _text(chain, prompt))
    extras: dict[tuple[Any, ...], str] = {}  # many rows share one
    for point in points:
        span, turn = point.span, (point.role, point.reasoning)
        if (key := (id(span.extra), *turn)) not in extras:
            of_turn = dict(zip(turn_fields, turn, strict=True)) if turn_fields else {}
            extras[key] = tables.extra_json({**(chain.extra or {}), **(span.extra or {}), **of_turn})
        outer_label = chain_label if point.char_end > prompt.label_from or not prompt.label_from else None
        yield {
            "chain_id": chain.id,
            "group_id": chain.group,
            "step": point.step,
            "position": point.position,
            "format": chain.format,
            "label": outer_label if span.label is None else span.label,
            "token": token_text(int(tokens.ids[point.token_index])),
            "token_index": point.token_index,
            "token_start": point.token_start,
            "char_start": point.char_start,
            "char_end": point.char_end,
            "text_hash": identity,
            "extra": extras[key],
        }
