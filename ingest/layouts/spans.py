"""A text, messages, token ids or a completion, and the spans in them to read, in any of their usual forms."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

from featurestore.utils.column_names import LABEL, normal
from ingest.layouts import labels
from ingest.layouts.chains import Chain, Kind, Span
from ingest.layouts.content import Layout, completion_column, find_content, list_column
from ingest.layouts.messages import usual_role
from ingest.options import ReadOptions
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
from ingest.readers.table import Ambiguity, Column, Row, Table, is_none, survey

Item = dict[str, Any]  # a span as the file has it

_OFFSETS = [
    ("start", "end"),
    ("char_start", "char_end"),
    ("start_char", "end_char"),
    ("start_offset", "end_offset"),
    ("start_index", "end_index"),
    ("begin", "end"),
]
_QUOTES = ("text", "span", "quote")


def spans(table: Table, options: ReadOptions) -> Layout | None:
    """Content as a statement has it, and a column of spans."""
    column = table.named(options.spans, "spans") if options.spans else list_column(table, [["spans"]])
    if column is None:
        _refuse_unnamed_spans(table)
        return None
    # A column `spans` of objects with a start is the project's own chain file, in which nothing is inferred.
    is_chain_file = not options.spans and all(
        isinstance(each, dict) and "start" in each for each in _written(column, table.rows)
    )
    completion = completion_column(table, options)
    if completion and is_chain_file and not options.completion:
        raise Ambiguity(
            f"The spans may count characters of {completion}, or of the prompt.",
            {"completion": completion.key},
            table.ignoring(completion),
        )
    content = find_content(table, options, completion)
    table.notes.append(
        f"Took spans from {column}. In a chat, offsets without a `message` count in the last reply."
    )
    keys = {key for each in _written(column, table.rows) for key in _as_item(each)}
    usual = [*LABEL[0], *([] if is_chain_file else LABEL[1])]
    if options.label and options.label in keys and normal(options.label) not in table.columns:
        usual, options = [options.label], options.model_copy(update={"label": None})
    label_key = next((key for key in usual if key in keys), "label")
    rows_have_labels = options.label or options.positive or table.usual(LABEL[:1]) not in (None, column)
    only_marks = not (is_chain_file or label_key in keys or rows_have_labels)
    if only_marks:
        table.notes.append("The spans have no labels, so each is 1, and the text outside them is 0.")
    values = [_as_item(each).get(label_key) for each in _written(column, table.rows)]
    label, rule = (None, None) if only_marks else labels.find(table, options, column, values)

    def make(row: Row) -> list[Chain]:
        (chain,), items = content.make(row), [_as_item(each) for each in _in_cell(column, row)]
        chain.label = rule.of(label.of(row)) if label and rule else None
        chain.unmarked_label = 0 if only_marks else None
        chain.spans = list(_placed(items, chain, None if is_none(options.label) else label_key)) or ()
        for number, (span, item) in enumerate(zip(chain.spans, items, strict=True), 1):
            if rule:
                span.label = rule.of(item.get(label_key), f"the label of span {number}")
            elif only_marks:
                span.label = 1
        return [chain]

    kind: Kind = "spans" if values and not completion else content.kind
    means = labels.meaning(options, label.name if label else label_key)
    return Layout(kind, [*content.columns, column], make, label, means, has_spans=True)


def _refuse_unnamed_spans(table: Table) -> None:
    for column in (each for each in table.fields() if not each.path):
        objects = (each for each in _written(column, table.some_rows()) if isinstance(each, dict))
        if any(all(type(item.get(key)) is int for key in keys) for item in objects for keys in _OFFSETS):
            raise Ambiguity(
                f"{column} holds spans, which may be what is to be read.",
                {"spans": column.key},
                table.ignoring(column),
            )


def _written(column: Column, rows: list[Row]) -> Iterator[Any]:
    """Every span of these rows."""
    return (each for written in survey(partial(_in_cell, column), rows) for each in written)


def _in_cell(column: Column, row: Row) -> list[Any]:
    """A row's spans as they are written: objects, pairs of offsets or strings."""
    cell = parse_nested(column.of(row))
    if isinstance(cell, str) and not is_empty(cell) and not looks_nested(cell):
        return [cell]
    if isinstance(cell, dict):
        lists = {key: item for key, item in cell.items() if isinstance(item, list)}
        if _offset_keys(lists) and len({len(item) for item in lists.values()}) == 1:  # a list for each key
            return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]
        return next(iter(lists.values())) if len(lists) == 1 and not _offset_keys(cell) else [cell]
    items = as_list(cell, str(column))
    return [items] if len(items) == 2 and all(type(item) is int for item in items) else items


