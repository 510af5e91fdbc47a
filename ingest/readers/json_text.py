"""JSON and JSON Lines, record by record, so that each keeps its line number."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from featurestore.errors import InputError, LimitError
from ingest.readers import limits, names
from ingest.readers.cells import RowError, too_deep
from ingest.readers.memory import column_records
from ingest.readers.table import Table

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_GAP = re.compile(r"(?:\s+|//[^\n]*)*")
_LINE = re.compile(r"[^\n]*")

Records = list[tuple[int, Any]]


def read_json(text: str, table: Table, expected: set[str], *, by_line: bool) -> str:
    """Fill `table`, and say how the file was understood. `by_line` is what the suffix promises."""
    if "\n" not in text:
        text = text.replace("\r", "\n")
    start = _skip(text, 0)
    if _is_by_line(text, start, by_line):
        limits.check_rows(sum(1 for _ in re.finditer(r"\S[^\n]*", text)), table.title)
        table.load(_lines(text))
        return "JSON Lines"
    try:
        if text.startswith("[", start):
            records, end = _array(text, start, table)
            if (end := _skip(text, end)) < len(text):
                raise json.JSONDecodeError("There is more after the closing bracket", text, end)
        else:
            records = _values(text, start, table)
            if len(records) == 1 and isinstance(records[0][1], dict):
                records = _unwrap(text, records, table, expected)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{table.title} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}. Correct it there, and check that the file is complete."
        ) from None
    except RecursionError:
        raise LimitError(f"In {table.title}, {too_deep()}. Flatten them.") from None
    table.load(records)
    return "JSON"


def _skip(text: str, at: int) -> int:
    gap = _GAP.match(text, at)
    return gap.end() if gap else at


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, at)
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise json.JSONDecodeError("A number has too many digits", text, at) from None


def _is_by_line(text: str, start: int, promised: bool) -> bool:
    """The suffix may mislead either way, and the first line may be a bad row."""
    first = next(_LINE.finditer(text, start))
    after = _skip(text, first.end())
    if after == len(text):
        return promised and not first[0].startswith("[")
    if not isinstance(_line(first[0]), RowError):
        return True
    if first[0].startswith("["):
        return False
    try:
        _decode(text, start)
    except (ValueError, RecursionError):
        return promised or isinstance(_line(next(_LINE.finditer(text, after))[0]), dict)
    return promised and first[0].strip() != "{"  # objects printed over several lines each


def _line(line: str) -> Any:
    line = line.lstrip("\ufeff").strip()
    try:
        value, end = _decode(line, 0)
    except json.JSONDecodeError as error:
        return RowError(f"it is not valid JSON at column {error.colno}: {error.msg.removesuffix(' at')}")
    except RecursionError:
        return too_deep()
    return (
        value if line[end:] in ("", ",") else RowError(f"there is more after the JSON, at column {end + 1}")
    )


def _lines(text: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        if not line.isspace() and not line.startswith("//"):
            yield number, _line(line)


def _array(text: str, start: int, table: Table) -> tuple[Records, int]:
    """The items of the array that opens at `start`, and where it ends."""
    records: Records = []
    line, counted, at = 1, 0, _skip(text, start + 1)
    while not text.startswith("]", at):
        line, counted = line + text.count("\n", counted, at), at
        value, at = _decode(text, at)
        records.append((line, value))
        limits.check_rows(len(records), table.title)
        at = _skip(text, at)
        if text.startswith(",", at):
            at = _skip(text, at + 1)
        elif not text.startswith("]", at):
            raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
    if all(isinstance(value, str) for _, value in records):
        records = [(line, {"text": value}) for line, value in records]
    return records, at + 1


def _values(text: str, at: int, table: Table) -> Records:
    """Values that follow one another, as jq prints them."""
    records: Records = []
    line, counted = 1, 0
    while at < len(text):
        line, counted = line + text.count("\n", counted, at), at
        value, at = _decode(text, at)
        records.append((line, value))
        limits.check_rows(len(records), table.title)
        at = _skip(text, at)
    return records


def _unwrap(text: str, records: Records, table: Table, expected: set[str]) -> Records:
    """A file of one object: a record, records under a key, or a table as pandas writes one."""
    whole = records[0][1]
    if _is_record(whole, expected):
        return records
    lists = [key for key, value in whole.items() if _list_of(value, dict)]
    if lists and not expected.intersection(map(names.normal, whole.keys() - set(lists))):
        if len(lists) > 1:
            raise InputError(
                f"{table.title} has lists of records under {', '.join(lists)}. Save each as its own file."
            )
        table.notes.append(f"The records are those under {lists[0]!r}.")
        return _array(text, _value_start(text, lists[0]), table)[0]
    rows: list[Any]
    if _list_of(whole.get("columns"), str) and _list_of(whole.get("data"), list):
        keys = table.distinct(whole["columns"])
        uneven = RowError(f"it does not have one value for each of the {len(keys)} columns")
        rows = [
            dict(zip(keys, row, strict=True)) if len(row) == len(keys) else uneven for row in whole["data"]
        ]
    elif all(isinstance(value, list) for value in whole.values()):
        rows = list(column_records(whole, table))
    elif not all(isinstance(value, dict) for value in whole.values()):
        return records
    elif expected.intersection(map(names.normal, whole)):
        index = dict.fromkeys(key for column in whole.values() for key in column)
        rows = [{name: column.get(key) for name, column in whole.items()} for key in index]
    else:
        rows = [{"id": key, **row} for key, row in whole.items()]
    table.place = f"{table.title} row"
    return list(enumerate(rows, 1))


def _value_start(text: str, wanted: str) -> int:
    """Where the value of a key of the outermost object begins. The text is known to be valid."""
    at, found = _skip(text, 0), 0
    while text[at] != "}":
        key, at = _decode(text, _skip(text, at + 1))
        at = _skip(text, _skip(text, at) + 1)
        found = at if key == wanted else found
        at = _skip(text, _decode(text, at)[1])
    return found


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
