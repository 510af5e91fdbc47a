"""A cell of spans, in any of the usual forms, checked against the text that the spans point into."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from featurestore.utils.labels import identifier
from ingest.layouts.chains import Chain, Span
from ingest.layouts.messages import usual_role
from ingest.readers.cells import (
    RowError,
    as_integer,
    as_list,
    as_name,
    brief,
    is_empty,
    keyword,
    looks_nested,
    parse_nested,
)

Item = dict[str, Any]

_OFFSETS = [
    ("start", "end"),
    ("char_start", "char_end"),
    ("start_char", "end_char"),
    ("start_offset", "end_offset"),
    ("start_index", "end_index"),
    ("begin", "end"),
]
_QUOTES = ("text", "span", "quote")
_POSITIONS = {"intermediate", "final", "answer", "last"}
_MAX_STEP = 2**31 - 1  # the catalog's column is 32 bits wide


def span_items(value: Any, what: str) -> list[Any]:
    """One item for each span, as the file has it: an object, a pair of offsets or a string."""
    cell = parse_nested(value)
    if isinstance(cell, str) and not is_empty(cell) and not looks_nested(cell):
        return [cell]
    if isinstance(cell, dict):
        lists = {key: item for key, item in cell.items() if isinstance(item, list)}
        if _offset_keys(lists) and len({len(item) for item in lists.values()}) == 1:  # a list for each key
            return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        return next(iter(lists.values())) if len(lists) == 1 and not _offset_keys(cell) else [cell]
    items = as_list(cell, what)
    return [items] if len(items) == 2 and all(type(item) is int for item in items) else items


def as_object(item: Any) -> Item:
    """A span in any form as an object. What is wrong with it is found when it is placed."""
    if isinstance(item, list) and len(item) in (2, 3):
        return dict(zip(("start", "end", "label"), item, strict=False))
    return item if isinstance(item, dict) else {"text": item} if isinstance(item, str) else {}


def has_offsets(item: Any) -> bool:
    """Whether an item is plainly a span: an object with both offsets."""
    return isinstance(item, dict) and any(
        all(type(item.get(key)) is int for key in keys) for keys in _OFFSETS
    )


def _offset_keys(item: Item) -> tuple[str, str] | None:
    return next((keys for keys in _OFFSETS if item.get(keys[0]) is not None), None)


def place_spans(items: list[Any], chain: Chain, label_key: str | None) -> list[Span]:
    """Return the items as spans of their chain, without labels. Without `label_key`, a label is an extra key."""
    objects = [as_object(item) for item in items]
    taken: Counter[str] = Counter()  # how often each string has been placed
    quotes = Counter(str([item.get(key) for key in ("message", *_QUOTES)]) for item in objects)
    spans = []
    for number, item in enumerate(objects, 1):
        what = f"span {number}"
        keys: tuple[str, ...] | None = _offset_keys(item)
        quote = next((key for key in _QUOTES if isinstance(item.get(key), str)), None)
        if keys is None and quote:
            keys, string = (quote,), str([item.get(key) for key in ("message", *_QUOTES)])
            places = _places(item, item[quote], what, chain)
            if len(places) > quotes[string]:
                raise RowError(
                    f"{what} is {brief(item[quote])}, which the text has {len(places)} times. Quote more of the "
                    "text, give offsets, or list it once for each"
                )
            span = places[min(taken[string], len(places) - 1)]
            taken[string] += 1
        elif item:
            keys = keys or _OFFSETS[0]
            span = _at_offsets(item, keys, item[quote] if quote else None, what, chain)
        else:
            raise RowError(
                f"{what} is {brief(items[number - 1])}, not an object, a pair of offsets or a string"
            )
        _describe(span, item, what, {*keys, "step", "position", "message", label_key})
        spans.append(span)
    return spans


def _at_offsets(item: Item, keys: tuple[str, ...], quote: str | None, what: str, chain: Chain) -> Span:
    start = as_integer(item.get(keys[0]), f"the start of {what}")
    end = as_integer(item.get(keys[1]), f"the end of {what}")
    message, base, text = _targets(item, what, chain)[0]
    part = (
        f"message {message}" if message is not None else "the completion" if chain.reply_start else "the text"
    )
    length = len(chain.input_ids or text)
    if start >= end:
        raise RowError(f"{what} is [{start}, {end}), which is empty; its end is exclusive")
    if start < 0 or end > length:
        unit = "token ids" if chain.input_ids else f"characters of {part}"
        raise RowError(f"{what} is [{start}, {end}), outside the {length} {unit}")
    if quote is not None and text and quote.strip() != text[start:end].strip():
        raise RowError(
            f"{what} has the text {brief(quote)}, but [{start}, {end}) of {part} is {brief(text[start:end])}. "
            "Offsets count characters from 0, and the end is exclusive; without them, the text is looked for"
        )
    return Span(base + start, base + end, message=message)


def _targets(item: Item, what: str, chain: Chain) -> list[tuple[int | None, int, str]]:
    """The message, offset and text of each place that a span may point into, the likeliest first."""
    messages, given = chain.messages, item.get("message")
    if messages is None:
        if not is_empty(given):
            raise RowError(f"{what} has a message index, but the chain has no messages")
        return [(None, chain.reply_start or 0, chain.text[chain.reply_start :])]
    if is_empty(given):
        replies = [at for at, turn in enumerate(messages) if usual_role(turn["role"]) == "assistant"]
        if not replies:
            raise RowError(f"{what} has no message index, and the chat has no assistant turn")
        return [(at, 0, messages[at]["content"]) for at in reversed(replies)]
    index = as_integer(given, f"the message index of {what}")
    if not 0 <= index < len(messages):
        raise RowError(f"{what} is in message {index}, but they are 0 to {len(messages) - 1}")
    return [(index, 0, messages[index]["content"])]


def _places(item: Item, quote: str, what: str, chain: Chain) -> list[Span]:
    """Where a string is. Whole words come first, so that "he" is not found in "the"."""
    if not quote.strip():
        raise RowError(f"{what} is empty")
    exact = re.escape(quote.strip())

    def matches(pattern: str) -> Iterator[Span]:
        for message, base, text in _targets(item, what, chain):
            for match in re.finditer(pattern, text):
                yield Span(base + match.start(), base + match.end(), message=message)

    places = list(matches(rf"(?<!\w){exact}(?!\w)")) or list(matches(exact))
    if not places:
        raise RowError(
            f"{what} is {brief(quote)}, which is not in the {'replies' if chain.messages else 'text'}"
        )
    return places


def _describe(span: Span, item: Item, what: str, used: set[str | None]) -> None:
    if not is_empty(item.get("step")):
        span.step = as_integer(item["step"], f"the step of {what}")
        if not 1 <= span.step <= _MAX_STEP:
            raise RowError(f"the step of {what} is {span.step}; steps count from 1")
    span.position = identifier(as_name(item.get("position"), f"the position of {what}"))
    if span.position and keyword(span.position) in _POSITIONS:
        span.position = keyword(span.position)
    span.extra = {key: item[key] for key in sorted(item) if key not in used and item[key] is not None} or None