def _as_item(written: Any) -> Item:
    """A span in any form as an object without nulls. It is empty if it has no such form."""
    if isinstance(written, list) and len(written) in (2, 3):
        written = dict(zip(("start", "end", "label"), written, strict=False))
    if isinstance(written, dict):
        return {key: value for key, value in written.items() if value is not None}
    return {"text": written} if isinstance(written, str) else {}


def _offset_keys(item: Item) -> tuple[str, str] | None:
    return next((keys for keys in _OFFSETS if item.get(keys[0]) is not None), None)


def _placed(items: list[Item], chain: Chain, label_key: str | None) -> Iterator[Span]:
    """The items as spans of their chain, without labels. Without `label_key`, a label is an extra key."""
    strings = [str([item.get(key) for key in ("message", *_QUOTES)]) for item in items]
    n_listed, n_placed = Counter(strings), Counter[str]()
    for number, (item, string) in enumerate(zip(items, strings, strict=True), 1):
        what, quote = f"span {number}", next((key for key in _QUOTES if isinstance(item.get(key), str)), "")
        keys: tuple[str, ...] = _offset_keys(item) or ((quote,) if quote else _OFFSETS[0])
        if not item:
            raise RowError(f"{what} is not an object, a pair of offsets or a string")
        if quote in keys:
            places = _occurrences(item, item[quote], n_listed[string], what, chain)
            span = places[min(n_placed[string], len(places) - 1)]
            n_placed[string] += 1
        else:
            span = _at_offsets(item, keys, item[quote] if quote else None, what, chain)
        span.step = None if is_empty(item.get("step")) else as_integer(item["step"], f"the step of {what}")
        if span.step is not None and not 1 <= span.step < 2**31:  # the catalog's column is 32 bits wide
            raise RowError(f"the step of {what} is {span.step}; steps count from 1")
        span.position = as_name(item.get("position"), f"the position of {what}")
        if span.position and keyword(span.position) in ("intermediate", "final", "answer", "last"):
            span.position = keyword(span.position)
        others = item.keys() - {*keys, "step", "position", "message", label_key}
        span.extra = {key: item[key] for key in sorted(others)} or None
        yield span


def _at_offsets(item: Item, keys: tuple[str, ...], quote: str | None, what: str, chain: Chain) -> Span:
    start, end = (as_integer(item.get(key), f"the {key} of {what}") for key in keys)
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


def _occurrences(item: Item, quote: str, most: int, what: str, chain: Chain) -> list[Span]:
    """Where a string is, which may be `most` times. Whole words come first, so that "he" is not found in "the"."""
    if not quote.strip():
        raise RowError(f"{what} is empty")
    exact = re.escape(quote.strip())
    for pattern in (rf"(?<!\w){exact}(?!\w)", exact):
        places = [
            Span(base + match.start(), base + match.end(), message=message)
            for message, base, text in _targets(item, what, chain)
            for match in re.finditer(pattern, text)
        ]
        if len(places) > most:
            raise RowError(
                f"{what} is {brief(quote)}, which the text has {len(places)} times. Quote more of the text, give "
                "offsets, or list it once for each"
            )
        if places:
            return places
    raise RowError(f"{what} is {brief(quote)}, which is not in the {'replies' if chain.messages else 'text'}")


def _targets(item: Item, what: str, chain: Chain) -> list[tuple[int | None, int, str]]:
    """The message, offset and text of each place that a span may point into, the likeliest first."""
    messages = chain.messages or []
    if not is_empty(item.get("message")):
        index = as_integer(item["message"], f"the message index of {what}")
        if not 0 <= index < len(messages):
            indices = f"they are 0 to {len(messages) - 1}" if messages else "the chain has no messages"
            raise RowError(f"{what} is in message {index}, but {indices}")
        return [(index, 0, messages[index]["content"])]
    if not messages:
        return [(None, chain.reply_start or 0, chain.text[chain.reply_start :])]
    replies = [at for at, turn in enumerate(messages) if usual_role(turn["role"]) == "assistant"]
    if not replies:
        raise RowError(f"{what} has no message index, and the chat has no assistant turn")
    return [(at, 0, messages[at]["content"]) for at in reversed(replies)]
