"""Excel workbooks: the sheet that has the data, with each cell as a CSV file would spell it."""

from __future__ import annotations

import warnings
import zipfile
import zlib
from collections.abc import Iterator
from datetime import datetime, time
from itertools import islice
from typing import IO, Any

from featurestore.errors import FeatureStoreError, InputError, LimitError, listing
from ingest.readers import limits
from ingest.readers.delimited import HEAD_ROWS, Header, Record, find_header, header_of, named_rows
from ingest.readers.table import Table

_FULL_CELL = 32_767  # characters; what writes a workbook cuts a longer text to this
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, LookupError, SyntaxError, TypeError, ValueError)


def read_workbook(file: IO[bytes], table: Table, expected: set[str]) -> str:
    """Fill `table`, and say how the file was understood."""
    import openpyxl  # slow to import, and seldom needed

    try:
        if sum(part.file_size for part in zipfile.ZipFile(file).infolist()) > limits.MAX_WORKBOOK_BYTES:
            raise LimitError(
                f"{table.title} unpacks to more than {limits.MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # about styles and charts that it leaves out
            # It gives either a formula or the formula's result, and both are needed to see one with no result.
            values, formulas = (
                openpyxl.load_workbook(file, read_only=True, data_only=flag) for flag in (True, False)
            )
            sheets = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            table.place = f"{table.title} row"
            sheet, header = _data_sheet(sheets, table, expected)
            table.load(named_rows(header, _below(header, sheet, formulas[sheet.title]), table))
    except FeatureStoreError:
        raise
    except _DAMAGE as error:
        raise InputError(
            f"{table.title} is a zip archive that cannot be read as an Excel workbook ({error}). "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None
    return f"the sheet {sheet.title!r} of an Excel workbook"


def _data_sheet(sheets: list[Any], table: Table, expected: set[str]) -> tuple[Any, Record]:
    """The one sheet with an expected column, or with anything at all, and its header."""
    headed: list[tuple[Any, Header]] = []
    for sheet in sheets:
        sheet.reset_dimensions()  # some writers state too few rows
        if header := find_header(islice(_records(sheet), HEAD_ROWS), expected):
            headed.append((sheet, header))
    likely = [(sheet, header) for sheet, header in headed if header.n_expected] or headed
    if not likely:
        raise InputError(f"{table.title} is empty, apart from any hidden sheets. Check that it was saved.")
    if len(likely) > 1:
        raise InputError(
            f"{table.title} has data on the sheets {listing(repr(sheet.title) for sheet, _ in likely)}. "
            "Hide all but one, or save each as its own file."
        )
    sheet, header = likely[0]
    if others := [repr(other.title) for other, _ in headed if other is not sheet]:
        table.notes.append(f"Left out the sheet(s) {listing(others)}, with no column by a usual name.")
    return sheet, header_of(header, islice(_records(sheet), HEAD_ROWS), table, expected)


def _records(sheet: Any) -> Iterator[Record]:
    for number, row in enumerate(sheet.iter_rows(values_only=True), 1):
        if cells := _texts(row):
            yield Record(number, cells)


def _below(header: Record, sheet: Any, formulas: Any) -> Iterator[Record]:
    formulas.reset_dimensions()
    rows = enumerate(zip(sheet.iter_rows(), formulas.iter_rows(), strict=True), 1)
    for number, (row, written) in islice(rows, header.line, None):
        cells, fault = _texts([cell.value for cell in row]), next(filter(None, map(_fault, row, written)), "")
        if cells or fault:
            yield Record(number, cells + [""] * (len(header.cells) - len(cells)), fault=fault)


def _fault(cell: Any, written: Any) -> str | None:
    """Why a cell does not hold what it was meant to. #N/A stays, as the usual mark of a missing value."""
    if written.data_type == "f" and cell.value is None and cell.data_type != "str":
        return f"the formula in {written.coordinate} has no result; open the workbook in Excel and save it"
    if cell.data_type == "e" and cell.value != "#N/A":
        return f"{cell.coordinate} holds the error {cell.value}"
    if isinstance(cell.value, str) and len(cell.value) == _FULL_CELL:
        return f"{cell.coordinate} was cut to the {_FULL_CELL:,} characters that a cell holds; use JSON Lines"
    return None


def _texts(values: Any) -> list[str]:
    """Up to the last cell that is not blank."""
    cells = [_text(value) for value in values]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return str(unescape(value))  # a carriage return is stored as _x000D_
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    return "" if value is None else str(value)
