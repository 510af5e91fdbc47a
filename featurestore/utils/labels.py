"""A column's values, as people spell them, read as binary labels, classes or numbers."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal

from featurestore.errors import Caution, InputError, WarningCode, listing

SPELLINGS = {"1": 1, "true": 1, "yes": 1, "0": 0, "false": 0, "no": 0}
MISSING = {"na", "n/a", "nan", "null", "#n/a", "<na>"}  # as R, pandas and spreadsheets write it
# Words for what label 1 means, as an option, a label's value or a part of a column's name.
MEANINGS = {
    **dict.fromkeys(["error", "errors", "wrong", "incorrect", "mistake", "false"], "error"),
    **dict.fromkeys(["true", "truth", "correct", "right"], "true"),
}
OPPOSITE = {"error": "true", "true": "error"}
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
    if evident not in OPPOSITE:
        return label_means
    evident = OPPOSITE[evident] if answer == 0 else evident
    if label_means == OPPOSITE[evident]:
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


Task = Literal["binary", "classes", "number"]

_FEW_VALUES = 20  # more whole numbers than this are a quantity, unless they look like class ids
_ROWS_OF_AN_ID = 3  # the least that a class has on average
_MOSTLY = 0.8  # the share of a column's cells that makes it a column of numbers
# By the decimal mark. The other mark, a space or an apostrophe may part the thousands.
_WRITTEN = {
    mark: re.compile(
        rf"[-+]?(\d+|[1-9]\d{{0,2}}([{other} '’]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?(e[-+]?\d+)?", re.ASCII
    )
    for mark, other in (".,", ",.")
}


def is_binary(values: Iterable[Any]) -> bool:
    """Whether all are 1/0, true/false, yes/no or empty."""
    return all(text is None or text in SPELLINGS for text in map(spelling, values))


def _is_empty(value: Any) -> bool:
    return identifier(value) is None


def _readings(text: str) -> dict[str, float]:
    """The number that a cell is with each decimal mark that can read it."""
    text = unicodedata.normalize("NFKC", text).strip().lower().replace("−", "-")
    return {
        mark: float(re.sub(f"[^-+0-9e{mark}]", "", text).replace(",", "."))
        for mark, pattern in _WRITTEN.items()
        if pattern.fullmatch(text)
    }


def _counted(cells: Counter[str]) -> str:
    return listing((f"{text[:40]!r} ({count})" for text, count in cells.most_common()), 5)


def _parsed(values: Sequence[Any], what: str) -> tuple[list[float | None], Counter[str], list[Caution]]:
    """The numbers, the cells that are neither numbers nor empty, and how the marks were read."""
    cells = Counter(value for value in values if isinstance(value, str))
    readings = {text: _readings(text) for text in cells}
    # 1,5 can only have a decimal comma, and 1,500 follows the cells that leave no doubt.
    certain = {mark for reading in readings.values() if len(reading) == 1 for mark in reading}
    usual = "," if certain == {","} else "."
    known = {
        text: reading.get(usual, next(iter(reading.values())))
        for text, reading in readings.items()
        if reading
    }
    doubtful = [text for text in known if len({*readings[text].values()}) > 1]
    if doubtful and len(certain) != 1 and (certain or any("," in text for text in doubtful)):
        raise InputError(
            f"{what} has numbers such as {doubtful[0]!r}, whose mark may be a decimal one or may part the thousands. "
            "Write them plainly, or use an SQL expression such as replace(x, ',', '') or replace(x, ',', '.')."
        )
    cautions = []
    if marked := [text for text in known if "," in text or (usual == "," and text in doubtful)]:
        message = (
            f"{what} has {sum(cells[text] for text in marked)} numbers with a comma or a thousands mark, and reads "
            f"{marked[0]!r} as {known[marked[0]]:.10g}."
        )
        cautions.append(Caution(WarningCode.NUMBER_FORMAT_ASSUMED, message))

    def number(value: Any) -> float | None:
        parsed = float(value) if isinstance(value, int | float | Decimal) else None
        parsed = known.get(value) if isinstance(value, str) else parsed
        return parsed if parsed is not None and math.isfinite(parsed) else None

    parsed = [number(value) for value in values]
    odd = Counter(
        str(v) for v, reading in zip(values, parsed, strict=True) if reading is None and not _is_empty(v)
    )
    return parsed, odd, cautions


def numbers(values: Sequence[Any], what: str) -> tuple[list[float | None], list[Caution]]:
    """None for a cell that holds no finite number. `what` names the column."""
    parsed, odd, cautions = _parsed(values, what)
    if odd and all(value is None for value in parsed):
        raise InputError(f"{what} holds no numbers, but {_counted(odd)}. Set task to classes.")
    if odd:
        message = f"{what} is not a number in {odd.total()} rows, which are left out: {_counted(odd)}."
        cautions.append(Caution(WarningCode.VALUES_LEFT_OUT, message))
    return parsed, cautions


def classes(values: Sequence[Any], what: str) -> tuple[list[str | None], list[Caution]]:
    """Each cell's class, without stray spaces. 7, 7.0 and "7.0" are one class."""

    def name(value: Any) -> str | None:
        text = identifier(str(value).lower() if isinstance(value, bool) else value)
        return text and re.sub(r"^(-?\d+)\.0+$", r"\1", text)

    names = [name(value) for value in values]
    counts = Counter(text for text in names if text is not None)
    missing = {text for text in counts if text.casefold() in MISSING}
    if all(len(text) <= 4 and text.isupper() for text in counts.keys() - missing):
        missing.discard("NA")  # among codes such as EU, it is one
    folded = Counter(text.casefold() for text in counts.keys() - missing)
    if twins := Counter({text: count for text, count in counts.items() if folded[text.casefold()] > 1}):
        raise InputError(
            f"{what} has classes that differ only in case: {_counted(twins)}. To join them, spell them alike or use "
            "the SQL function lower(). To keep them apart, give them other names or use hex()."
        )
    message = f"{what} has no class in some rows, which are left out: {listing(map(repr, sorted(missing)))}."
    cautions = [Caution(WarningCode.VALUES_LEFT_OUT, message)] if missing else []
    return [None if text in missing else text for text in names], cautions


