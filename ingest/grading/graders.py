"""Graders: from a response and its references to right, wrong or ungraded. `GRADERS` lists them."""

from __future__ import annotations

import pkgutil
import re
import runpy
import string
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, Protocol

import numpy as np

from featurestore.errors import InputError, listing, suggestion


class Judge(Protocol):
    def __call__(self, response: str, references: Sequence[str], choices: Sequence[str]) -> bool | None:
        """True if the response is right, False if it is wrong, and None if that cannot be told."""


@dataclass(frozen=True)
class Grader:
    judge: Judge | None  # None labels nothing
    needs_references: bool = True
    needs_ending: bool = False  # it looks for a final answer, which a response that was cut off may lack


# Scripts that put no spaces between words: Thai, kana and Han. Each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_MINUS = r"(?:(?<![\w)])-)?"
_EXPONENT = r"[eE][-+]?\d{1,3}\b"
_WORD = re.compile(
    rf"[{_UNSPACED}]|{_MINUS}(?:{_DIGITS})(?:{_EXPONENT}|[^\W{_UNSPACED}]*)|[^\W_{_UNSPACED}]+(?:\+\+|#)?"
)
_NUMBER = re.compile(rf"({_MINUS})[$€£]?({_DIGITS})({_EXPONENT})?(?:/(\d+))?")
_RESPELT = re.compile(rf"-?\d+\.0+|-?\d+(?:\.\d+)?{_EXPONENT}")  # as a spreadsheet or pandas saves a number
_THOUSANDS_SPACE = re.compile(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_UNIT_POWER = re.compile(r"(?<=[A-Za-z])\^?\{?[23]\b")  # of m² or cm^3
# Beside these, a number is not the value that is meant.
_BEFORE_UNCLEAR = re.compile(r"(?:\bnot|n['’]t|\^\{?)\s*$", re.IGNORECASE)
_AFTER_UNCLEAR = re.compile(r"\s*(?:\^\{?-?\d|(?:hundred|thousand|[mb]illion|trillion)\b)", re.IGNORECASE)
_FINAL = re.compile(r"####|\\boxed\b|\banswer\b\W{0,3}(?:is\b|:)", re.IGNORECASE)


def _plain(text: str) -> str:
    text = _THOUSANDS_SPACE.sub("", text)
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2044", "/")


def _words(text: str) -> list[str]:
    """In lower case and without punctuation. A number is one word, so 3 is not in 3.5 or in -3."""
    # `\w` leaves out combining marks, which in many scripts are a word's vowels.
    marked = (f"m{ord(c)}m" if unicodedata.category(c)[0] == "M" else c for c in _plain(text).casefold())
    words = (word.replace(",", "") for word in _WORD.findall("".join(marked)))
    return [_in_full(word) if _RESPELT.fullmatch(word) else word for word in words]


def _in_full(number: str) -> str:
    digits = format(Decimal(number), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits else digits


def _occurs(reference: str, response: str) -> bool:
    if not (wanted := _words(reference)):  # a symbol
        return reference.strip() in response
    return f" {' '.join(wanted)} " in f" {' '.join(_words(response))} "


def _equal(reference: str, response: str) -> bool:
    return (_words(reference) or reference.strip()) == (_words(response) or response.strip())


def _contains(response: str, references: Sequence[str], choices: Sequence[str]) -> bool:
    return any(_occurs(reference, response) for reference in references)


def _exact(response: str, references: Sequence[str], choices: Sequence[str]) -> bool:
    return any(_equal(reference, response) for reference in references)


def _stated_answers(text: str) -> Iterator[str]:
    """The line that follows each mark of a final answer, from the last to the first."""
    for mark in reversed(list(_FINAL.finditer(text))):
        yield text[mark.end() :].lstrip(" :*\n").partition("\n")[0]


def _final_number(text: str) -> Fraction | None:
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", _plain(text))
    text = text.replace("{,}", ",").replace("\\$", "$")
    text = _UNIT_POWER.sub("", text)
    # "The answer is 3 + 4 = 7" states 7.
    sentences = (re.split(r"\.\s", line)[0].rpartition("=")[2] for line in _stated_answers(text))
    stated = (_NUMBER.search(sentence) for sentence in sentences)
    found = next(filter(None, stated), None) or next(reversed(list(_NUMBER.finditer(text))), None)
    if not found or _BEFORE_UNCLEAR.search(found.string[: found.start()]):
        return None
    if _AFTER_UNCLEAR.match(found.string, found.end()):
        return None
    sign, digits, exponent, denominator = found.groups("")
    try:
        return Fraction(sign + digits.replace(",", "") + exponent) / int(denominator or 1)
    except (ValueError, ZeroDivisionError):
        return None


def _is_unclear(reference: str) -> bool:
    """Whether it is digits and signs that are not one plain number, such as `3,5`, `(4)` or `4-`."""
    bare = _plain(reference).strip().rstrip(".%°$€£ ").lstrip("+$€£ ")
    return bool(re.fullmatch(r"[-\d\s.,'()]+", bare)) and not _NUMBER.fullmatch(bare)


def _number(response: str, references: Sequence[str], choices: Sequence[str]) -> bool | None:
    stated = _final_number(response)
    wanted = {_final_number(text) for text in references if not _is_unclear(text)} - {None}
    return None if stated is None or not wanted else stated in wanted


def _chosen(text: str, choices: Sequence[str]) -> str | None:
    """The letter that a text chooses. `A` and `I` are words too, so before another word they are not letters."""
    letters = string.ascii_uppercase[: len(choices) or 10]
    letter = rf"(?<![\w'’.-])(?![AI] (?!is\b|or\b|and\b|because\b)[^\W\d])([{letters}])(?![\w'’-]|\.\w)"
    for part in (*_stated_answers(text), text):
        if len(bare := part.strip(" \n.:*(){}[]$").upper()) == 1 and bare in letters:
            return bare
        if (opening := re.match(rf"[\s*({{\[]*{letter}[.):}}\]]", part)) and not re.search(
            rf"(?:\n|\bor\b|\band\b)\W*[{letters}][.)]", part
        ):
            return opening[1]
        by_text = {key for key, choice in zip(letters, choices, strict=False) if _equal(choice, part)}
        named = by_text or set(re.findall(letter, part))
        named = named or {key for key, choice in zip(letters, choices, strict=False) if _occurs(choice, part)}
        if named:
            return named.pop() if len(named) == 1 else None
    return None


def _choice(response: str, references: Sequence[str], choices: Sequence[str]) -> bool | None:
    stated, wanted = (
        _chosen(_plain(response), choices),
        {_chosen(text, choices) for text in references} - {None},
    )
    return None if stated is None or not wanted else stated in wanted


GRADERS = {
    "contains": Grader(_contains),
    "exact": Grader(_exact),
    "number": Grader(_number, needs_ending=True),
    "choice": Grader(_choice, needs_ending=True),
    "none": Grader(None, needs_references=False),
}


def grader_of(grade: str | Callable[..., Any]) -> Grader:
    """One of `GRADERS`, or the user's function, which a shell names as `file.py:function` or `module:function`."""
    if isinstance(grade, str) and grade in GRADERS:
        return GRADERS[grade]
    function = _imported(grade) if isinstance(grade, str) else grade

    def judge(response: str, references: Sequence[str], choices: Sequence[str]) -> bool | None:
        try:
            verdict = function(response, list(references))
        except Exception as error:  # the user's own code
            raise InputError(
                f"The grader raised {error!r} on {response!r:.80}. Correct it: the responses are kept."
            ) from error
        if verdict is not None and not isinstance(verdict, bool | np.bool_):
            raise InputError(
                f"The grader returned {verdict!r:.40}. Return True for a right response, False for a wrong one, "
                "or None. The responses are kept."
            )
        return None if verdict is None else bool(verdict)

    return Grader(judge, needs_references=False)


def _imported(name: str) -> Any:
    place, colon, function = name.rpartition(":")
    if not colon:
        raise InputError(
            f"There is no grader {name!r}.{suggestion(name, GRADERS)} Give --grade one of {listing(GRADERS)}, "
            "or file.py:function."
        )
    try:
        return runpy.run_path(place)[function] if place.endswith(".py") else pkgutil.resolve_name(name)
    except Exception as error:  # the user's own code
        raise InputError(f"The grader {name} cannot be loaded: {error!r}. Check --grade.") from error
