"""CSV, TSV and Excel: the header, and the rows below it with their line numbers. Cells stay as written."""

import csv
import re
import string
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from itertools import chain, islice, pairwise, tee
from typing import IO, Any, NamedTuple

from featurestore.errors import FeatureStoreError, InputError, listing
from featurestore.utils.column_names import normal
from featurestore.utils.labels import is_binary
from ingest.readers import limits
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Ambiguity, Table

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEAD_ROWS = 100  # searched for the header
# A cell that is hardly a column's name: a number, true or false, or a sentence.
_VALUE = re.compile(r"(?is)[-+]?[0-9.,]+|true|false|.* .*[.!]|.*\?|(\S+\s+){6}.*")
_FULL_CELL = 32_767  # characters; what writes a workbook cuts a longer text to this
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)


class _Record(NamedTuple):
    line: int  # its first, from 1
    cells: list[str]
    written: Sequence[str] = ()  # its lines in a text file
    fault: str = ""  # why it is a bad row

    @property
    def width(self) -> int:
        """Up to the last cell that is not blank."""
        return max((place for place, cell in enumerate(self.cells, 1) if cell.strip()), default=0)


def read_delimited(lines: Iterator[str], table: Table) -> str:
    """Fill `table` from the lines of a CSV or TSV file, and say how the file was understood."""
    csv.field_size_limit(max(csv.field_size_limit(), limits.MAX_RECORD))
    head = list(islice(lines, _HEAD_ROWS))

    def top(separator: str) -> list[_Record]:
        return [record for record in _parsed(head, 1, separator, is_padded=True) if record.cells]

    separator = max(filter(top, _SEPARATORS), key=lambda mark: _merit(top(mark), mark, table), default="")
    if not separator:
        raise InputError(f"{table.title} has no header near its top. Name the columns on its first line.")
    header = _header(top(separator), table)
    written = "".join(header.written).rstrip().removesuffix(separator)
    is_padded = separator in written and written.count(separator) == written.count(separator + " ")
    start = max(1, header.line + len(header.written))
    records = _parsed(chain(head[start - 1 :], lines), start, separator, is_padded)
    remedy = f"put quotes around a text that holds {_SEPARATORS[separator]}"
    table.load(_named(header, _quotes_checked(records, header.width, separator, table), table, remedy))
    return "one column" if len(header.cells) == 1 else f"values between {_SEPARATORS[separator]}"


def _parsed(lines: Iterable[str], line: int, separator: str, is_padded: bool) -> Iterator[_Record]:
    """The records that are not blank. Broken quotes cost one line: the parser starts again on the next."""
    while True:
        ahead, lines = tee(lines)  # `lines` stays at the start of the record that is being parsed
        reader, start = csv.reader(ahead, delimiter=separator, skipinitialspace=is_padded, strict=True), line
        try:
            for cells in reader:
                written = list(islice(lines, start + reader.line_num - line))
                if any(map(str.strip, cells)):
                    yield _Record(line, cells, written)
                line += len(written)
            return
        except csv.Error:
            fault = 'a quote is not closed, or has text after it; write "" for a quote inside quotes'
            yield _Record(line, [], [next(lines)], fault)
            line += 1


def _merit(top: list[_Record], separator: str, table: Table) -> tuple[int, int, int]:
    """How well a separator fits. One column is read with tabs, so that its commas need no quotes."""
    names = _first_row(top, table).cells
    n_alike = sum(len(record.cells) == len(names) for record in top)
    return table.n_expected(names), n_alike if len(names) > 1 else -(separator != "\t"), len(names)


def _quotes_checked(
    records: Iterable[_Record], width: int, separator: str, table: Table
) -> Iterator[_Record]:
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
        elif fault:
            n_broken += 1
            unit = f"rows with unmatched quotes, such as line {line}"
            limits.check(table.title, n_broken, limits.MAX_QUOTE_ERRORS, unit, "Save it with a CSV writer.")
        yield _Record(line, cells, written, fault)


