"""What a table's columns hold, going by the options, their names and their values."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence

from ingest.layouts.messages import holds_messages
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, looks_nested
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names


def is_none(option: str | None) -> bool:
    """Whether an option that names a column says that there is none."""
    return option is not None and option.strip().lower() == "none"


def columns_named(table: Table, given: str | Sequence[str] | None, option: str) -> list[Column]:
    """The columns of an option that takes several. A comma parts them, unless a column has it in its name."""
    items = [given] if isinstance(given, str) else given or []
    return [
        table.named(name, option)
        for item in items
        for name in ([item] if {item, names.normal(item)} & set(table.columns) else names.several(item))
    ]


def list_column(table: Table, tiers: names.Tiers) -> Column | None:
    """A column by a usual name, unless it holds something else, such as a count of messages."""
    column = table.usual(tiers)
    return column if column and any(looks_nested(column.of(row)) for row in table.rows) else None


def template_columns(table: Table, options: ReadOptions) -> dict[str, Column]:
    return {
        name: table.named(name, "--template")
        for name in field_names(options.template or "")
        if name != "text"
    }


def template_values(columns: Mapping[str, Column], row: Row) -> dict[str, str]:
    values = {}
    for name, column in columns.items():
        if (value := column.of(row)) is None:
            raise RowError(f"{column} has no value for the template")
        values[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return values


def template_is_text(options: ReadOptions) -> bool:
    """Whether there is a template without {text}, which is filled to make the text."""
    return bool(options.template) and "text" not in field_names(options.template or "")


def chooses_text(table: Table, options: ReadOptions, columns: Collection[Column]) -> bool:
    """Whether the options already say what the text is, or place any of these columns in it."""
    is_placed = any(column in columns for column in template_columns(table, options).values())
    return bool(options.text) or template_is_text(options) or is_placed


def ends_in(column: Column, words: Collection[str]) -> bool:
    """Whether the last word of a column's name, apart from `_text`, a number or a plural, is one of these."""
    last = names.normal(column.name).removesuffix("_text").rstrip("0123456789_").rpartition("_")[2]
    return last in words or last.removesuffix("s") in words


def is_answer(column: Column) -> bool:
    return ends_in(column, names.ANSWER_WORDS) or column.name in names.PAIR


def answer_columns(table: Table) -> list[Column]:
    """The columns of text, numbers or messages that are named like an answer."""
    firsts = ((column, table.first(column)) for column in table.fields() if is_answer(column))
    return [column for column, value in firsts if type(value) in (str, int) or holds_messages(value)]
