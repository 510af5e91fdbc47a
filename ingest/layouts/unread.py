"""Columns that look like what the label judges and are not read, and the options that would read them."""

from __future__ import annotations

import string
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from featurestore.errors import listing
from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.columns import is_none
from ingest.layouts.messages import as_messages, holds_messages, transcript, usual_role
from ingest.layouts.span_cells import holds_spans
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, is_empty, looks_nested, parse_nested
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names

_ROWS_CHECKED = 200
_BY_TURN = (
    "To label each reply, give a column of spans such as "
    '[{"message": 1, "text": "the reply", "label": 0}], and name it with --spans.'
)


def advice(table: Table, read: Sequence[Column | None]) -> list[str]:
    """What else the file may be, when it has no usable label."""
    found = other_layouts(table, read)
    answers = [column.key for column in _text_columns(table) if column not in read]
    if len(answers) > 1:
        found.append(f"If one of {listing(answers)} is right and another wrong, pass --pair RIGHT,WRONG.")
    return found + labels_of_turns(table, read, table.usual(names.LABEL))


def labels_of_turns(table: Table, read: Sequence[Column | None], label: Column | None) -> list[str]:
    chats = next((column for column in read if column and holds_messages(table.first(column))), None)
    if chats is None:
        return []
    if label and looks_nested(table.first(label)):
        return [f"{label} holds lists, and is not read as a label for each turn. {_BY_TURN}"]
    for row in table.rows[:_ROWS_CHECKED]:
        with suppress(RowError):
            if any("label" in message for message in as_messages(chats.of(row), "")):
                return [f"The messages have labels of their own, which are not read. {_BY_TURN}"]
    return []


def other_layouts(table: Table, read: Sequence[Column | None]) -> list[str]:
    """A sentence for each layout that the columns suggest and that needs an option."""
    found = []
    if all(key in table.columns and Column(key) not in read for key in names.PAIR):
        found.append(f"To read {' and '.join(map(repr, names.PAIR))}, pass --pair {','.join(names.PAIR)}.")
    choices = table.usual(names.CHOICES)
    if choices and choices not in read:
        with suppress(RowError):
            if isinstance(parse_nested(table.first(choices)), list | dict):
                found.append(f"To read each of {choices} after the question, pass --choices {choices.key}.")
    if all(key in table.columns and Column(key) not in read for key in "abc"):
        letters = ",".join(takewhile(table.columns.__contains__, string.ascii_lowercase))
        found.append(f"To read each choice after the question, pass --choices {letters}.")
    keys = {column.key for column in read if column}
    for column in map(Column, table.columns):
        if column.key not in keys and any(holds_spans(column.of(row)) for row in table.rows[:_ROWS_CHECKED]):
            found.append(f"To read at the spans in {column}, pass --spans {column.key}.")
    return found


def warn(table: Table, options: ReadOptions, content: Sequence[Column | None], label: Column | None) -> None:
    fields = [name for name in field_names(options.template or "") if name != "text"]
    read = [*filter(None, content), *(table.named(name, "--template") for name in fields)]
    table.warnings += [f"A column is not read. {remedy}" for remedy in other_layouts(table, [*read, label])]
    if not read or any(_is_answer(column) for column in read):
        return
    rows = _some_rows(table)
    is_chat = holds_messages(table.first(read[0]))
    for column in _text_columns(table):
        if column == label or not _is_answer(column):
            continue
        filled = [row for row in rows if not is_empty(column.of(row))]
        if sum(_is_left_out(column, row, read) for row in filled) <= len(filled) / 5:
            continue
        name, question = (".".join((each.key, *each.path)) for each in (column, read[0]))
        remedy = f"--completion {name}"
        if not (is_chat or holds_messages(table.first(column))):
            template = "{text}" if options.text else f"{{{question}}}"
            template = (options.template or template).replace("\n", "\\n")
            remedy = f"--template '{template}\\n{{{name}}}', or {remedy}"
        table.warnings.append(
            f"{column} looks like an answer, and is not read: the model sees only {read[0]}. If the label "
            f"judges the answer, pass {remedy}."
        )


def warn_of_context(table: Table, options: ReadOptions, read: Sequence[Column]) -> None:
    """Of texts that an answer depends on. `read` is every column that the layout or the template uses."""
    words = names.CONTEXT_WORDS | set(names.PROMPT[0] if any(map(_is_answer, read)) else ())
    for column in map(Column, table.columns):
        if column in read or not _ends_in(column, words) or is_none(options.text):
            continue
        texts = [(row, value) for row in _some_rows(table) if not is_empty(value := column.of(row))]
        unseen = [
            value
            for row, value in texts
            if _is_prose(value) and not any(_as_text(value) in _as_text(each.of(row)) for each in read)
        ]
        if len(unseen) > len(texts) / 5:
            template = (options.template or "{text}").replace("\n", "\\n")
            is_chat = any(holds_messages(table.first(each)) for each in read)
            remedy = (
                "add it to the messages" if is_chat else f"pass --template '{{{column.key}}}\\n{template}'"
            )
            table.warnings.append(f"{column} never reaches the model. If the label depends on it, {remedy}.")


def _is_prose(value: Any) -> bool:
    """A text or a list of texts, and not a number or a flag."""
    text = value[0] if isinstance(value, list) and value else value
    return isinstance(text, str) and spelling(text) not in SPELLINGS and any(map(str.isalpha, text))


def _some_rows(table: Table) -> list[Row]:
    return table.rows[:: max(1, len(table.rows) // _ROWS_CHECKED)]


def _ends_in(column: Column, words: Collection[str]) -> bool:
    name = names.normal((column.key, *column.path)[-1]).removesuffix("_text").rstrip("0123456789_")
    last = name.rpartition("_")[2]
    return last in words or last.removesuffix("s") in words


def _is_answer(column: Column) -> bool:
    return _ends_in(column, names.ANSWER_WORDS) or names.normal((column.key, *column.path)[-1]) in names.PAIR


def _text_columns(table: Table) -> list[Column]:
    """Those of text, numbers or messages, at the top or one object down."""
    columns = [Column(key) for key in table.columns if not (key in names.PAIR and _has_pair(table))]
    for column in columns[:]:
        if isinstance(value := table.rows[0].cells.get(column.key), dict):
            columns += [Column(column.key, (inner,)) for inner in value]
    firsts = ((column, table.first(column)) for column in columns if _is_answer(column))
    return [column for column, value in firsts if type(value) in (str, int) or holds_messages(value)]


def _has_pair(table: Table) -> bool:
    return set(names.PAIR) <= set(table.columns)


def _is_left_out(column: Column, row: Row, read: Sequence[Column]) -> bool:
    """Beside a chat that has its reply, a column such as `answer` is a reference."""
    values = [each.of(row) for each in read]
    with suppress(RowError):
        if looks_nested(values[0]) and holds_messages(values[0]):
            return usual_role(as_messages(values[0], "")[-1]["role"]) != "assistant"
    answer = _as_text(column.of(row))
    # A question often names its answer, so only a text that ends in it counts as having it.
    return not any(_as_text(value).rstrip(".").endswith(answer.rstrip(".")) for value in values)


def _as_text(value: Any) -> str:
    with suppress(RowError):
        if holds_messages(value):
            return transcript(as_messages(value, ""))
    return str(value).strip()