def read_workbook(file: IO[bytes], table: Table) -> str:
    """Fill `table` from the one visible sheet that has the data, and say how the file was understood."""
    import openpyxl  # slow to import, and seldom needed

    table.place = f"{table.title} row"
    try:
        size = sum(part.file_size for part in zipfile.ZipFile(file).infolist())
        limits.check(table.title, size, limits.MAX_WORKBOOK_BYTES, "bytes unpacked", "Save it as CSV.")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and charts that it leaves out
            # It gives either a formula or the formula's result, and both are needed to see one with no result.
            values, formulas = (
                openpyxl.load_workbook(file, read_only=True, data_only=flag) for flag in (True, False)
            )
            visible = [sheet.title for sheet in values.worksheets if sheet.sheet_state == "visible"]
            tops = {name: list(islice(_rows(values[name], formulas[name]), _HEAD_ROWS)) for name in visible}
            name = _data_sheet({name: top for name, top in tops.items() if top}, table)
            header = _header(tops[name], table)
            rows = _rows(values[name], formulas[name], len(header.cells))
            table.load(
                _named(header, (row for row in rows if row.line > header.line), table, "name every column")
            )
    except FeatureStoreError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{table.title} is a zip archive that cannot be read as an Excel workbook ({error}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None
    return f"the sheet {name!r} of an Excel workbook"


def _data_sheet(tops: dict[str, list[_Record]], table: Table) -> str:
    """Of the sheets that are not empty, the one with an expected column."""
    likely = [name for name, top in tops.items() if table.n_expected(_first_row(top, table).cells)] or [*tops]
    if not likely:
        raise InputError(f"{table.title} is empty, apart from any hidden sheets. Check that it was saved.")
    if len(likely) > 1:
        raise InputError(
            f"{table.title} has data on the sheets {listing(map(repr, likely))}. "
            "Hide all but one, or save each as its own file."
        )
    if others := [repr(name) for name in tops if name not in likely]:
        table.notes.append(f"Left out the sheet(s) {listing(others)}, with no column by a usual name.")
    return likely[0]


def _rows(values: Any, formulas: Any, least_width: int = 0) -> Iterator[_Record]:
    """A sheet's rows that are not blank, without the blank cells at their end."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # some writers state too few rows
    for number, (row, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        fault = next(filter(None, map(_lost_value, row, written)), "")
        record = _Record(number, [_as_in_csv(cell.value) for cell in row], fault=fault)
        if (width := record.width) or fault:
            yield record._replace(cells=record.cells[:width] + [""] * (least_width - width))


def _lost_value(cell: Any, written: Any) -> str | None:
    """Why a cell does not hold what it was meant to. #N/A stays, as the usual mark of a missing value."""
    if written.data_type == "f" and cell.value is None and cell.data_type != "str":
        return f"the formula in {written.coordinate} has no result; open the workbook in Excel and save it"
    if cell.data_type == "e" and cell.value != "#N/A":
        return f"{cell.coordinate} holds the error {cell.value}"
    if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
        return f"{cell.coordinate} was cut to the {_FULL_CELL:,} characters that a cell holds; use JSON Lines"
    return None


def _as_in_csv(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(unescape(str(value)))  # a carriage return is stored as _x000D_


def _first_row(top: list[_Record], table: Table) -> _Record:
    """Below any title, the first full record that has an expected name; failing that, the first full one."""
    least = 2 if sum(len(record.cells) == 1 for record in top) <= len(top) / 2 else 1
    full = [record for record in top if sum(bool(cell.strip()) for cell in record.cells) >= least]
    return next((record for record in [*full, top[0]] if table.n_expected(record.cells)), (full or top)[0])


def _header(top: list[_Record], table: Table) -> _Record:
    """The header that --columns gives, else the file's own, unless that is a row of data."""
    first, given = _first_row(top, table), table.given_header
    table.given_header = []
    if given and len(given) != len(first.cells):
        raise InputError(
            f"--columns has {len(given)} names, and {table.title} has {len(first.cells)} columns."
        )
    if given and list(map(normal, given)) != list(map(normal, first.cells)):
        return _Record(0, given)
    if top[0].line < first.line:
        table.notes.append(f"The header is {table.origin(first.line)}; what is above it was left out.")
    rows = [cells for line, cells, *_ in top if line >= first.line and len(cells) == len(first.cells)]
    columns = [[cell.strip() for cell in column] for column in zip(*rows, strict=True)]
    is_data = any(_VALUE.fullmatch(name) or (name and name in cells) for name, *cells in columns)
    if is_data and not table.n_expected(first.cells):
        raise Ambiguity(
            f"{table.title} has no header: its first row, {brief(', '.join(first.cells))}, is data. Name its "
            "columns in their order.",
            {"columns": _likely_names(columns, table.expected)},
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


def _named(
    header: _Record, records: Iterable[_Record], table: Table, remedy: str
) -> Iterator[tuple[int, Any]]:
    """The records below a header, as `Table.load` takes them. `remedy` is for one with too many cells."""
    keys = table.distinct(name.strip() for name in header.cells[: header.width])
    for (line, cells, _, fault), following in pairwise(chain(records, [_Record(0, [])])):
        if (
            not following.line
            and len(keys) > 1
            and cells
            and re.fullmatch("(?i)totals?|grand total", cells[0].strip())
        ):
            fault = "it looks like a row of totals; if it is data, move it up"
        elif cells == header.cells:
            fault = "it repeats the header"
        elif 0 < len(cells) < len(keys):
            fault = f"it has only {len(cells)} of the header's {len(keys)} columns"
        elif any(map(str.strip, cells[len(keys) :])):
            fault = f"it has {len(cells)} values and the header {len(keys)}; {remedy}"
        yield line, RowError(fault) if fault else dict(zip(keys, cells, strict=False))