def survey(values: Sequence[Any], task: str, what: str) -> tuple[str, list[str]]:
    """For a column that is about to be stored as a target: a sentence on what it holds, and warnings."""
    cells, cautions = classes(values, what) if task == "classes" else numbers(values, what)
    known: list[Any] = [value for value in cells if value is not None]
    if not known:
        raise InputError(f"{what} is empty in every row, so there is nothing to predict. Name another.")
    holds = (
        f"{len(set(known))} classes"
        if task == "classes"
        else f"numbers from {min(known):g} to {max(known):g}"
    )
    warnings = [caution.message for caution in cautions]
    if empty := sum(map(_is_empty, values)):
        warnings.append(f"{what} is empty in {empty} of {len(values)} rows, which queries will leave out.")
    return f"{what} holds {holds}.", warnings


def task_of(values: Sequence[Any], what: str, remedy: str) -> tuple[Task, list[Caution]]:
    """What the values look like. `remedy` says how to choose, where they could be either."""
    if is_binary(values):
        return "binary", []
    parsed, odd, _ = _parsed(values, what)
    finite = [value for value in parsed if value is not None]
    n_words = sum(count for text, count in odd.items() if text.strip().casefold() not in MISSING)
    if not finite or len(finite) < _MOSTLY * (len(finite) + n_words):
        return "classes", []
    distinct = set(finite)
    if any(value % 1 for value in distinct):
        return "number", []
    low, high = min(distinct), max(distinct)
    are_ids = low in (0, 1) and high - low < len(distinct) <= len(finite) / _ROWS_OF_AN_ID
    task: Task = "classes" if are_ids or len(distinct) <= _FEW_VALUES else "number"
    message = (
        f"{what} holds {len(distinct)} different whole numbers, from {low:.0f} to {high:.0f}, and they are read "
        f"as {'classes' if task == 'classes' else 'a quantity'}. {remedy}"
    )
    return task, [Caution(WarningCode.TASK_ASSUMED, message)]
