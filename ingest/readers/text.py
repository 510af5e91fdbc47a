"""A text file's characters, read a piece at a time."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from functools import partial
from typing import IO

import chardet

from featurestore.errors import InputError, LimitError
from ingest.readers import limits

# Given more single-byte encodings to choose from, chardet takes short Western files for Cyrillic or Hebrew.
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_GARBLED = re.compile(rb"[\x80-\xff]{4}|[\xc0-\xff]{3}")  # Western text has its accents one or two at a time
_HEAD = 1 << 16
REMEDY = "Save it as UTF-8, or name its encoding with --encoding, such as cp1252, cp1251 or shift_jis."


def open_text(file: IO[bytes], encoding: str | None, title: str, warnings: list[str]) -> io.TextIOWrapper:
    """Line ends stay as written. A byte that the encoding lacks becomes a surrogate, which `clean` reports."""
    if not encoding:
        excerpt = _excerpt(file)
        found = chardet.detect(excerpt, include_encodings=_ENCODINGS)["encoding"]
        encoding = "UTF-8" if found in (None, "ascii", "utf-8") else found
        if encoding == "Windows-1252":
            at = next((at for at, byte in enumerate(excerpt) if byte > 127), 0)
            shown = excerpt[max(0, at - 15) : at + 15].decode(encoding, "replace")
            if _GARBLED.search(excerpt):
                raise InputError(f"{title} is neither UTF-8 nor Western text: it has {shown!r}. {REMEDY}")
            warnings.append(
                f"{title} is not UTF-8, and was read as Windows-1252: it has {shown!r}. "
                "If that looks wrong, pass --encoding, such as cp1251, shift_jis or utf-8."
            )
    file.seek(0)
    try:
        return io.TextIOWrapper(file, encoding, "surrogateescape", newline="")
    except LookupError:
        raise InputError(f"--encoding {encoding!r} is not known. Try utf-8, utf-16 or cp1252.") from None


def _excerpt(file: IO[bytes]) -> bytes:
    """What chardet is shown of a file of any size: its first line that is not plain ASCII."""
    file.seek(0)
    if b"\0" in file.readline(_HEAD):  # in UTF-16 and UTF-32, bytes do not tell where lines end
        file.seek(0)
        return file.read(_HEAD)
    file.seek(0)
    line = next((line for line in iter(partial(file.readline, _HEAD), b"") if not line.isascii()), b"")
    if not line.endswith(b"\n"):  # lest it end within its only accent
        line += file.readline(_HEAD)
    return line.replace(b"\0", b"")


def head(text: IO[str]) -> str:
    """Enough of the beginning to tell the format."""
    text.seek(0)
    return text.read(_HEAD).lstrip("\ufeff")


def lines(text: IO[str], title: str) -> Iterator[str]:
    """From the beginning, without a byte-order mark."""
    text.seek(0)
    for number, line in enumerate(iter(partial(text.readline, limits.MAX_RECORD + 1), ""), 1):
        if len(line) > limits.MAX_RECORD:
            raise too_long(title, number)
        yield line.lstrip("\ufeff") if number == 1 else line


def too_long(title: str, line: int) -> LimitError:
    return LimitError(
        f"{title} has a record of more than {limits.MAX_RECORD:,} characters, which begins on line {line}. "
        "Save it as JSON Lines, with one row on each line."
    )
