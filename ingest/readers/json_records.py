"""JSON and JSON Lines, record by record, so that each keeps its line number and a large file can be sampled."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

import ijson

from featurestore.errors import FeatureStoreError, InputError, LimitError
from ingest.readers import limits, names
from ingest.readers.cells import RowError, too_deep
from ingest.readers.frames import column_records
from ingest.readers.table import Table
from ingest.readers.text import head, lines, too_long

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_GAP = re.compile(r"(?:[\s\ufeff,]+|//[^\r\n]*)*+")  # between records
_HALF_OF_A_PAIR = re.compile(r"\\u(?<!\\\\u)[dD][89abAB]..(?!\\u[dD][c-fC-F])")

Records = Iterable[tuple[int, Any]]


def read_json(text: IO[str], table: Table, expected: set[str], *, by_line: bool) -> str:
    """Fill `table`, and say how the file was understood. `by_line` is what the suffix promises."""
    is_array = head(text).startswith("[", _after_gap(head(text), 0))
    if _is_by_line(text, table.title, by_line, is_array):
        table.load((number, _line(line)) for number, line in _filled(lines(text, table.title)))
        return "JSON Lines"
    try:
        table.load(_texts_named(_array(text, table)) if is_array else _objects(text, table, expected))
    except RecursionError:
        raise LimitError(f"In {table.title}, {too_deep()}. Flatten them.") from None
    except (FeatureStoreError, UnicodeError):
        raise
    except (ValueError, ijson.JSONError) as error:
        raise InputError(
            f"{table.title} is not valid JSON ({str(error).strip()}). Correct it there, and check that the file "
            "is complete, or save it as JSON Lines."
        ) from None
    return "JSON"


def _after_gap(document: str, at: int) -> int:
    return next(_GAP.finditer(document, at)).end()


def _filled(source: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    return ((number, line) for number, line in enumerate(source, 1) if not _GAP.fullmatch(line))


def _is_by_line(text: IO[str], title: str, promised: bool, is_array: bool) -> bool:
    """The suffix may mislead either way, and the first line may be a bad row."""
    # An array's one line may be the whole of a large file.
    source = io.StringIO(head(text), newline="") if is_array else lines(text, title)
    top = [line for _, line in islice(_filled(source), 2)]
    if len(top) == 2 and not isinstance(_line(top[0]), RowError):
        return True
    return promised and not is_array and "{" not in map(str.strip, top[:1])


def _line(line: str) -> Any:
    line = line.lstrip("\ufeff").strip()
    try:
        return _DECODER.decode(line.removesuffix(","))
    except ValueError as error:
        return RowError(f"it is not valid JSON: {str(error).replace('line 1 ', '')}")
    except RecursionError:
        return too_deep()


def _whole(text: IO[str]) -> str | None:
    """The file's text, unless it is too long to parse at once."""
    text.seek(0)
    document = text.read(limits.MAX_RECORD + 1)
    return document if len(document) <= limits.MAX_RECORD else None


def _values(document: str, at: int, closing: str) -> Iterator[tuple[int, Any]]:
    """The values from `at` to the end of the file, which is `closing`, each with its line."""
    line, counted = 1, 0
    at = _after_gap(document, at)
    while document[at : at + 1] != closing:
        line, counted = line + document.count("\n", counted, at), at
        value, end = _DECODER.raw_decode(document, at)
        yield line, value
        at = _after_gap(document, end)
    if _after_gap(document, at + len(closing)) < len(document):
        raise json.JSONDecodeError("There is more after the closing bracket", document, at)


def _array(text: IO[str], table: Table) -> Iterator[tuple[int, Any]]:
    """A large array is streamed, by a parser that knows no lines, comments or NaN."""
    if (document := _whole(text)) is not None:
        return _values(document, _after_gap(document, 0) + 1, "]")
    text.seek(0)
    table.place = f"{table.title} row"
    return enumerate(ijson.items(ijson.from_iter(_pieces(text)), "item", use_float=True), 1)


def _pieces(text: IO[str]) -> Iterator[bytes]:
    """The text for ijson, which would turn half of an emoji into a question mark."""
    while piece := text.read(1 << 16):
        while "\\" in piece[-6:] and (more := text.read(1 << 10)):  # lest it end within an escape or a pair
            piece += more
        if half := _HALF_OF_A_PAIR.search(piece):
            raise ValueError(f"{half[0]} is half of a character")
        yield piece.encode()


def _objects(text: IO[str], table: Table, expected: set[str]) -> Records:
    """Objects that follow one another, as jq prints them, or one that holds the records."""
    if (document := _whole(text)) is None:
        raise too_long(table.title, 1)
    records = _values(document, 0, "")
    first = list(islice(records, 2))
    is_one_object = len(first) == 1 and isinstance(first[0][1], dict)
    return _unwrap(first, table, expected) if is_one_object else chain(first, records)


def _texts_named(items: Iterator[tuple[int, Any]]) -> Records:
    """An array that begins with two strings, or is one, is a column of texts."""
    first = list(islice(items, 2))
    if not all(isinstance(value, str) for _, value in first):
        return chain(first, items)
    return (
        (line, {"text": value} if isinstance(value, str) else value) for line, value in chain(first, items)
    )


def _unwrap(records: list[tuple[int, Any]], table: Table, expected: set[str]) -> Records:
    """A file of one object: a record, records under a key, or a table as pandas writes one."""
    whole = records[0][1]
    if _is_record(whole, expected):
        return records
    rows: Iterable[Any]
    lists = [key for key, value in whole.items() if _list_of(value, dict)]
    if lists and not expected.intersection(map(names.normal, whole.keys() - set(lists))):
        if len(lists) > 1:
            raise InputError(
                f"{table.title} has lists of records under {', '.join(lists)}. Save each as its own file."
            )
        table.notes.append(f"The records are those under {lists[0]!r}.")
        rows = whole[lists[0]]
    elif _list_of(whole.get("columns"), str) and _list_of(whole.get("data"), list):
        keys = table.distinct(whole["columns"])
        uneven = RowError(f"it does not have one value for each of the {len(keys)} columns")
        rows = [
            dict(zip(keys, row, strict=True)) if len(row) == len(keys) else uneven for row in whole["data"]
        ]
    elif all(isinstance(value, list) for value in whole.values()):
        rows = column_records(whole, table)
    elif not all(isinstance(value, dict) for value in whole.values()):
        return records
    elif expected.intersection(map(names.normal, whole)):
        index = dict.fromkeys(key for column in whole.values() for key in column)
        rows = [{name: column.get(key) for name, column in whole.items()} for key in index]
    else:
        rows = [{"id": key, **row} for key, row in whole.items()]
    table.place = f"{table.title} row"
    return enumerate(rows, 1)


def _list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _is_record(whole: dict[str, Any], expected: set[str]) -> bool:
    for key, value in whole.items():
        name = names.normal(key)
        if name in expected and not isinstance(value, list | dict):
            return True
        if name in names.flat(names.MESSAGES) and _list_of(value, dict):
            return not expected.intersection(value[0].keys() - {"content", "label"})
        if name == "input_ids" and _list_of(value, int):
            return True
    return False
