"""What a grader is given, and its verdict on several references."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Attempt:
    answer: str  # the response without its reasoning, end tokens and invented questions
    references: Sequence[str]  # any one is right; for the choice grader, letters
    choices: Sequence[str] = ()
    question: str = ""  # without its passage and choices


def any_right(verdicts: Iterable[bool | None]) -> bool | None:
    """Right if any is, and wrong only if all are."""
    distinct = set(verdicts)
    return True if True in distinct else False if distinct == {False} else None
