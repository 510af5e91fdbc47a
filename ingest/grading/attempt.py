"""What a grader is given."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Attempt:
    answer: str  # the response without its reasoning, end tokens and invented questions
    references: Sequence[str]  # any one is right; for the choice grader, letters
    choices: Sequence[str] = ()
    question: str = ""  # without its passage and choices
