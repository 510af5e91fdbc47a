"""A question and one response to it, which together become a chain."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ingest.layouts.chains import Chain

POSITIONS = ("prompt", "response_start", "response_middle", "response")  # the middle with --read every


@dataclass(frozen=True, slots=True)
class Response:
    text: str  # up to any stop string: what is graded
    ids: list[int] | None = None  # the very tokens, where they are known
    cut_off: bool = False


@dataclass(slots=True)
class Question(Chain):
    """`text`, or `messages`, is the question alone."""

    references: Sequence[str] = ()
    choices: Sequence[str] = ()
    response: Response | None = None
    positions: Sequence[str] = POSITIONS  # those that are read
