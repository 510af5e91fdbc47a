"""CSV and TSV: the separator, the header, and rows with their line numbers. Cells stay as written."""

from __future__ import annotations

import csv
import re
import string
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, pairwise
from typing import IO, NamedTuple

from featurestore.errors import InputError, LimitError
from featurestore.utils.target_values import is_binary
from ingest.readers import limits
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, brief
from ingest.readers.names import normal
from ingest.readers.table import Table
from ingest.readers.text import lines

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_TOTALS = {"total", "totals", "grand total"}
# A cell that is hardly a column's name: a number, true or false, or a sentence.
_VALUE = re.compile(r"(?is)[-+]?[0-9.,]+|true|false|.* .*[.!]|.*\?|(\S+\s+){6}.*")
_UNCLOSED = 'a quote is not closed, or has text after it; write "" for a quote inside quotes'
HEAD_ROWS = 100  # searched for the header


class Record(NamedTuple):
    line: int  # its first, from 1
    cells: list[str]
    written: Sequence[str] = ()  # its lines in a text file
    fault: str = ""  # why it is a bad row


class Header(NamedTuple):
    record: Record
    n_expected: int  # of its names
    n_alike: int  # records near it that have as many cells


def read_delimited(text: IO[str], table: Table, expected: set[str]) -> str:
    """Fill `table`, and say how the file was understood."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD))
    top = list(islice(lines(text, table.title), HEAD_ROWS))
    headers = {
        separator: likeliest
        for separator in _SEPARATORS
        if (likeliest := find_header(_records(top, 1, separator, padded=True), expected))
    }
    if not headers:
        raise InputError(f"{table.title} has no header near its top. Name the columns on its first line.")
    separator = max(headers, key=lambda separator: _merit(headers[separator], separator))
    header = header_of(headers[separator], _records(top, 1, separator, padded=True), table, expected)
    written = "".join(header.written).rstrip().removesuffix(separator)
    padded = separator in written and written.count(separator) == written.count(separator + " ")
    start = max(1, header.line + len(header.written))
    records = _records(islice(lines(text, table.title), start - 1, None), start, separator, padded)
    table.load(named_rows(header, _checked(records, _width(header), separator, table), table, separator))
    return "one column" if len(header.cells) == 1 else f"values between {_SEPARATORS[separator]}"


def _records(source: Iterable[str], line: int, separator: str, padded: bool) -> Iterator[Record]:
    """The records that are not blank. Broken quotes cost one line: the parser starts again on the next."""
    source, again = iter(source), deque[str]()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (text := again.popleft() if again else next(source, None)) is not None:
            taken.append(text)
            yield text

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True):
                if any(map(str.strip, cells)):
                    yield Record(line, cells, tuple(taken))
                line += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield Record(line, [], taken[:1], _UNCLOSED)
            line += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def find_header(top: Iterable[Record], expected: set[str]) -> Header | None:
    """The first full record that has an expected name; failing that, the first full one."""
    records = [record for record in top if record.cells]
    if not records:
        return None

    def n_expected(record: Record) -> int:
        return len(expected.intersection(map(normal, record.cells)))

    widths = Counter(len(record.cells) for record in records)
    least = 2 if widths[1] <= len(records) / 2 else 1
    full = [record for record in records if sum(bool(cell.strip()) for cell in record.cells) >= least]
    first = next(filter(n_expected, [*full, records[0]]), (full or records)[0])
    return Header(first, n_expected(first), widths[len(first.cells)])


def header_of(likeliest: Header, top: Iterable[Record], table: Table, expected: set[str]) -> Record:
    """The header that --columns gives, else the file's own, unless that is a row of data."""
    first, given, records = likeliest.record, table.header, list(top)
    table.header = []
    if given and len(given) != len(first.cells):
        raise InputError(
            f"--columns has {len(given)} names, and {table.title} has {len(first.cells)} columns."
        )
    if given and list(map(normal, given)) != list(map(normal, first.cells)):
        return Record(0, given)
    if records[0].line < first.line:
        table.notes.append(f"The header is {table.origin(first.line)}; what is above it was left out.")
    rows = [cells for line, cells, *_ in records if line >= first.line and len(cells) == len(first.cells)]
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    if not likeliest.n_expected and any(
        _VALUE.fullmatch(name) or (name and name in cells) for name, *cells in columns
    ):
        raise Ambiguity(
            f"{table.title} has no header: its first row, {brief(', '.join(first.cells))}, is data. Name its "
            "columns in their order.",
            {"columns": _likely_names(columns, expected)},
        )
    return first


