"""Words and their stems, and the graders `contains` and `exact`."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache

from ingest.grading.attempt import Attempt

# Scripts that put no spaces between words: Thai, kana and Han. Each character counts as a word.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_NUMBER = r"(?:(?<![\w)])-)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
_EXPONENT = r"[eE][-+]?\d{1,3}\b"
_WORD = re.compile(rf"[{_UNSPACED}]|{_NUMBER}(?:{_EXPONENT}|[^\W{_UNSPACED}]*)|[^\W_{_UNSPACED}]+(?:\+\+|#)?")
_RESPELT = re.compile(rf"-?\d+\.0+|-?\d+(?:\.\d+)?{_EXPONENT}")  # as a spreadsheet or pandas saves a number
_UNITS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
)
_UNITS += "seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBERS = {word: at for at, word in enumerate(_UNITS.split())}
_NUMBERS |= {word: 20 + 10 * at for at, word in enumerate(_TENS.split())}
_NUMBER_WORD = re.compile(
    rf"\b(?:({_TENS.replace(' ', '|')})[ -](?=(?:{'|'.join(_UNITS.split()[1:10])})\b))?({'|'.join(_NUMBERS)})\b",
    re.IGNORECASE,
)
_FUNCTION_WORDS = frozenset(
    "a an the of and or in on at to for by with from as is are was were be it its s his her their that this".split()  # noqa: SIM905
)
_IRREGULAR = {
    **{
        "children": "child",
        "mice": "mouse",
        "lice": "louse",
        "geese": "goose",
        "feet": "foot",
        "teeth": "tooth",
    },
    **{"oxen": "ox", "saint": "st", "mount": "mt"},
}
_LETTERS = str.maketrans({"ł": "l", "ø": "o", "đ": "d", "æ": "ae", "œ": "oe", "ı": "i", "&": " "})
DENIED = re.compile(
    r"(?:\bnot(?! only| just)|n['’]t|\bnever|\bneither|\bnor|rather than|instead of)\b(?:(?! but )[^.,;:\n(])*",
    re.IGNORECASE,
)


def split(text: str) -> list[str]:
    """In lower case and without punctuation. A number is one word, so 3 is not in 3.5 or in -3."""
    text = re.sub(r"(?<=\d)[\u00a0\u2009\u202f](?=\d{3}(?!\d))", "", text)
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").casefold()
    if not text.isascii():  # `\w` leaves out combining marks, which in many scripts are a word's vowels
        text = "".join(f"m{ord(c)}m" if unicodedata.category(c)[0] == "M" else c for c in text)
    found = (word.replace(",", "") for word in _WORD.findall(text))
    return [format(Decimal(word).normalize(), "f") if _RESPELT.fullmatch(word) else word for word in found]


def occurs(reference: str, text: str) -> bool:
    if not (wanted := split(reference)):  # a symbol
        return reference.strip() in text
    return f" {' '.join(wanted)} " in f" {' '.join(split(text))} "


def same(reference: str, text: str) -> bool:
    return (split(reference) or reference.strip()) == (split(text) or text.strip())


def contains(attempt: Attempt) -> bool:
    """Right if a reference occurs in the answer as whole words, in any case."""
    return any(occurs(reference, attempt.answer) for reference in attempt.references)


def exact(attempt: Attempt) -> bool:
    """Right if the answer is a reference, apart from case, spaces and punctuation."""
    return any(same(reference, attempt.answer) for reference in attempt.references)


def with_digits(text: str) -> str:
    """With the numbers below a hundred in digits."""
    return _NUMBER_WORD.sub(lambda n: str(sum(_NUMBERS[word.lower()] for word in n.groups() if word)), text)


def without_denials(text: str) -> str:
    return DENIED.sub(" ", text)


@lru_cache(maxsize=2**16)
def _stem(word: str) -> str:
    word = re.sub("men$", "man", _IRREGULAR.get(word, word))
    if word[0].isdigit():
        return re.sub(r"(?<=\d)(?:st|nd|rd|th)$", "", word)
    word = re.sub(r"(?<=...)(?:(?<!s)s|(?<=..)(?:ing|ed))$", "", word)
    word = re.sub(r"(?<=..)(?:ie|y)$", "i", word)
    return re.sub(r"(?<=..)ve?$", "f", re.sub(r"(?<=...)e$|(?<=..([mnpt]))\1$", "", word))


@lru_cache(maxsize=2**12)
def terms(text: str) -> list[str]:
    """The words that carry meaning, without accents or inflection. U.S.A. is one word."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", text.casefold())).translate(_LETTERS)
    text = re.sub(r"\\[a-z]+", " ", text)  # LaTeX
    text = re.sub(r"\b(?:[a-z]\.)+[a-z]\b", lambda initials: initials[0].replace(".", ""), text)
    found = split(with_digits(re.sub(r"(?<=[a-z])['’](?!s\b)", "", text)))
    return [_stem(word) for word in [word for word in found if word not in _FUNCTION_WORDS] or found]
