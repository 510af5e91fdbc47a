"""A file as a table: decompression, and the choice of a parser by content and suffix."""

from __future__ import annotations

import gzip
import io
import os
import re
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from featurestore.errors import InputError, NotFoundError, suggestion
from ingest.options import FileOptions
from ingest.readers import limits
from ingest.readers.arrow import read_parquet
from ingest.readers.cells import RowError, clean
from ingest.readers.delimited import read_delimited
from ingest.readers.json_records import read_json
from ingest.readers.names import several
from ingest.readers.spill import no_room
from ingest.readers.table import Sampler, Table
from ingest.readers.text import REMEDY, head, lines, open_text
from ingest.readers.workbooks import read_workbook

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_SUFFIXES = (*_DELIMITED, *_JSON_LINES, *_PARQUET, ".json", ".txt", ".xlsx", ".xlsm")
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
_PIECE = 1 << 24  # bytes copied at once, and the most that a copy keeps in memory
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an Excel workbook in the old .xls format, or one with a password",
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


def read_file(
    data: str | os.PathLike[str], options: FileOptions, expected: set[str], sampler: Sampler | None = None
) -> Table:
    """`expected` are the column names by which a header or a single record is known."""
    path = Path(os.path.expanduser(data))
    title = os.fsencode(path.name).decode(errors="replace")
    name, suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", title))
    if suffix.lower() not in _SUFFIXES:
        name += suffix
    table = Table(title, name, f"{title} line", header=several(options.columns) or None, sampler=sampler)
    with _opened(path, title, sampled=sampler is not None) as file:
        form = _read(file, suffix.lower(), options.encoding, expected, table)
    table.notes.insert(0, f"Read {title} as {form}.")
    return table


def read_plain_text(path: Path, encoding: str | None, warnings: list[str]) -> str:
    """The whole of a file that is one text, with every line ending in a line feed."""
    with (
        _opened(path, path.name, sampled=False) as file,
        open_text(file, encoding, path.name, warnings) as text,
    ):
        text.reconfigure(newline=None)
        try:
            return str(clean(text.read().lstrip("\ufeff")))
        except RowError as error:
            raise InputError(f"{path} cannot be decoded: {error}.") from None


def _read(file: IO[bytes], suffix: str, encoding: str | None, expected: set[str], table: Table) -> str:
    """Fill `table`, and say how the file was understood."""
    start = file.read(32)
    file.seek(max(0, file.seek(0, os.SEEK_END) - 4))
    if suffix in _PARQUET or start[:4] == file.read() == b"PAR1":
        return read_parquet(file, table)
    if start.startswith(b"PK\x03\x04"):
        return read_workbook(file, table, expected)
    for magic, what in _OTHER_FORMATS.items():
        if start.startswith(magic):
            raise InputError(f"{table.title} is {what}. Save it as {_FORMATS}.")
    with open_text(file, encoding, table.title, table.warnings) as decoded:
        text = _without_fence(decoded)
        if not head(text).strip() and not any(map(str.strip, lines(text, table.title))):
            raise InputError(f"{table.title} is empty. Check that it was saved or downloaded in full.")
        if suffix in (*_JSON_LINES, ".json") or re.match(r'\s*(\[\s*)?\{\s*"', head(text)):
            form = read_json(text, table, expected, by_line=suffix in _JSON_LINES)
        else:
            form = read_delimited(text, table, expected)
        return f"{form}, in {decoded.encoding}"


@contextmanager
def _opened(path: Path, title: str, *, sampled: bool) -> Iterator[IO[bytes]]:
    """The file's bytes, to be read more than once. A failure to read them becomes a message."""
    try:
        limits.check_bytes(path.stat().st_size, title, sampled=sampled)
        with path.open("rb") as file:
            packed = file.peek(2).startswith(b"\x1f\x8b")
            if file.seekable() and not packed:
                yield file
            else:
                with _copied(gzip.GzipFile(fileobj=file) if packed else file, title, sampled) as copy:
                    yield copy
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
    except UnicodeError as error:
        cause = f"valid {error.encoding}" if isinstance(error, UnicodeDecodeError) else f"readable ({error})"
        raise InputError(f"{title} is not {cause}. {REMEDY}") from None


@contextmanager
def _copied(stream: io.BufferedIOBase, title: str, sampled: bool) -> Iterator[IO[bytes]]:
    with tempfile.SpooledTemporaryFile(_PIECE) as copy:
        while piece := stream.read(_PIECE):
            limits.check_bytes(copy.tell() + len(piece), title, sampled=sampled)
            try:
                copy.write(piece)
            except OSError as error:
                raise no_room(error) from None
        copy.seek(0)
        yield copy


def _without_fence(text: IO[str]) -> IO[str]:
    """Text copied with its Markdown code fence. The first line stays, empty, to keep the lines' numbers."""
    opening = re.match(r"```\w*(?=[\r\n])", head(text))
    if not opening:
        return text
    text.seek(0)
    inside = text.read().lstrip("\ufeff")[opening.end() :].rstrip().removesuffix("```")
    return io.StringIO(inside, newline="")
