"""The graders by name, and the choice of one for a file. To add one, write its function and list it in `GRADERS`."""

import pkgutil
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from featurestore.errors import InputError, listing, suggestion
from ingest.grading import choices, free_text, mathematics, words
from ingest.grading.answers import marked_statements
from ingest.grading.attempt import Attempt
from ingest.layouts.chains import Question


@dataclass(frozen=True)
class Grader:
    name: str
    judge: Callable[[Attempt], bool | None] | None  # right, wrong or undecided; None labels nothing
    instruction: str | None = None  # asks for a marked final answer
    needs_references: bool = True


def _text(attempt: Attempt) -> bool | None:
    """A number may occur on the way to another result, so a calculation is graded as mathematics."""
    is_calculation = re.search(r"=|\\boxed", attempt.answer) and all(
        map(mathematics.is_math, attempt.references)
    )
    if is_calculation:
        return mathematics.grade(attempt)
    if all(map(choices.yes_or_no, attempt.references)):
        return choices.grade(replace(attempt, choices=()))
    return free_text.grade(attempt)


_MATH = Grader("math", mathematics.grade, "Work it out step by step, and put your final answer in \\boxed{}.")
GRADERS = {
    "choice": Grader("choice", choices.grade, 'End your reply with "Answer:" and the letter of your choice.'),
    "math": _MATH,
    "number": _MATH,
    "text": Grader("text", _text),
    "contains": Grader("contains", words.contains),
    "exact": Grader("exact", words.exact),
    "none": Grader("none", None, needs_references=False),
}
LOG = Grader("log", None, needs_references=False)  # stands for the verdicts that a log brings
_YES_OR_NO = 'End your reply with "Answer:" and yes or no.'


def most(items: Sequence[Any], test: Callable[[Any], object]) -> bool:
    return sum(bool(test(item)) for item in items) > len(items) / 2


def final_answer(reference: str) -> str:
    """What a worked solution marks as its result. Any other reference comes back as it is."""
    return next((statement.text for statement in marked_statements(reference)), "") or reference


def needs_references(grade: str | Callable[..., Any]) -> bool:
    return grade == "auto" or _named(grade).needs_references


def choose_grader(grade: str | Callable[..., Any], questions: Sequence[Question]) -> Grader:
    """The grader that is named, or for `auto` the one that suits most references."""
    references = [final_answer(item.references[0]) for item in questions if item.references]
    has_choices = most(questions, lambda item: item.choices)
    if grade in ("auto", "choice") and not has_choices and most(references, choices.yes_or_no):
        has_maybe = "maybe" in map(choices.yes_or_no, references)
        instruction = _YES_OR_NO.replace(" or no", ", no or maybe") if has_maybe else _YES_OR_NO
        return replace(GRADERS["choice"], instruction=instruction)
    if grade != "auto":
        return _named(grade)
    if has_choices:
        return GRADERS["choice"]
    if references and all(re.fullmatch(r"\(?[A-Ja-e]\)?", text.strip()) for text in references):
        raise InputError(
            "The references are letters, and no choices were found for them. Name the choices with --choices "
            "COLUMNS, or pass --grade choice if the prompt shows them. If the letters are the answers, pass "
            "--grade text."
        )
    # An answer gives a year among other years.
    are_years = most(references, re.compile(r"(1\d|20)\d\d").fullmatch)
    return GRADERS["math" if most(references, mathematics.is_math) and not are_years else "text"]


def _named(grade: str | Callable[..., Any]) -> Grader:
    """One of `GRADERS`, or the user's function, which a shell names as `file.py:function` or `module:function`."""
    if isinstance(grade, str) and grade in GRADERS:
        return GRADERS[grade]
    function = _imported(grade) if isinstance(grade, str) else grade

    def judge(attempt: Attempt) -> bool | None:
        try:
            verdict = function(attempt.answer, list(attempt.references))
        except Exception as error:  # the user's own code
            raise InputError(
                f"The grader raised {error!r} on {attempt.answer!r:.80}. Correct it: the responses are kept."
            ) from error
        if verdict is not None and not isinstance(verdict, bool | np.bool_):
            raise InputError(
                f"The grader returned {verdict!r:.40}. Return True for a right response, False for a wrong one, "
                "or None. The responses are kept."
            )
        return None if verdict is None else bool(verdict)

    return Grader(grade if isinstance(grade, str) else "function", judge, needs_references=False)


def _imported(name: str) -> Any:
    place, colon, function = name.rpartition(":")
    if not colon:
        raise InputError(
            f"There is no grader {name!r}.{suggestion(name, GRADERS)} Give --grade one of auto, {listing(GRADERS)}, "
            "or file.py:function."
        )
    try:
        return runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:  # the user's own code
        raise InputError(f"The grader {name} cannot be loaded: {error!r}. Check --grade.") from error
