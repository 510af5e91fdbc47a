"""How much the readers take. docs/files.md states the same numbers."""

from __future__ import annotations

from sys import getsizeof
from typing import Any

from featurestore.errors import LimitError

MAX_BYTES = 2_000_000_000  # of a file that is read whole, and of what is held in memory
MAX_SAMPLED_BYTES = 20_000_000_000  # of a file that --n samples, and of what waits on disk
MAX_WORKBOOK_BYTES = 250_000_000  # unpacked; its texts are all held in memory
MAX_ROWS = 2_000_000
MAX_RECORD = 250_000_000  # characters that are parsed at once: a line, a cell or a JSON value
MAX_TEXT = 1_000_000  # characters, or token ids, in one chain
MAX_DEPTH = 50  # lists and objects inside one another, in one row
MAX_QUOTE_ERRORS = 1_000  # each one makes the CSV parser start again
SPILL_BYTES = 250_000_000  # of sampled rows in memory, past which long values go to disk

SPLIT = "Split it into several datasets, or leave out columns that you do not need."
SAMPLE = "Ingest a sample of it with --n, or split it."


def check_rows(count: int, title: str) -> None:
    if count > MAX_ROWS:
        raise LimitError(
            f"{title} has more than {MAX_ROWS:,} rows, which is the limit with --n too. "
            "Split it into several datasets."
        )


def check_bytes(size: int, title: str, *, sampled: bool) -> None:
    limit, remedy = (MAX_SAMPLED_BYTES, SPLIT) if sampled else (MAX_BYTES, SAMPLE)
    if size > limit:
        raise LimitError(f"{title} holds more than {limit:,} bytes. {remedy}")


def check_memory(size: int, title: str, remedy: str) -> None:
    if size > MAX_BYTES:
        raise LimitError(f"{title} takes more than {MAX_BYTES:,} bytes of memory. {remedy}")


def memory_of(value: Any) -> int:
    """Roughly the bytes that Python holds for a value as JSON has them."""
    if type(value) is list:
        return getsizeof(value) + sum(map(memory_of, value))
    if type(value) is dict:
        return getsizeof(value) + sum(map(getsizeof, value)) + sum(map(memory_of, value.values()))
    return getsizeof(value)
