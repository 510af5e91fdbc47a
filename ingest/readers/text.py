"""A text file's characters, read a piece at a time."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import IO

from featurestore.errors import LimitError
from ingest.readers import limits


def head(text: IO[str]) -> str:
    """Return enough of the beginning to tell the format."""
    text.seek(0)
    return text.read(1 << 16).lstrip("\ufeff")


def lines(text: IO[str], title: str) -> Iterator[str]:
    """Yield the lines from the beginning, without a byte-order mark."""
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