def _likely_names(columns: list[list[str]], expected: set[str]) -> list[str]:
    """Names to suggest for columns without a header, going by what they hold."""
    likely = [f"column_{place}" for place in range(1, len(columns) + 1)]
    if "chain_id" in expected:
        return ["chain_id", *likely[1:-1], "label"]
    if len(columns) > 4 and all(re.fullmatch("[A-Z]?", cell) for cell in columns[-1]):
        return ["question", *string.ascii_uppercase[: len(columns) - 2], "answer"]
    binary = [at for at, cells in enumerate(columns) if is_binary(cells)][-1:]
    others = [at for at in range(len(columns)) if at not in binary]
    texts = [at for at in others if any(map(str.isalpha, "".join(columns[at])))]
    usual = dict.fromkeys(binary, "label")
    if texts and texts[0] != others[-1] and (not binary or "?" in "".join(columns[texts[0]])):
        usual |= {texts[0]: "question", others[-1]: "answer"}
    elif texts:
        usual[max(texts, key=lambda at: len("".join(columns[at])))] = "text"
    return [usual.get(at, name) for at, name in enumerate(likely)]


def _merit(header: Header, separator: str) -> tuple[int, int, int]:
    width = len(header.record.cells)
    # One column is read with tabs, so that its commas need no quotes.
    return header.n_expected, header.n_alike if width > 1 else -(separator != "\t"), width


def _width(header: Record) -> int:
    """Up to the last column that has a name."""
    return max(place for place, name in enumerate(header.cells, 1) if name.strip())


def _checked(records: Iterable[Record], width: int, separator: str, table: Table) -> Iterator[Record]:
    """The records, with a fault for those whose quotes may not have been meant as quotes."""
    n_broken = 0
    for line, cells, written, fault in records:
        # Commas are too common in prose to tell.
        is_rows = separator != "," and all(text.count(separator) == width - 1 for text in written)
        if fault and is_rows and separator == "\t":  # many writers of TSV never quote
            cells, fault = written[0].rstrip("\r\n").split("\t"), ""
        elif is_rows and len(written) > 1 and width > 1:
            fault = (
                f"it opens a quote that closes on line {line + len(written) - 1}, though each line looks like a "
                "row; put each text in quotes, and double the quotes inside it"
            )
        n_broken += not cells
        if n_broken > limits.MAX_QUOTE_ERRORS:
            raise LimitError(
                f"{table.title} has unmatched quotes in over {limits.MAX_QUOTE_ERRORS:,} rows, such as "
                f"line {line}. Save it again with a CSV writer, or as JSON Lines."
            )
        yield Record(line, cells, written, fault)


def named_rows(
    header: Record, records: Iterable[Record], table: Table, separator: str | None = None
) -> Iterator[tuple[int, dict[str, str] | RowError]]:
    """The records below a header, as `Table.load` takes them."""
    keys = table.distinct(name.strip() for name in header.cells[: _width(header)])
    for record, following in pairwise(chain(records, [None])):
        assert record is not None
        if not following and len(keys) > 1 and record.cells and record.cells[0].strip().lower() in _TOTALS:
            yield record.line, RowError("it looks like a row of totals; if it is data, move it up")
        else:
            yield record.line, _named(record, keys, header, separator)


def _named(
    record: Record, keys: list[str], header: Record, separator: str | None
) -> dict[str, str] | RowError:
    cells = record.cells
    if record.fault:
        return RowError(record.fault)
    if cells == header.cells:
        return RowError("it repeats the header")
    if len(cells) < len(keys):
        return RowError(f"it has only {len(cells)} of the header's {len(keys)} columns")
    if len(cells) > len(keys) and any(map(str.strip, cells[len(keys) :])):
        remedy = (
            f"put quotes around a text that holds {_SEPARATORS[separator]}"
            if separator
            else "name every column"
        )
        return RowError(f"it has {len(cells)} values and the header {len(keys)}; {remedy}")
    return dict(zip(keys, cells, strict=False))
