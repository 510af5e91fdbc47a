"""Tokenising prompts, and finding the tokens to read."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ingest.layouts.chains import Chain, Span
from ingest.prompts.settings import Prompt, Unreadable, trimmed


@dataclass(frozen=True, slots=True)
class Tokens:
    ids: NDArray[np.int32]
    # Characters of each token. They are equal for a token that the tokenizer added, which holds none.
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]

    def over(self, start: int, end: int) -> NDArray[np.intp]:
        """The tokens from the first to the last that holds any of these characters.

        Some tokenizers give a token of spaces an empty range, and between the others it still counts.
        """
        held = np.flatnonzero((self.starts < end) & (self.ends > start) & (self.ends > self.starts))
        return np.arange(held[0], held[-1] + 1) if len(held) else held


class Read(NamedTuple):
    token_start: int
    token_index: int
    char_start: int
    char_end: int
    span: Span | None  # where its label, step and position come from
    scored: tuple[int, int] | None = None  # see `TokenChain.scored`; by default as `scored_tokens` says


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
    bos, found = tokenizer.bos_token_id, []
    columns = (encoded[name] for name in ("input_ids", "offset_mapping", "special_tokens_mask"))
    for prompt, ids, offsets, added in zip(prompts, *columns, strict=True):
        bounds = np.array(offsets, dtype=np.int64).reshape(-1, 2)
        bounds[np.array(added, dtype=bool)] = 0
        first = int(len(ids) > 1 and bool(added[0]) and ids[0] == ids[1] == bos)
        stop = len(ids)
        while prompt.is_chat and stop and added[stop - 1]:
            stop -= 1
        found.append(Tokens(np.array(ids[first:stop], dtype=np.int32), *bounds[first:stop].T))
    return found


def from_ids(chain: Chain, tokenizer: Any, vocabulary: int) -> tuple[Prompt, Tokens]:
    """A chain given as token ids. Its prompt is the tokens decoded one by one, so offsets are exact."""
    ids = chain.input_ids or []
    if not ids or not 0 <= min(ids) <= max(ids) < vocabulary:
        raise Unreadable(f"input_ids must be from 0 to {vocabulary - 1}, the model's vocabulary")
    pieces = [decode(tokenizer, token) or "\ufffd" for token in ids]
    edges = np.cumsum([0, *map(len, pieces)])
    spans = [replace(span, start=int(edges[span.start]), end=int(edges[span.end])) for span in chain.spans]
    everything = (0, int(edges[-1]))
    prompt = Prompt("".join(pieces), spans or [Span(*everything)], [everything])
    return prompt, Tokens(np.array(ids, dtype=np.int32), edges[:-1], edges[1:])


def tokens_hash(ids: NDArray[np.int32]) -> str:
    return hashlib.sha256(ids.astype("<i4").tobytes()).hexdigest()[:32]


def decode(tokenizer: Any, token: int) -> str:
    return str(tokenizer.decode([token], clean_up_tokenization_spaces=False))


def locate(prompt: Prompt, tokens: Tokens, read: str, is_open: bool = False) -> list[Read]:
    reads = list(_reads(prompt, tokens, read))
    if not (reads or is_open):
        raise Unreadable(f"--read {read} finds nothing to read in it")
    return reads


def scored_tokens(prompt: Prompt, tokens: Tokens, read: Read, rule: str) -> tuple[int, int]:
    """The tokens `[first, stop)` whose log-probabilities are a row's confidence. Nothing predicts a text's first."""
    if read.scored:
        return read.scored
    first, last = read.token_index, read.token_index
    if rule != "every":
        # The last token may be a template's, and then the chain's own text before it is what a label judges.
        own = prompt.regions[-1] if prompt.regions else (0, len(prompt.text))
        held = tokens.over(*(own if rule == "last" else (read.char_start, read.char_end)))
        first, last = (int(held[0]), min(int(held[-1]), last)) if len(held) else (first, last)
    return (max(first, 1), last + 1) if last else (0, 0)


def _last_character(text: str, end: int) -> int:
    """Where it begins. A tokenizer that composes a letter and its accents gives all of them the letter's place."""
    start = end - 1
    while start and (unicodedata.category(text[start])[0] == "M" or "\u1160" <= text[start] <= "\u11ff"):
        start -= 1
    return start


def _reads(prompt: Prompt, tokens: Tokens, read: str) -> Iterator[Read]:
    def at_end(start: int, end: int, span: Span | None) -> Read:
        # A character that is split over tokens is only complete at the last of them.
        holders = tokens.over(_last_character(prompt.text, end), end)
        if not len(holders):
            raise Unreadable(
                f"the last character of the span {prompt.text[start:end][-20:]!r} is on no token. "
                "End it on a visible character"
            )
        last = int(holders[-1])
        return Read(int(tokens.over(start, end)[0]) if read == "mean" else last, last, start, end, span)

    def token(index: int, span: Span | None) -> Read:
        return Read(index, index, int(tokens.starts[index]), int(tokens.ends[index]), span)

    if read in ("span", "mean"):
        yield from (at_end(span.start, span.end, span) for span in prompt.spans)
    elif read == "step-end":
        for span in prompt.spans:
            limit = next((end for start, end in prompt.regions if start < span.end <= end), span.end)
            line_end = prompt.text.find("\n", span.end - 1, limit)
            end = trimmed(prompt.text, span.start, limit if line_end < 0 else line_end)[1]
            yield at_end(span.start, end, span)
    elif read == "last":
        # A trailing space has an empty range in some tokenizers, but unlike an added token not at 0.
        yield from (token(int(index), None) for index in np.flatnonzero(tokens.ends > 0)[-1:])
    elif read == "every":
        owners = {int(index): span for span in prompt.spans for index in tokens.over(span.start, span.end)}
        for index in sorted({int(index) for region in prompt.regions for index in tokens.over(*region)}):
            yield token(index, owners.get(index))
    else:
        pattern = re.compile(read.removeprefix("regex:"))
        for offset, limit in prompt.regions:
            for match in pattern.finditer(prompt.text[offset:limit]):
                start, end = (offset + at for at in match.span(1 if pattern.groups else 0))
                if end > start:
                    inside = [span for span in prompt.spans if span.start < end <= span.end]
                    yield at_end(start, end, inside[-1] if inside else None)
