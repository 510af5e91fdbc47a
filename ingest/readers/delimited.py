"""CSV and TSV: the separator, the header, and rows with their line numbers. Cells stay as written."""

from __future__ import annotations

import csv
import io
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError, LimitError
from ingest.readers import limits
from ingest.readers.cells import RowError
from ingest.readers.names import normal
from ingest.readers.table import Table

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_TOTALS = {"total", "totals", "grand total"}
_HEAD_LINES = 100  # searched for the header


@dataclass(frozen=True)
class _Header:
    separator: str
    padded: bool  # a space follows each separator
    start: int  # index of its first line
    end: int  # index of the line after it
    names: list[str]
    merit: tuple[int, ...]


def read_delimited(text: str, table: Table, expected: set[str]) -> str:
    """Fill `table`, and say how the file was understood."""
    lines = io.StringIO(text, newline="").readlines()
    if '"' not in text:  # so no row takes two lines
        limits.check_rows(len(lines) - sum(map(str.isspace, lines)) - _HEAD_LINES, table.title)
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_BYTES))
    headers = [_find_header(lines[:_HEAD_LINES], separator, expected) for separator in _SEPARATORS]
    header = max(filter(None, headers), key=lambda header: header.merit, default=None)
    if header is None:
        raise InputError(f"{table.title} has no header near its top. Name the columns on its first line.")
    if any(line.strip() for line in lines[: header.start]):
        table.notes.append(f"The header is line {header.start + 1}; what is above it was left out.")
    table.load(_rows(lines, header, table))
    return "one column" if len(header.names) == 1 else f"values between {_SEPARATORS[header.separator]}"


def _records(
    lines: list[str], start: int, separator: str, padded: bool
) -> Iterator[tuple[int, int, list[str] | None]]:
    """`(start, end, cells)` of each record that is not blank. Broken quotes cost one line, given as None."""
    while start < len(lines):
        first = start
        rest = map(lines.__getitem__, range(first, len(lines)))
        reader = csv.reader(rest, delimiter=separator, skipinitialspace=padded, strict=True)
        try:
            for cells in reader:
                end = first + reader.line_num
                if any(map(str.strip, cells)):
                    yield start, end, cells
                start = end
        except csv.Error:
            yield start, start + 1, None
            start += 1


def _find_header(lines: list[str], separator: str, expected: set[str]) -> _Header | None:
    """The first full line that has an expected name; failing that, the first full line."""
    records = [(start, end, cells) for start, end, cells in _records(lines, 0, separator, True) if cells]
    if not records:
        return None
    widths = Counter(len(cells) for *_, cells in records)
    least = 2 if widths[1] <= len(records) / 2 else 1
    full = [record for record in records if sum(bool(cell.strip()) for cell in record[2]) >= least]
    hits = [len(expected.intersection(map(normal, cells))) for *_, cells in full]
    best = next((index for index, count in enumerate(hits) if count), 0)
    if not full or (not any(hits) and expected.intersection(map(normal, records[0][2]))):
        full, hits, best = records, [len(expected.intersection(map(normal, records[0][2])))], 0
    start, end, names = full[best]
    written = "".join(lines[start:end]).rstrip().removesuffix(separator)
    padded = separator in written and written.count(separator) == written.count(separator + " ")
    # One column is read with tabs, so that its commas need no quotes.
    shape = widths[len(names)] if len(names) > 1 else -(separator != "\t")
    return _Header(separator, padded, start, end, names, (hits[best], shape, len(names)))


def _rows(lines: list[str], header: _Header, table: Table) -> Iterator[tuple[int, Any]]:
    names = [name.strip() for name in header.names]
    while not names[-1]:
        names.pop()
    keys, width, n_broken = table.distinct(names), len(names), 0
    tabs = header.separator == "\t"
    for start, end, cells in _records(lines, header.end, header.separator, header.padded):
        if cells is None and tabs and lines[start].count("\t") == width - 1:
            cells = lines[start].rstrip("\r\n").split("\t")  # many writers of TSV never quote
        elif cells is None and (n_broken := n_broken + 1) > limits.MAX_QUOTE_ERRORS:
            raise LimitError(
                f"{table.title} has unmatched quotes in over {limits.MAX_QUOTE_ERRORS:,} rows, such as "
                f"line {start + 1}. Save it again with a CSV writer, or as JSON Lines."
            )
        if end > start + 1 and width > 1 and _look_like_rows(lines[start:end], header.separator, width):
            table.warnings.append(
                f"{table.origin(start + 1)} opens a quote that closes on line {end}, so those lines are "
                "one row. If they are several, put each text in quotes and double the quotes inside it."
            )
        if cells and width > 1 and cells[0].strip().lower() in _TOTALS and _is_end(lines, end, header):
            yield start + 1, RowError("it looks like a row of totals; if it is data, move it up")
        else:
            yield start + 1, _record(cells, keys, header)


def _is_end(lines: list[str], at: int, header: _Header) -> bool:
    return next(_records(lines, at, header.separator, header.padded), None) is None


def _look_like_rows(lines: list[str], separator: str, width: int) -> bool:
    """Commas are too common in prose to tell."""
    return separator != "," and all(line.count(separator) == width - 1 for line in lines)


def _record(cells: list[str] | None, keys: list[str], header: _Header) -> dict[str, str] | RowError:
    if cells is None:
        return RowError('a quote is not closed, or has text after it; write "" for a quote inside quotes')
    if cells == header.names:
        return RowError("it repeats the header")
    if len(cells) < len(keys):
        return RowError(f"it has only {len(cells)} of the header's {len(keys)} columns")
    if len(cells) > len(keys) and any(map(str.strip, cells[len(keys) :])):
        return RowError(
            f"it has {len(cells)} values and the header {len(keys)}; "
            f"put quotes around a text that holds {_SEPARATORS[header.separator]}"
        )
    return dict(zip(keys, cells, strict=False))
