"""A user's data as a table: decompression, decoding, and the choice of a parser by content and suffix."""

import gzip
import io
import os
import re
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from featurestore.errors import InputError, NotFoundError, suggestion
from featurestore.utils.column_names import several
from ingest.options import FileOptions
from ingest.readers import limits
from ingest.readers.frames import memory_records, read_parquet
from ingest.readers.json_records import read_json
from ingest.readers.sheets import read_delimited, read_workbook
from ingest.readers.table import Table

_NAME = re.compile(r"(?is)(.+?)(?:\.(csv|tsv|tab|jsonl?|ndjson|parquet|pq|txt|xlsx|xlsm))?(?:\.gz)?\Z")
_START = 1 << 20  # characters
_FORMATS = "CSV, TSV, JSON, JSON Lines, Parquet or .xlsx"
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


def read_table(data: Any, options: FileOptions, expected: set[str], is_sampled: bool = False) -> Table:
    """Return the rows of a file, or of a table in memory.

    Args:
        data: A path, or what `memory_records` takes.
        options: How the file was saved.
        expected: The column names by which a header or a single record is known.
        is_sampled: Whether only a sample is wanted, so that the data may be larger.

    Raises:
        InputError: If the data cannot be read, or has no row that can.
    """
    table = Table(expected, is_sampled, several(options.columns))
    if isinstance(data, str | os.PathLike):
        form = _read_file(Path(data).expanduser(), options.encoding, table)
        table.notes.insert(0, f"Read {table.title} as {form}.")
    else:
        table.load(enumerate(memory_records(data, table), 1))
    if table.given_header:
        raise InputError(f"{table.title} names its own columns. Leave out --columns.")
    if not table.rows:
        reasons = "".join(f"\n  {table.origin(line)}: {reason}" for line, reason in table.bad[:20])
        raise InputError(f"{table.title} has no rows of data. Check that it is the one you meant.{reasons}")
    table.ignore(options.ignore)
    return table


def read_plain_text(path: Path, encoding: str | None) -> str:
    """Return the whole of a file that is one text, with every line ending in a line feed."""
    with _opened(path, path.name) as file, _decoded(file, encoding, path.name, newline=None) as decoded:
        text = decoded.read(limits.MAX_RECORD + 1)
    limits.check(path.name, len(text), limits.MAX_RECORD, "characters", "Split it.")
    return text.lstrip("\ufeff")


def read_start(path: Path, encoding: str | None) -> str:
    """Return enough of a file to tell what it is, or nothing if it is no text."""
    with (
        suppress(InputError),
        _opened(path, path.name) as file,
        _decoded(file, encoding, path.name, "") as text,
    ):
        return text.read(_START).lstrip("\ufeff")
    return ""


def _read_file(path: Path, encoding: str | None, table: Table) -> str:
    """Fill `table`, and say how the file was understood."""
    table.title = os.fsencode(path.name).decode(errors="replace")
    table.place = f"{table.title} line"
    with _opened(path, table.title) as file:
        table.check_size(path.stat().st_size, "bytes", limits.MAX_SAMPLED_BYTES)
        table.name, suffix = next(_NAME.finditer(table.title)).groups("")
        start = file.read(32)
        if other := [what for magic, what in _OTHER_FORMATS.items() if start.startswith(magic)]:
            raise InputError(f"{table.title} is {other[0]}. Save it as {_FORMATS}.")
        if suffix.lower() in ("parquet", "pq") or start.startswith(b"PAR1\x15"):
            return read_parquet(file, table)
        if path.suffix == ".eval":
            raise InputError(f"{table.title} is a log of Inspect's. Give it to `ingest generate`.")
        if start.startswith(b"PK\x03\x04"):
            return read_workbook(file, table)
        with _decoded(file, encoding, table.title, newline="") as text:
            return _read_text(text, suffix.lower(), table)


def _read_text(text: IO[str], suffix: str, table: Table) -> str:
    head = text.read(1 << 16).lstrip("\ufeff")
    if fence := re.match(r"```\w*(?=[\r\n])", head):  # Markdown's. Its line stays, to keep the lines' numbers
        inside = (head + text.read())[fence.end() :].rstrip().removesuffix("```")
        return _read_text(io.StringIO(inside, newline=""), suffix, table)
    if not head.strip() and not any(map(str.strip, _lines(text, table.title))):
        raise InputError(f"{table.title} is empty. Check that it was saved or downloaded in full.")
    if "json" in suffix or re.match(r'\s*(\[\s*)?\{\s*"', head):
        return read_json(text, head, _lines(text, table.title), table, by_line=suffix in ("jsonl", "ndjson"))
    return read_delimited(_lines(text, table.title), table)


def _lines(text: IO[str], title: str) -> Iterator[str]:
    """The lines from the beginning, without a byte-order mark."""
    text.seek(0)
    for number, line in enumerate(iter(lambda: text.readline(limits.MAX_RECORD + 1), ""), 1):
        if len(line) > limits.MAX_RECORD:
            limits.check(
                title, len(line), limits.MAX_RECORD, f"characters on line {number}", "Save it as JSON Lines."
            )
        yield line.lstrip("\ufeff") if number == 1 else line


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
def _opened(path: Path, title: str) -> Iterator[Any]:
    """The file's bytes, to be read more than once. A failure to read or decode them becomes a message."""
    try:
        with path.open("rb") as opened, ExitStack() as stack:
            file: Any = opened
            if not opened.seekable():  # a pipe
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(opened, file)
                file.seek(0)
            yield gzip.GzipFile(fileobj=file, mode="rb") if file.peek(2).startswith(b"\x1f\x8b") else file
    except (FileNotFoundError, NotADirectoryError):
        near = suggestion(path.name, (other.name for other in path.parent.glob("*")))
        raise NotFoundError(f"There is no file {str(path)!r}.{near or ' Check the path.'}") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{title} is a damaged gzip file ({error}). Download or compress it again."
        ) from None
    except OSError as error:
        raise InputError(
            f"{path} cannot be read ({error.strerror}). Name one {_FORMATS} file that you may read."
        ) from None
    except UnicodeError as error:
        cause = str(error)
        if isinstance(error, UnicodeDecodeError):
            near = repr(error.object[max(0, error.start - 20) : error.start + 20])
            cause = f"{near} is not valid {error.encoding}"
        raise InputError(
            f"{title} cannot be decoded: {cause}. Save it as UTF-8, or name its encoding with --encoding: cp1252 "
            "for Western European text from Windows, cp1250 for Central European, cp1251 for Cyrillic, utf-16 if "
            "it begins with \\xff\\xfe, and so on."
        ) from None
