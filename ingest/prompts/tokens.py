"""Tokenising prompts, and a chain as the forward pass takes it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ingest.layouts.chains import Chain, Span
from ingest.prompts.settings import Prompt, Unreadable

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    # Characters of each token. They are equal for a token that the tokenizer added, which holds none.
    starts: Ints
    ends: Ints

    def over(self, start: int, end: int) -> NDArray[np.intp]:
        """The tokens from the first to the last that holds any of these characters.

        Some tokenizers give a token of spaces an empty range, and between the others it still counts.
        """
        held = np.flatnonzero((self.starts < end) & (self.ends > start) & (self.ends > self.starts))
        return np.arange(held[0], held[-1] + 1) if len(held) else held


@dataclass(frozen=True, slots=True)
class TokenChain:
    """A chain's tokens and its read points: output row `rows[i]` is the mean of tokens `starts[i]..ends[i]`."""

    ids: NDArray[np.int32]
    starts: Ints
    ends: Ints
    rows: Ints
    # For each row, the tokens `[first, stop)` whose log-probabilities make its confidence, if that is wanted. They
    # end at or before `ends[i]`. An empty range that begins after it stands for the likeliest next token.
    scored: Ints | None = None
    is_whole: bool = False  # for an encoder, which also needs the tokens after the last read point

    def at(self, wanted: NDArray[np.bool_]) -> TokenChain:
        """With only some of its read points."""
        scored = None if self.scored is None else self.scored[wanted]
        return replace(
            self, starts=self.starts[wanted], ends=self.ends[wanted], rows=self.rows[wanted], scored=scored
        )

    @property
    def needed(self) -> NDArray[np.int32]:
        return self.ids if self.is_whole else self.ids[: self.ends.max() + 1]


def tokenise(prompts: Sequence[Prompt], tokenizer: Any) -> list[Tokens]:
    """With the tokenizer's usual special tokens, but never a second BOS, nor an EOS after a chat template."""
    if not prompts:
        return []
    encoded = tokenizer(
        [prompt.text for prompt in prompts],
        return_offsets_mapping=True,
        return_special_tokens_mask=True,
        return_attention_mask=False,
        truncation=False,
        padding=False,
        verbose=False,
    )
    bos, tokenised = tokenizer.bos_token_id, []
    columns = (encoded[name] for name in ("input_ids", "offset_mapping", "special_tokens_mask"))
    for prompt, ids, offsets, added in zip(prompts, *columns, strict=True):
        bounds = np.array(offsets, dtype=np.int64).reshape(-1, 2)
        bounds[np.array(added, dtype=bool)] = 0
        first = int(len(ids) > 1 and bool(added[0]) and ids[0] == ids[1] == bos)
        stop = len(ids)
        while prompt.is_chat and stop and added[stop - 1]:
            stop -= 1
        tokenised.append(Tokens(np.array(ids[first:stop], dtype=np.int32), *bounds[first:stop].T))
    return tokenised


def given_ids(chain: Chain, vocabulary: int) -> list[int]:
    if not chain.input_ids or not 0 <= min(chain.input_ids) <= max(chain.input_ids) < vocabulary:
        raise Unreadable(f"input_ids must be from 0 to {vocabulary - 1}, the model's vocabulary")
    return chain.input_ids


def from_ids(chain: Chain, tokenizer: Any, vocabulary: int) -> tuple[Prompt, Tokens]:
    """A chain given as token ids. Its prompt is the tokens decoded one by one, so offsets are exact."""
    ids = given_ids(chain, vocabulary)
    pieces = [decode(tokenizer, token) or "\ufffd" for token in ids]
    edges = np.cumsum([0, *map(len, pieces)])
    spans = [replace(span, start=int(edges[span.start]), end=int(edges[span.end])) for span in chain.spans]
    everything = (0, int(edges[-1]))
    prompt = Prompt("".join(pieces), spans or [Span(*everything)], [everything])
    return prompt, Tokens(np.array(ids, dtype=np.int32), edges[:-1], edges[1:])


def tokens_hash(ids: NDArray[np.int32]) -> str:
    return hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()[:32]


def decode(tokenizer: Any, *tokens: Any) -> str:
    """Their text, exactly."""
    return str(tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False))
