"""A file as a table: decompression, and the choice of a parser by content and suffix."""

from __future__ import annotations

import gzip
import os
import re
import zlib
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import InputError, NotFoundError, suggestion
from ingest.readers import limits
from ingest.readers.decoding import decode
from ingest.readers.delimited import read_delimited
from ingest.readers.json_text import read_json
from ingest.readers.memory import arrow_records
from ingest.readers.table import Table

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_SUFFIXES = (*_DELIMITED, *_JSON_LINES, *_PARQUET, ".json", ".txt")
_FORMATS = "CSV, TSV, JSON, JSON Lines or Parquet"
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zXZ": "compressed with xz",
    b"BZh9": "compressed with bzip2",
    b"\x80\x04": "a pickle",
    b"\x80\x05": "a pickle",
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"%PDF": "a PDF",
    b"version https://git-lfs": "a Git LFS pointer (git lfs pull fetches the data)",
    b"<!DOCTYPE": "a web page",
}


def read_file(data: str | os.PathLike[str], encoding: str | None, expected: set[str]) -> Table:
    """`expected` are the column names by which a header or a single record is known."""
    path = Path(os.path.expanduser(data))
    title = os.fsencode(path.name).decode(errors="replace")
    name, suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", title))
    if suffix.lower() not in _SUFFIXES:
        name += suffix
    suffix = suffix.lower()
    table = Table(title, name, f"{title} line")
    raw = _contents(path, title)
    if suffix in _PARQUET or (raw.startswith(b"PAR1") and raw.endswith(b"PAR1")):
        _read_parquet(raw, table)
        return table
    for magic, what in _OTHER_FORMATS.items():
        if raw.startswith(magic):
            raise InputError(f"{title} is {what}. Save it as {_FORMATS}.")
    text, encoding = decode(raw, encoding, table)
    del raw
    text = _without_fence(text)
    if not text or text.isspace():
        raise InputError(f"{title} is empty. Check that it was saved or downloaded in full.")
    if suffix in (*_JSON_LINES, ".json") or re.match(r'\s*(\[\s*)?\{\s*"', text):
        layout = read_json(text, table, expected, by_line=suffix in _JSON_LINES)
    else:
        layout = read_delimited(text, table, expected)
    table.notes.insert(0, f"Read {title} as {layout}, in {encoding}.")
    return table


def _contents(path: Path, title: str) -> bytes:
    try:
        limits.check_bytes(path.stat().st_size, title)
        with path.open("rb") as file:
            stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
            pieces, size = [], 0
            while piece := stream.read(1 << 24):
                pieces.append(piece)
                size += len(piece)
                limits.check_bytes(size, title)
            return b"".join(pieces)
    except (FileNotFoundError, NotADirectoryError):
        near = suggestion(path.name, (other.name for other in path.parent.glob("*")))
        raise NotFoundError(f"There is no file {str(path)!r}.{near or ' Check the path.'}") from None
    except IsADirectoryError:
        raise InputError(f"{path} is a folder. Name one {_FORMATS} file.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{title} is a damaged gzip file ({error}). Download or compress it again."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Check its path and permissions."
        ) from None


def _without_fence(text: str) -> str:
    """Text copied with its Markdown code fence. The first line stays, empty, to keep the lines' numbers."""
    opening = re.match(r"```\w*(?=[\r\n])", text)
    return text[opening.end() :].rstrip().removesuffix("```") if opening else text


def _read_parquet(raw: bytes, table: Table) -> None:
    table.place = "row"
    try:
        file = pq.ParquetFile(pa.BufferReader(raw))
        limits.check_rows(file.metadata.num_rows, table.title)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        limits.check_bytes(sum(group.total_byte_size for group in groups), table.title)
        table.load(enumerate(arrow_records(file.schema_arrow.names, file.iter_batches(4096), table), 1))
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{table.title} cannot be read as Parquet ({error}). Save or download it again."
        ) from None
    table.notes.insert(0, f"Read {table.title} as Parquet.")
