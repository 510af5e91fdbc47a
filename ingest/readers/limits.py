"""How much the readers take. docs/inputs.md states the same numbers."""

from __future__ import annotations

from featurestore.errors import LimitError

MAX_BYTES = 2_000_000_000  # of a file, after decompression
MAX_ROWS = 2_000_000
MAX_TEXT = 1_000_000  # characters, or token ids, in one chain
MAX_DEPTH = 50  # lists and objects inside one another, in one row
MAX_QUOTE_ERRORS = 1_000  # each one makes the CSV parser start again


def check_rows(count: int, title: str) -> None:
    if count > MAX_ROWS:
        raise LimitError(f"{title} has more than {MAX_ROWS:,} rows. Split it into several datasets.")


def check_bytes(size: int, title: str) -> None:
    if size > MAX_BYTES:
        raise LimitError(f"{title} holds more than {MAX_BYTES:,} bytes. Split it into several datasets.")
