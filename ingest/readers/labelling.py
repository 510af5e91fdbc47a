"""From a column's values to 1, 0 and unlabelled, and what the 1 means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from featurestore.errors import listing
from featurestore.labels import SPELLINGS, label_map, spelling
from ingest.options import ReadOptions
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Column, Table

MISSING = {"na", "n/a", "nan", "null", "#n/a", "<na>"}  # as R, pandas and spreadsheets write it
_MEANINGS = {"wrong": "error", "incorrect": "error", "error": "error", "correct": "true", "true": "true"}
_ERROR_WORDS = {"error", "errors", "mistake", "mistakes", "wrong", "incorrect"}
_STRAY_SHARE = 0.2  # beyond it, odd values are a third class, not slips in some rows


@dataclass(frozen=True)
class Labels:
    by_spelling: dict[str | None, int | None]

    def __call__(self, value: Any, what: str = "the label") -> int | None:
        try:
            return self.by_spelling[spelling(value)]
        except KeyError:
            known = listing(repr(text) for text in self.by_spelling if text and text not in MISSING)
            raise RowError(f"{what} is {brief(value)}, while the other labels are {known}") from None

    def spellings(self, label: int) -> str:
        found = [repr(text) for text, value in self.by_spelling.items() if value == label]
        return " or ".join(sorted(found)) or "no value"


def declined(options: ReadOptions) -> bool:
    return options.label is not None and options.label.strip().lower() == "none"


def says_error(column: Column | None) -> bool:
    """Whether a column has a name such as `is_error`."""
    words = set() if column is None else set((column.key, *column.path)[-1].lower().split("_"))
    return bool(words & _ERROR_WORDS) and not words & {"no", "not", "free", "without"}


def meaning(options: ReadOptions, column: Column | None) -> str | None:
    """What the options say that 1 means."""
    if options.label_means:
        return options.label_means
    positive = spelling(options.positive) or ""
    return "error" if positive == "true" and says_error(column) else _MEANINGS.get(positive)


def named_meaning(options: ReadOptions, column: Column | None) -> str | None:
    """What 1 means in a column with a name that leaves no doubt."""
    name = "" if column is None or options.positive else (column.key, *column.path)[-1].lower()
    return {"is_true": "true", "is_correct": "true", "is_error": "error", "is_wrong": "error"}.get(name)


def fit(values: Iterable[Any], what: str, positive: str | None, table: Table) -> Labels:
    """Two classes from `values`. A few strays are left out of the result, and so become bad rows."""
    counts = Counter(text for text in map(spelling, values) if text is not None)
    absent = MISSING.intersection(counts) - {spelling(positive)}
    present = counts.keys() - absent
    if len(present) < 2 and not present <= SPELLINGS.keys():  # in a pair such as EU/NA, it is a class
        absent = set()
    n_absent = sum(counts.pop(text) for text in absent)
    strays = _strays(counts, positive)
    if (
        sum(counts[text] for text in strays) <= max(1, _STRAY_SHARE * counts.total())
        and counts.keys() - strays
    ):
        for text in strays:
            del counts[text]
    by_spelling = label_map(counts.elements(), what, positive)
    if absent:
        spelled = listing(map(repr, sorted(absent)))
        table.warnings.append(f"{what} has {spelled} {n_absent} time(s), taken to mean no label.")
    return Labels({**by_spelling, **dict.fromkeys(absent)})


def _strays(counts: Counter[str], positive: str | None) -> set[str]:
    if positive is None:
        return counts.keys() - SPELLINGS.keys()
    classes: Counter[str | int] = Counter()
    for text, count in counts.items():
        classes[SPELLINGS.get(text, text)] += count
    wanted = spelling(positive) or ""
    kept = {SPELLINGS.get(wanted, wanted)}
    if not kept <= classes.keys():
        return set()
    others = [(kind, count) for kind, count in classes.most_common() if kind not in kept]
    if len(others) > 1 and others[0][1] == others[1][1]:  # neither is plainly the other class
        return set()
    kept.update(kind for kind, _ in others[:1])
    return {text for text in counts if SPELLINGS.get(text, text) not in kept}
