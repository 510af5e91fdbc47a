"""A text that repeats itself is likely to go on doing so, as a response that runs to its limit mostly does."""

from collections.abc import Sequence
from itertools import cycle, islice

_WINDOW = 1024  # tokens that are searched
_MATCHES = (8, 16, 32, 64)


def guess(ids: Sequence[int]) -> list[int]:
    """What followed the last time that the text ended so. A longer match earns a longer guess, and none earns none."""
    text, tokens = "".join(map(chr, ids[-_WINDOW:])), []  # as characters, for the speed of `rfind`
    for length in _MATCHES:
        if (start := text.rfind(text[-length:], 0, -1)) < 0:
            break
        tokens = list(islice(cycle(map(ord, text[start + length :])), length // 2 - 1))
    return tokens
