"""How much the readers take. docs/files.md states the same numbers."""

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


def check(title: str, amount: int, limit: int, unit: str, remedy: str) -> None:
    """Raise `LimitError` if what `title` names has more than `limit` of something."""
    if amount > limit:
        raise LimitError(f"{title} has more than {limit:,} {unit}. {remedy}")


def memory_of(value: Any) -> int:
    """Roughly the bytes that Python holds for a value as JSON has them."""
    if type(value) is list:
        return getsizeof(value) + sum(map(memory_of, value))
    if type(value) is dict:
        return getsizeof(value) + sum(map(getsizeof, value)) + sum(map(memory_of, value.values()))
    return getsizeof(value)
