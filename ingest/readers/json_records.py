"""JSON and JSON Lines, record by record, so that each keeps its line number and a large file can be sampled."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from featurestore.errors import InputError, LimitError
from ingest.readers import limits, names
from ingest.readers.cells import RowError, too_deep
from ingest.readers.memory import column_records
from ingest.readers.table import Table
from ingest.readers.text import head, lines, too_long

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_GAP = re.compile(r"(?:[\s\ufeff]+|//[^\r\n]*)*+")
_PIECE = 1 << 20  # characters read at once
_TOKEN = 20  # an error this near the window's end may be only a word, number or escape that it cuts

Records = Iterable[tuple[int, Any]]


def read_json(text: IO[str], table: Table, expected: set[str], *, by_line: bool) -> str:
    """Fill `table`, and say how the file was understood. `by_line` is what the suffix promises."""
    if _is_by_line(text, table.title, by_line):
        limits.check_rows(sum(1 for _ in _filled(lines(text, table.title))), table.title)
        table.load((number, _line(line)) for number, line in _filled(lines(text, table.title)))
        return "JSON Lines"
    document = _Document(text, table.title)
    if document.peek() == "[":
        records = _texts_named(document.items())
    else:
        records = document.values()
        first = list(islice(records, 2))
        is_one_object = len(first) == 1 and isinstance(first[0][1], dict)
        records = _unwrap(first, table, expected) if is_one_object else chain(first, records)
    table.load(records)
    return "JSON"


def _filled(source: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers."""
    return ((number, line) for number, line in enumerate(source, 1) if not _GAP.fullmatch(line))


def _is_by_line(text: IO[str], title: str, promised: bool) -> bool:
    """The suffix may mislead either way, and the first line may be a bad row."""
    is_array = _Document(text, title).peek() == "["  # whose one line may be the whole of a large file
    source = io.StringIO(head(text), newline="") if is_array else lines(text, title)
    top = [line for _, line in islice(_filled(source), 2)]
    if len(top) < 2:
        return promised and not is_array
    if not isinstance(_line(top[0]), RowError):
        return True
    if is_array:
        return False
    try:
        next(_Document(text, title).values())
    except (InputError, LimitError):
        return promised or isinstance(_line(top[1]), dict)
    return promised and top[0].strip() != "{"  # objects printed over several lines each


def _decode(text: str, at: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, at)
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise json.JSONDecodeError("A number has too many digits", text, at) from None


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


class _Document:
    """JSON of any length, parsed a value at a time from a window that moves through the file."""

    def __init__(self, text: IO[str], title: str) -> None:
        self._newline = "\r" if re.search(r"\r[^\n]", top := head(text)) and "\n" not in top else "\n"
        text.seek(0)
        self._text, self._title = text, title
        self._window, self._at = "", 0
        self._line, self._column = 1, 1  # of `_at`

    def peek(self) -> str:
        """The next character that is not a space or a comment; nothing at the end of the file."""
        while True:
            end = next(_GAP.finditer(self._window, self._at)).end()
            if end + 1 < len(self._window) or not self._extend():  # + 1, lest the window part two slashes
                self._advance(end)
                return self._window[self._at : self._at + 1]

    def values(self) -> Iterator[tuple[int, Any]]:
        """Values that follow one another, as jq prints them."""
        while self.peek():
            yield self._line, self._value()

    def items(self) -> Iterator[tuple[int, Any]]:
        """The items of the array that the file is."""
        self._advance(self._at + 1)
        while self.peek() != "]":
            yield self._line, self._value()
            if self.peek() == ",":
                self._advance(self._at + 1)
            elif self.peek() != "]":
                raise self._invalid("Expecting ',' or ']'", self._at)
        self._advance(self._at + 1)
        if self.peek():
            raise self._invalid("There is more after the closing bracket", self._at)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._window, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._window) - _TOKEN
                if not (is_cut and self._extend()):
                    raise self._invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise LimitError(f"In {self._title}, {too_deep()}. Flatten them.") from None
            else:
                if end < len(self._window) - _TOKEN or not self._extend():  # a number may go on
                    self._advance(end)
                    return value

    def _extend(self) -> bool:
        """Double what is left of the window. At the end of the file, nothing changes."""
        left = len(self._window) - self._at
        if left > limits.MAX_RECORD:
            raise too_long(self._title, self._line)
        if more := self._text.read(min(max(left, _PIECE), limits.MAX_RECORD + 1 - left)):
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        last = self._window.rfind(self._newline, self._at, to)
        self._line += self._window.count(self._newline, self._at, to)
        self._column = to - last if last >= 0 else self._column + to - self._at
        self._at = to

    def _invalid(self, cause: str, at: int) -> InputError:
        self._advance(at)
        return InputError(
            f"{self._title} is not valid JSON at line {self._line}, column {self._column}: {cause}. "
            "Correct it there, and check that the file is complete."
        )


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
