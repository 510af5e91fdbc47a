"""A question and one response to it, which together become a chain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ingest.layouts.chains import Chain

# The middle is read with --read every, and the reasoning's end where there is one.
POSITIONS = ("prompt", "response_start", "response_middle", "reasoning_end", "response")


@dataclass(frozen=True, slots=True)
class Response:
    text: str  # up to any stop string
    ids: list[int] | None = None  # the very tokens, where they are known
    cut_off: bool = False


@dataclass(slots=True)
class Question(Chain):
    """`text`, or `messages`, is the question with any passage and choices."""

    stem: str = ""  # the question without them
    references: Sequence[str] = ()
    choices: Sequence[str] = ()
    response: Response | None = None
    positions: Sequence[str] = POSITIONS  # those that are read
