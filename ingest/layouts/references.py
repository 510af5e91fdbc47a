"""The references in a cell: a text, a list, an object, or several texts with a separator between them."""

from __future__ import annotations

import re
from typing import Any

from ingest.layouts.columns import is_none
from ingest.readers.cells import RowError, brief, is_empty, parse_nested
from ingest.readers.table import Column, Table

_KEYS = ("value", "text", "aliases", "spans")  # of an object, as in TriviaQA, SQuAD and DROP
# What pandas and spreadsheets write where they have no value.
_MISSING = {"NaN", "nan", "n/a", "N/A", "#N/A", "#DIV/0!", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
# Where each separator parts two answers. A slash does not in 3/4, km/h, AC/DC or an address.
_BETWEEN_ANSWERS = {";": r"[^\\];", "|": r"\w ?\| ?\w", "/": r"[^\W\d_]{3}\W?/ ?[^\W\d_]{3}"}


def separator_of(table: Table, column: Column, given: str | None) -> str | None:
    """Return what parts the references of a cell: one that many cells have, or any if the column's name is plural."""
    cells = [cell for cell in map(column.of, table.some_rows()) if isinstance(cell, str)]
    plain = [
        cell for cell in cells if not re.search(r"[\n\\=]|://", cell)
    ]  # no worked solution, formula or address
    counts = {
        mark: sum(bool(re.search(rule, cell)) for cell in plain) for mark, rule in _BETWEEN_ANSWERS.items()
    }
    likeliest = max(counts, key=counts.__getitem__)
    is_named_so = column.name.endswith(("answers", "references", "aliases")) and likeliest != "/"
    is_parted = counts[likeliest] >= (1 if is_named_so else max(3, len(cells) / 4))
    separator = given or (likeliest if is_parted else None)
    if not separator or is_none(separator):
        return None
    table.notes.append(
        f"In {column}, {separator!r} parts references of which any is right; see --answer-separator."
    )
    return separator


def in_cell(cell: Any, separator: str | None = None) -> list[str]:
    """Return a cell's references, each once."""
    value = parse_nested(cell)
    if isinstance(cell, str) and not _has_text(value):  # an interval such as [2, 5], or a set
        value = cell
    if isinstance(value, dict):
        if value.keys().isdisjoint(_KEYS):
            raise RowError(
                f"the answer is {brief(value)}. Name the field that holds it, as --answer COLUMN.FIELD"
            )
        value = [value[key] for key in _KEYS if key in value]
    if isinstance(value, list):
        return list(dict.fromkeys(text for item in value for text in in_cell(item)))
    if isinstance(value, float) and value.is_integer():  # as a column of whole numbers with gaps is saved
        value = int(value)
    if is_empty(value) or str(value).strip() in _MISSING:
        return []
    if not separator:
        return [str(value)]
    between = r"(?<!\d)/|/(?!\d)" if separator == "/" else re.escape(separator)
    return list(dict.fromkeys(filter(None, map(str.strip, re.split(between, str(value))))))


def _has_text(value: Any) -> bool:
    return not (isinstance(value, list) and len(value) > 1) or any(
        isinstance(item, str | list | dict) for item in value
    )
