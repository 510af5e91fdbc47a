"""A column's values as classes or as numbers, with whatever had to be assumed to read them."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, Literal

from featurestore.errors import Caution, InputError, WarningCode, listing
from featurestore.utils import labels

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
    return all(text is None or text in labels.SPELLINGS for text in map(labels.spelling, values))


def _is_empty(value: Any) -> bool:
    return labels.identifier(value) is None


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
        text = labels.identifier(str(value).lower() if isinstance(value, bool) else value)
        return text and re.sub(r"^(-?\d+)\.0+$", r"\1", text)

    names = [name(value) for value in values]
    counts = Counter(text for text in names if text is not None)
    missing = {text for text in counts if text.casefold() in labels.MISSING}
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
    n_words = sum(count for text, count in odd.items() if text.strip().casefold() not in labels.MISSING)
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
