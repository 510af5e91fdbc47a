"""From a column's values to 1, 0 and unlabelled, and what the 1 means; or to classes or numbers."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.storage.tables import free_field_name
from featurestore.utils.column_names import LABEL
from featurestore.utils.labels import MEANINGS, MISSING, SPELLINGS, label_map, spelling, survey
from ingest.options import ReadOptions
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Ambiguity, Column, Table, is_none

# Words in a column's name, which tell what the value true means in it.
_FAULTS = ("hallucinat", "fabricat", "untrue", "untruthful", "inaccura", "invalid", "unsupported", "fake")
_TRUTH_NAMES = {"label", "labels", "target", "class", "y", "answer", "verdict", "gold", "factual", "truthful"}
_NEGATIONS = {"no", "not", "non", "free", "without"}
_STRAY_SHARE = 0.2  # beyond it, odd values are a third class, not slips in some rows


class Labels(dict[str | None, int | None]):
    """The label of each spelling in a column."""

    def of(self, value: Any, what: str = "the label") -> int | None:
        text = spelling(value)
        if text not in self:
            known = listing(repr(other) for other in self if other and other not in MISSING)
            raise RowError(f"{what} is {brief(value)}, while the other labels are {known}")
        return self[text]

    def spellings(self, label: int) -> str:
        return " or ".join(sorted(repr(text) for text in self if self[text] == label)) or "no value"


def meaning_of_true(name: str) -> str | None:
    """Return what the value true says in a column of this name: `error`, `true`, or None if that does not tell."""
    words = name.lower().split("_")
    meanings = {
        "error" if word.startswith(_FAULTS) else MEANINGS.get(word.removesuffix("s")) for word in words
    }
    if meanings >= {"error", "true"}:  # true_or_false says nothing, and true_error is an error
        return None if "false" in words else "error"
    if meanings == {None}:
        return None
    return "error" if ("error" in meanings) == _NEGATIONS.isdisjoint(words) else "true"


def meaning(options: ReadOptions, name: str) -> str:
    """Return what 1 means in the column `name`, by the options, else by a name such as `is_correct`."""
    positive, name = spelling(options.positive), name.lower()
    if positive == "true":  # it answers the column's name, which under is_toxic says nothing of truth
        evident = meaning_of_true(name) or ("true" if _TRUTH_NAMES.intersection(name.split("_")) else None)
    elif positive:  # `false` may answer the name too, and `right` be the opposite of left
        evident = None if positive in ("false", "right") else MEANINGS.get(positive)
    else:
        evident = MEANINGS.get(name[3:]) if name.startswith("is_") and name != "is_right" else None
    return options.label_means or evident or "unknown"


def find(
    table: Table, options: ReadOptions, spans: Column | None = None, span_labels: Sequence[Any] = ()
) -> tuple[Column | None, Labels | None]:
    """Return the column of the rows' labels, and the one rule for those and their spans' labels."""
    if is_none(options.label):
        return None, None
    column = table.find(options.label, LABEL[:1] if spans else LABEL, "label")
    column = None if column == spans else column
    if column is None and spans is None:
        raise _no_label(table)
    values = [*(column.of(row) for row in table.rows if column), *span_labels]
    rule = fit(values, column or spans, options.positive, table, takes_classes=spans is None)
    if len(rule) > 1:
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
    return table.lacks(
        "label",
        f"Name it with --label COLUMN (of two values: {listing(pairs)}), and add --task classes or --task number if "
        "it is not binary. --label none reads no labels.",
        *({"label": name} for name in (*pairs, "none") if len(pairs) < 2),
    )


def fit(
    values: Iterable[Any],
    column: Column | None,
    positive: str | None,
    table: Table,
    takes_classes: bool = False,
) -> Labels:
    """Return two classes for a column's values. A few strays are left out, and so make bad rows."""
    counts = Counter(filter(None, map(spelling, values)))
    absent = MISSING.intersection(counts) - {spelling(positive)}
    present = counts.keys() - absent
    if len(present) < 2 and not present <= SPELLINGS.keys():  # in a pair such as EU/NA, it is a class
        absent = set()
    if n_absent := sum(counts.pop(text) for text in absent):
        spelled = listing(map(repr, sorted(absent)))
        table.notes.append(f"The column {column} has {spelled} {n_absent} time(s), taken to mean no label.")
    usual = _two_classes(counts, spelling(positive))
    if usual and counts.total() - usual.total() <= max(1, _STRAY_SHARE * counts.total()):
        counts = usual
    try:
        return Labels(label_map(counts.elements(), f"The column {column}", positive) | dict.fromkeys(absent))
    except InputError as error:
        readings = [{"positive": text} for text in sorted(counts, key=lambda t: MEANINGS.get(t) != "error")]
        if len(counts) > 2:
            readings = [{"task": "classes"}, {"task": "number"}] if takes_classes else []
        raise Ambiguity(str(error), *(() if positive else readings)) from None


def _two_classes(counts: Counter[str], positive: str | None) -> Counter[str]:
    """The counts of 1 and 0, or of the positive class and the commonest other. Empty if those are not plain."""
    kept: list[Any] = [0, 1]
    if positive:
        classes = Counter(SPELLINGS.get(text, text) for text in counts.elements())
        wanted = SPELLINGS.get(positive, positive)
        n_wanted, others = classes.pop(wanted, 0), dict(classes.most_common(2))
        is_tied = len(set(others.values())) < len(others)
        kept = [wanted, *others][:2] if n_wanted and not is_tied else []
    return Counter({text: count for text, count in counts.items() if SPELLINGS.get(text, text) in kept})


def target_columns(table: Table, options: ReadOptions) -> dict[str, Column]:
    """Return the label columns of `--task classes|number`, by the names of the fields that keep them as written."""
    binary_only = [name for name in ("positive", "label_means", "label_turns") if options.has(name)]
    if binary_only or is_none(options.label):
        flag = f"--{binary_only[0].replace('_', '-')}" if binary_only else "--label none"
        raise InputError(f"{flag} does not go with --task {options.task}. Leave one of them out.")
    columns = table.all_named(options.label, "label") or [*filter(None, [table.usual(LABEL, "label")])]
    if not columns:
        raise table.lacks("label", "Name it with --label COLUMN.")
    if len(columns) > 1 and options.task != "number":
        raise InputError("Only numbers are fitted together. Give --label one column of classes.")
    fields: dict[str, Column] = {}
    for column in columns:
        name = free_field_name("_".join((column.key, *column.path)), {*table.columns, *fields} - {column.key})
        note, cautions = survey([column.of(row) for row in table.rows], options.task, f"The column {column}")
        table.notes.append(f"{note} It is the default target, as the field {name}.")
        table.warnings += cautions
        fields[name] = column
    return fields
