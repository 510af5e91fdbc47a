"""From a column's values to 1, 0 and unlabelled, and what the 1 means; or to classes or numbers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.storage.records import DefaultTarget
from featurestore.storage.tables import free_field_name
from featurestore.utils.labels import MEANINGS, MISSING, SPELLINGS, label_map, spelling
from featurestore.utils.target_values import survey
from ingest.layouts.columns import columns_named, is_none
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Column, Row, Table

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
_TRUTH_NAMES = {"label", "labels", "target", "class", "y", "answer", "verdict", "gold", "factual", "truthful"}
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
        texts = [repr(text) for text, value in self.by_spelling.items() if value == label]
        return " or ".join(sorted(texts)) or "no value"


def _words(column: Column | None) -> list[str]:
    return [] if column is None else column.name.lower().split("_")


def _meaning_of_true(column: Column | None) -> str | None:
    """What the value true says in a column of this name: `error`, `true`, or None if the name does not tell."""
    words = _words(column)
    meanings = {MEANINGS.get(word.removesuffix("s")) for word in words}
    meanings |= {"error" for word in words if word.startswith(_FAULT_STEMS)}
    if "error" in meanings and "true" in meanings:  # true_or_false says nothing, and true_error is an error
        return None if "false" in words else "error"
    means = "error" if "error" in meanings else "true" if "true" in meanings else None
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
    return _meaning_of_true(column) or ("true" if _TRUTH_NAMES.intersection(_words(column)) else None)


def recorded_meaning(options: ReadOptions, column: Column | None) -> str:
    """What 1 means, by the options, else by a column's name that leaves no doubt, such as `is_correct`."""
    means, words = meaning(options, column), _words(column)
    if means is None and not options.positive and len(words) == 2 and words[0] == "is":
        means = MEANINGS.get(words[1]) if words[1] != "right" else None
    return means or "unknown"


def find(
    table: Table, options: ReadOptions, spans: Column | None = None, span_labels: Sequence[Any] = ()
) -> tuple[Column | None, Labels | None]:
    """The column of the chains' own labels, and the one rule for those and the spans' labels."""
    if is_none(options.label):
        return None, None
    column = table.find(options.label, names.LABEL[:1] if spans else names.LABEL, "--label")
    column = None if column == spans else column
    if column is None and spans is None:
        raise _no_label(table)
    values = [*(column.of(row) for row in table.rows if column), *span_labels]
    rule = fit(values, f"The column {column or spans}", options.positive, table, takes_classes=spans is None)
    if len(rule.by_spelling) > 1:
        places = " and ".join(str(each) for each in (column, spans) if each)
        table.notes.append(
            f"Took labels from {places}: {rule.spellings(1)} is 1, and {rule.spellings(0)} is 0."
        )
    else:
        table.warnings.append("No row has a label.")
    return column, rule


def _no_label(table: Table) -> InputError:
    """A column is suggested only if no other has two values."""
    rows = table.some_rows()
    spellings = {each: {spelling(each.of(row)) or "na" for row in rows} - MISSING for each in table.fields()}
    pairs = [each.dotted for each, pair in spellings.items() if len(pair) == 2 and " " not in "".join(pair)]
    readings = [{"label": name} for name in (*pairs, "none")] if len(pairs) < 2 else []
    return table.lacks(
        "label",
        f"Name it with --label COLUMN (of two values: {listing(pairs)}), and add --task classes or --task number if "
        "it is not binary. --label none reads no labels.",
        *readings,
    )


def fit(
    values: Iterable[Any], what: str, positive: str | None, table: Table, takes_classes: bool = False
) -> Labels:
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
    try:
        by_spelling = label_map(counts.elements(), what, positive)
    except InputError as error:
        readings = [
            {"positive": text} for text in sorted(counts, key=lambda text: MEANINGS.get(text) != "error")
        ]
        if len(counts) > 2:
            readings = [{"task": "classes"}, {"task": "number"}] if takes_classes else []
        raise Ambiguity(str(error), *(() if positive else readings)) from None
    if absent:
        spelled = listing(map(repr, sorted(absent)))
        table.notes.append(f"{what} has {spelled} {n_absent} time(s), taken to mean no label.")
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


class TargetColumns:
    """The label columns of `--task classes|number`. They are kept as written, among the other fields."""

    def __init__(self, table: Table, options: ReadOptions) -> None:
        binary_only = [name for name in ("positive", "label_means", "label_turns") if options.has(name)]
        if binary_only or is_none(options.label):
            flag = f"--{binary_only[0].replace('_', '-')}" if binary_only else "--label none"
            raise InputError(f"{flag} does not go with --task {options.task}. Leave one of them out.")
        usual = None if options.label else table.usual(names.LABEL, "--label")
        self.columns = [usual] if usual else columns_named(table, options.label, "--label")
        if not self.columns:
            raise table.lacks("label", "Name it with --label COLUMN.")
        if len(self.columns) > 1 and options.task != "number":
            raise InputError("Only numbers are fitted together. Give --label one column of classes.")
        self._fields: dict[str, Column] = {}
        for column in self.columns:
            name = "_".join((column.key, *column.path))
            name = free_field_name(name, {*table.columns, *self._fields} - {column.key})
            note, cautions = survey(
                [column.of(row) for row in table.rows], options.task, f"The column {column}"
            )
            table.notes.append(f"{note} It is the default target, as the field {name}.")
            table.warnings += cautions
            self._fields[name] = column
        self.target = DefaultTarget(task=options.task, fields=list(self._fields))

    def of(self, row: Row) -> dict[str, Any]:
        cells = {name: column.of(row) for name, column in self._fields.items()}
        for name, cell in cells.items():
            if isinstance(cell, list | dict):
                raise RowError(f"{self._fields[name]} is {brief(cell)}, and a target takes one value")
        return cells
