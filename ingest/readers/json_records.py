"""JSON and JSON Lines, record by record, so that each keeps its line number and a large file can be sampled."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from featurestore.errors import InputError, LimitError
from featurestore.utils.column_names import MESSAGES, normal
from ingest.readers import limits
from ingest.readers.cells import TOO_DEEP, RowError
from ingest.readers.frames import column_records
from ingest.readers.table import Table

_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string has only one meaning
_GAP = re.compile(r"(?:[\s\ufeff,]+|//[^\r\n]*)*+")  # between records

Records = Iterator[tuple[int, Any]]


def read_json(text: IO[str], head: str, lines: Iterator[str], table: Table, *, by_line: bool) -> str:
    """Fill `table`, and say how the file was understood.

    Args:
        text: The open file.
        head: Its beginning.
        lines: Its lines, none of which has been taken yet.
        table: The table to fill.
        by_line: Whether the suffix promises JSON Lines. It may mislead either way.
    """
    is_array, filled = head.startswith("[", _after_gap(head, 0)), _filled(lines)
    # An array's one line may be the whole of a large file.
    top = list(islice(_filled(io.StringIO(head, newline="")) if is_array else filled, 2))
    is_promised = by_line and not is_array and not (top and top[0][1].strip() == "{")
    if is_promised or (len(top) == 2 and not isinstance(_parsed_line(top[0][1]), RowError)):
        table.load((number, _parsed_line(line)) for number, line in chain([] if is_array else top, filled))
        return "JSON Lines"
    try:
        table.load(_records(text, is_array, table))
    except RecursionError:
        raise LimitError(f"In {table.title}, {TOO_DEEP}. Flatten them.") from None
    return "JSON"


def _invalid(table: Table, cause: object) -> InputError:
    return InputError(
        f"{table.title} is not valid JSON ({str(cause).strip()}). Correct it there, and check that the file is "
        "complete, or save it as JSON Lines."
    )


def _after_gap(document: str, at: int) -> int:
    return next(_GAP.finditer(document, at)).end()


def _filled(lines: Iterable[str]) -> Records:
    """The lines that are neither blank nor comments, with their numbers."""
    return ((number, line) for number, line in enumerate(lines, 1) if not _GAP.fullmatch(line))


def _parsed_line(line: str) -> Any:
    try:
        return _DECODER.decode(line.lstrip("\ufeff").strip().removesuffix(","))
    except (ValueError, RecursionError) as error:
        return RowError(f"it is not valid JSON: {str(error).replace('line 1 ', '')}")


def _records(text: IO[str], is_array: bool, table: Table) -> Records:
    """Those of an array, of objects that follow one another as jq prints them, or of one object that holds them."""
    text.seek(0)
    document = text.read(limits.MAX_RECORD + 1)
    if is_array and len(document) > limits.MAX_RECORD:
        values = _streamed(text, table)
    else:
        unit = "characters in the value that begins on line 1"
        limits.check(table.title, len(document), limits.MAX_RECORD, unit, "Save it as JSON Lines.")
        values = _values(document, "]" if is_array else "", table)
    first = list(islice(values, 2))
    records = chain(first, values)
    if is_array and all(isinstance(value, str) for _, value in first):
        return ((line, {"text": value} if isinstance(value, str) else value) for line, value in records)
    is_one_object = not is_array and len(first) == 1 and isinstance(first[0][1], dict)
    if not is_one_object or (rows := _rows_within(first[0][1], table)) is None:
        return records
    table.place = f"{table.title} row"
    return enumerate(rows, 1)


def _values(document: str, closing: str, table: Table) -> Records:
    """The values up to `closing`, which ends the file, each with its line."""
    line, counted = 1, 0
    at = _after_gap(document, _after_gap(document, 0) + len(closing))
    while document[at : at + 1] != closing:
        line, counted = line + document.count("\n", counted, at), at
        try:
            value, end = _DECODER.raw_decode(document, at)
        except ValueError as error:
            raise _invalid(table, error) from None
        yield line, value
        at = _after_gap(document, end)
    if _after_gap(document, at + len(closing)) < len(document):
        raise _invalid(table, "there is more after the closing bracket")


def _streamed(text: IO[str], table: Table) -> Records:
    """The items of an array that is too long to parse at once, by a parser that knows no lines, comments or NaN."""
    import ijson

    def pieces() -> Iterator[bytes]:
        while piece := text.read(1 << 16):
            while "\\" in piece[-6:] and (
                more := text.read(1 << 10)
            ):  # lest it end within an escape or a pair
                piece += more
            # ijson would turn half of an emoji into a question mark.
            if half := re.search(r"\\u(?<!\\\\u)[dD][89abAB]..(?!\\u[dD][c-fC-F])", piece):
                raise _invalid(table, f"{half[0]} is half of a character")
            yield piece.encode()

    text.seek(0)
    table.place = f"{table.title} row"
    try:
        yield from enumerate(ijson.items(ijson.from_iter(pieces()), "item", use_float=True), 1)
    except ijson.JSONError as error:
        raise _invalid(table, error) from None


def _rows_within(whole: dict[str, Any], table: Table) -> Iterable[Any] | None:
    """The records under an object's key, or those of a table as pandas writes one. None if it is itself a record."""
    if any(_marks_a_record(normal(key), value, table.expected) for key, value in whole.items()):
        return None
    lists = [key for key, value in whole.items() if _is_list_of(value, dict)]
    if lists and not table.n_expected(whole.keys() - set(lists)):
        if len(lists) > 1:
            raise InputError(
                f"{table.title} has lists of records under {', '.join(lists)}. Save each as its own file."
            )
        table.notes.append(f"The records are those under {lists[0]!r}.")
        return list(whole[lists[0]])
    if _is_list_of(whole.get("columns"), str) and _is_list_of(whole.get("data"), list):
        return table.keyed(whole["columns"], whole["data"])
    if all(isinstance(value, list) for value in whole.values()):
        return column_records(whole, table)
    if not all(isinstance(value, dict) for value in whole.values()):
        return None
    if table.n_expected(whole):
        index = dict.fromkeys(key for column in whole.values() for key in column)
        return [{name: column.get(key) for name, column in whole.items()} for key in index]
    return [{"id": key, **row} for key, row in whole.items()]


def _is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, kind) for item in value)


def _marks_a_record(name: str, value: Any, expected: set[str]) -> bool:
    """Whether a key and its value are one row's cell, and not a column or a list of rows."""
    if name in chain(*MESSAGES) and _is_list_of(value, dict):
        return expected.isdisjoint(value[0].keys() - {"content", "label"})
    is_single = not isinstance(value, list | dict) or (name == "input_ids" and _is_list_of(value, int))
    return name in expected and is_single
