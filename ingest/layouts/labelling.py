"""From a column's values to 1, 0 and unlabelled, and what the 1 means."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.utils.labels import MEANINGS, MISSING, SPELLINGS, label_map, spelling
from ingest.layouts.columns import is_none
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Column, Table

_OTHER_TASKS = "To predict them as they are, pass --task classes or --task number."
_UNCLEAR_VALUES = {"false", "right"}  # they may answer the column's name, or be the opposite of "left"
# Words in a column's name, which tell what the value true means in it.
_FAULT_STEMS = (
    "hallucinat",
    "fabricat",
    "untrue",
    "untruthful",
    "inaccura",
    "invalid",
    "unsupported",
    "fake",
)
_OTHER_STEMS = (
    "toxic",
    "harm",
    "unsafe",
    "refus",
    "decept",
    "deceiv",
    "dishonest",
    "lie",
    "lying",
    "sycophan",
)
_TRUTH_NAMES = {"label", "labels", "target", "class", "y", "answer", "verdict", "gold", "factual", "truthful"}
_PREDICATES = {"is", "was", "has", "contains", "did"}
_NEGATIONS = {"no", "not", "non", "free", "without"}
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


def _words(column: Column | None) -> list[str]:
    return [] if column is None else (column.key, *column.path)[-1].lower().split("_")


def _meaning_of_true(column: Column | None) -> str | None:
    """What the value true says in a column of this name: `error`, `true`, or None if the name does not tell."""
    words = _words(column)
    found = {MEANINGS.get(word.removesuffix("s")) for word in words}
    found |= {"error" for word in words if word.startswith(_FAULT_STEMS)}
    if "error" in found and "true" in found:  # true_or_false says nothing, and true_error is an error
        return None if "false" in words else "error"
    means = "error" if "error" in found else "true" if "true" in found else None
    return {"error": "true", "true": "error"}[means] if means and _NEGATIONS.intersection(words) else means


def says_error(column: Column | None) -> bool:
    """Whether a column has a name such as `is_error`."""
    return _meaning_of_true(column) == "error"


def meaning(options: ReadOptions, column: Column | None) -> str | None:
    """What the options say that 1 means."""
    if options.label_means:
        return options.label_means
    positive = spelling(options.positive) or ""
    if positive != "true":
        return None if positive in _UNCLEAR_VALUES else MEANINGS.get(positive)
    # The value true answers the column's name. Under a name such as is_toxic it says nothing of truth.
    words = _words(column)
    if means := _meaning_of_true(column):
        return means
    if _TRUTH_NAMES.intersection(words):
        return "true"
    is_other = _PREDICATES.intersection(words[:1]) or any(word.startswith(_OTHER_STEMS) for word in words)
    return None if is_other else "true"


def recorded_meaning(table: Table, options: ReadOptions, column: Column | None) -> str:
    """What 1 means, by the options, else by a column's name that leaves no doubt, such as `is_correct`."""
    means, words = meaning(options, column), _words(column)
    if means is None and not options.positive and len(words) == 2 and words[0] == "is":
        means = MEANINGS.get(words[1]) if words[1] != "right" else None
    is_guess = means == "true" == spelling(options.positive) and not options.label_means
    if is_guess and words and not (_meaning_of_true(column) or _TRUTH_NAMES.intersection(words)):
        table.warnings.append(
            f"--positive true is taken to say that 1 marks a true text. If true in {column} marks something "
            "else, say what with --label-means."
        )
    return means or "unknown"


def find(
    table: Table,
    options: ReadOptions,
    required: bool,
    spans: Column | None = None,
    span_labels: Sequence[Any] = (),
) -> tuple[Column | None, Labels | None]:
    """The column of the chains' own labels, and the one rule for those and the spans' labels."""
    if is_none(options.label):
        return None, None
    optional = not required and options.label is None and options.positive is None
    try:
        column = table.find(options.label, names.LABEL[:1] if spans else names.LABEL, "--label")
        column = None if column == spans else column
        if column is None and spans is None:
            if optional:
                return None, None
            raise table.lacks("label", "Name it with --label COLUMN; --label none ingests it unlabelled.")
        values = [column.of(row) for row in table.rows] if column else []
        values += span_labels
        what = f"The column {column or spans}"
        labels = fit(values, what, options.positive, table)
        if optional:
            for value in values:
                labels(value)
    except (InputError, RowError):
        if not optional:
            raise
        table.notes.append("The labels do not make two plain classes, and were not read.")
        return None, None
    if len(labels.by_spelling) > 1:
        places = " and ".join(str(each) for each in (column, spans) if each)
        table.notes.append(
            f"Took labels from {places}: {labels.spellings(1)} is 1, and {labels.spellings(0)} is 0."
        )
    elif required:
        table.warnings.append(f"No row of {table.title_in_sentence} has a label.")
    return column, labels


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
    by_spelling = label_map(counts.elements(), what, positive, _OTHER_TASKS)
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
