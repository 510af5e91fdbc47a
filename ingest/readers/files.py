"""A user's data as a table: decompression, decoding, and the choice of a parser by content and suffix."""

from __future__ import annotations

import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from featurestore.errors import InputError, NotFoundError, suggestion
from ingest.options import FileOptions
from ingest.readers import limits
from ingest.readers.delimited import read_delimited
from ingest.readers.frames import read_memory, read_parquet
from ingest.readers.json_records import read_json
from ingest.readers.names import several
from ingest.readers.table import Sampler, Table
from ingest.readers.text import head, lines, too_long
from ingest.readers.workbooks import read_workbook

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_PARQUET = (".parquet", ".pq")
_SUFFIXES = (*_DELIMITED, *_JSON_LINES, *_PARQUET, ".json", ".txt", ".xlsx", ".xlsm")
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
_ENCODINGS = (
    "Save it as UTF-8, or name its encoding with --encoding: cp1252 for Western European text from Windows, "
    "cp1250 for Central European, cp1251 for Cyrillic, utf-16 if it begins with \\xff\\xfe, and so on."
)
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


def read_table(data: Any, options: FileOptions, expected: set[str], sampler: Sampler | None = None) -> Table:
    """Return the rows of a file, or of a table in memory.

    Args:
        data: A path, or what `read_memory` takes.
        options: How the file was saved.
        expected: The column names by which a header or a single record is known.
        sampler: Given where only a sample is wanted, so that the data may be larger.

    Raises:
        InputError: If the data cannot be read, or has no row that can.
    """
    table = Table(header=several(options.columns), sampler=sampler)
    if isinstance(data, str | os.PathLike):
        _read_file(Path(data).expanduser(), options.encoding, expected, table)
    else:
        read_memory(data, table)
    if table.header:
        raise InputError(f"{table.title} names its own columns. Leave out --columns.")
    if not table.rows:
        reasons = "".join(f"\n  {table.origin(line)}: {reason}" for line, reason in table.bad[:20])
        raise InputError(f"{table.title} has no rows of data. Check that it is the one you meant.{reasons}")
    table.ignore(options.ignore)
    return table


def read_plain_text(path: Path, encoding: str | None) -> str:
    """Return the whole of a file that is one text, with every line ending in a line feed."""
    with _opened(path, path.name, sampled=False) as file:
        text = _decoded(file, encoding, path.name, newline=None).read(limits.MAX_RECORD + 1)
    if len(text) > limits.MAX_RECORD:
        raise too_long(path.name, 1)
    return text.lstrip("\ufeff")


def _read_file(path: Path, encoding: str | None, expected: set[str], table: Table) -> None:
    table.title = os.fsencode(path.name).decode(errors="replace")
    stem, suffix = os.path.splitext(re.sub(r"(?i)\.gz$", "", table.title))
    table.name = stem if suffix.lower() in _SUFFIXES else stem + suffix
    table.place, suffix = f"{table.title} line", suffix.lower()
    with _opened(path, table.title, sampled=table.sampler is not None) as file:
        start = file.read(32)
        if other := [what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic)]:
            raise InputError(f"{table.title} is {other[0]}. Save it as {_FORMATS}.")
        if suffix in _PARQUET or start.startswith(b"PAR1\x15"):
            form = read_parquet(file, table)
        elif start.startswith(b"PK\x03\x04"):
            form = read_workbook(file, table, expected)
        else:
            text = _decoded(file, encoding, table.title, newline="")
            form = _read_text(_without_fence(text), suffix, expected, table)
    table.notes.insert(0, f"Read {table.title} as {form}.")


def _read_text(text: IO[str], suffix: str, expected: set[str], table: Table) -> str:
    if not head(text).strip() and not any(map(str.strip, lines(text, table.title))):
        raise InputError(f"{table.title} is empty. Check that it was saved or downloaded in full.")
    if suffix in (*_JSON_LINES, ".json") or re.match(r'\s*(\[\s*)?\{\s*"', head(text)):
        return read_json(text, table, expected, by_line=suffix in _JSON_LINES)
    return read_delimited(text, table, expected)


def _decoded(file: IO[bytes], encoding: str | None, title: str, newline: str | None) -> IO[str]:
    file.seek(0)
    try:
        text = io.TextIOWrapper(file, encoding or "utf-8-sig", newline=newline)
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known. Try utf-8, utf-16 or cp1252.") from None
    if "\0" in text.read(4):  # UTF-16 without its mark may be valid UTF-8
        raise InputError(
            f"{title} has NUL bytes. Name its encoding, such as --encoding utf-16-le or utf-16-be."
        )
    text.seek(0)
    return text


@contextmanager
def _opened(path: Path, title: str, *, sampled: bool) -> Iterator[IO[bytes]]:
    """The file's bytes, to be read more than once. A failure to read or decode them becomes a message."""
    try:
        limits.check_bytes(path.stat().st_size, title, sampled=sampled)
        with path.open("rb") as opened, ExitStack() as stack:
            file: Any = opened
            if not opened.seekable():  # a pipe
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(opened, file)
                file.seek(0)
            if file.peek(2).startswith(b"\x1f\x8b"):
                file = gzip.GzipFile(fileobj=file, mode="rb")
            yield file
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
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            cause = (
                f"{error.object[max(0, error.start - 20) : error.start + 20]!r} is not valid {error.encoding}"
            )
        raise InputError(f"{title} cannot be decoded: {cause}. {_ENCODINGS}") from None


def _without_fence(text: IO[str]) -> IO[str]:
    """Text copied with its Markdown code fence. The first line stays, empty, to keep the lines' numbers."""
    opening = re.match(r"```\w*(?=[\r\n])", head(text))
    if not opening:
        return text
    text.seek(0)
    inside = text.read().lstrip("\ufeff")[opening.end() :].rstrip().removesuffix("```")
    return io.StringIO(inside, newline="")
