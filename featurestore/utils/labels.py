"""Labels as people spell them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from featurestore.errors import InputError, listing

SPELLINGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
MISSING = {"na", "n/a", "nan", "null", "#n/a", "<na>"}  # as R, pandas and spreadsheets write it
# Words for what label 1 means, as an option, a label's value or a part of a column's name.
MEANINGS = {
    **dict.fromkeys(["error", "errors", "wrong", "incorrect", "mistake", "false"], "error"),
    **dict.fromkeys(["true", "truth", "correct", "right"], "true"),
}
_OPPOSITE = {"error": "true", "true": "error"}
_NUMBER = re.compile(r"[-+]?[0-9]{1,30}([.,][0-9]{0,30})?(e[-+]?[0-9]{1,2})?")


def spelling(value: Any) -> str | None:
    """A value without case or stray spaces, and a whole number in its shortest form. None where empty."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = str(value).strip().casefold()
    if text in SPELLINGS:
        return text
    text = unicodedata.normalize("NFKC", text)
    if _NUMBER.fullmatch(text) and (number := Decimal(text.replace(",", "."))) == int(number):
        return str(int(number))
    return text or None


def meaning(words: str) -> str:
    """What label 1 means, with the usual ways to say `error` and `true` made the same."""
    return MEANINGS.get(words.strip().casefold(), words)


def stated_meaning(column: str, positive: str | None, label_means: str | None) -> str | None:
    """What 1 means: `label_means`, or what a value such as `wrong` or a name such as `is_correct` says."""
    answer = SPELLINGS.get(positive or "1")
    name = re.sub(r"^is[_ ]", "", column.rpartition(".")[2].strip().casefold())
    evident = meaning(positive if positive and answer is None else name)
    if evident not in _OPPOSITE:
        return label_means
    evident = _OPPOSITE[evident] if answer == 0 else evident
    if label_means == _OPPOSITE[evident]:
        raise InputError(
            f"--label-means says {label_means}, but the value that counts as 1 in {column!r} reads as {evident}. "
            f"Leave it out, or name the value that means {label_means} with --positive."
        )
    return label_means or evident


def label_map(values: Iterable[Any], column: str, positive: str | None) -> dict[str | None, int | None]:
    """The label for each spelling among `values`. Raises unless they make at most two classes."""
    counts = Counter(text for text in map(spelling, values) if text is not None)
    classes = {text: SPELLINGS.get(text, text) for text in counts}
    counted = listing(f"{text[:40]!r} ({count})" for text, count in counts.most_common())
    if len(set(classes.values())) > 2:
        raise InputError(
            f"{column} has {len(counts)} different values, and a label takes two: {counted}. Name another "
            "column, or correct the values; an empty one means unlabelled."
        )
    if positive is None:
        if not set(counts) <= set(SPELLINGS):
            raise InputError(
                f"{column} holds {counted}, and it is not clear which is the positive class. "
                "Name it with --positive VALUE."
            )
        return {None: None, **{text: SPELLINGS[text] for text in counts}}
    wanted = SPELLINGS.get(spelling(positive) or "", spelling(positive))
    if wanted not in classes.values():
        raise InputError(f"--positive {positive!r} is not among the values of {column}: {counted}.")
    return {None: None, **{text: int(kind == wanted) for text, kind in classes.items()}}


def binary(values: list[Any], column: str, otherwise: str = "") -> list[int | None]:
    """Values that must already be 1/0, true/false or yes/no."""
    spelled = [spelling(value) for value in values]
    if odd := sorted({text for text in spelled if text is not None} - set(SPELLINGS)):
        raise InputError(
            f"{column} must be 1/0, true/false, yes/no or empty, but holds {listing(map(repr, odd), 8)}. "
            f"Turn it into two classes first, for instance by a comparison. {otherwise}".strip()
        )
    return [None if text is None else SPELLINGS[text] for text in spelled]


def identifier(value: Any) -> str | None:
    """A group or chain id as text, so that 7, 7.0 and "7" from different files match."""
    if isinstance(value, float):
        value = None if math.isnan(value) else int(value) if value.is_integer() else value
    return None if value is None else unicodedata.normalize("NFC", str(value).strip()) or None
