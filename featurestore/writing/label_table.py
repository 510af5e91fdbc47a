"""A table of new labels: which column holds them, what its 1 means, and which stored rows they are for."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from featurestore.catalog.export import inert
from featurestore.errors import InputError, listing, suggestion
from featurestore.options import RelabelOptions
from featurestore.storage import tables
from featurestore.storage.datasets import Dataset
from featurestore.utils.column_names import GROUP, ID, LABEL, TEXT, normal, usual_column
from featurestore.utils.labels import identifier, label_map, spelling, stated_meaning
from featurestore.writing.adding import with_usual_names
from featurestore.writing.arrays import named_columns

_EXPORTED = {*tables.EXAMPLES.names, "text", "prompt"}


def holds_states(column: str) -> bool:
    """Whether this is the name of a layer's vectors in a Parquet export."""
    return bool(re.fullmatch(r"layer_[0-9]+", column))


@dataclass(frozen=True)
class LabelTable:
    """Columns of plain values, each as long as `chain_id`."""

    columns: dict[str, list[Any]]

    @classmethod
    def of(cls, table: Any) -> LabelTable:
        given = named_columns(table, "The table")
        if not given:
            raise InputError(
                "relabel takes a dict of columns, a list of dicts, or a pandas or Arrow table, with `chain_id` "
                "and `label`. For a file, run `featurestore relabel NAME --from FILE`."
            )
        columns = {name: tables.plain(values) for name, values in given.items() if not holds_states(name)}
        columns = with_usual_names(columns)
        if (ids := usual_column(columns, ID[::-1])) is None:
            raise InputError(
                f"The labels need a `chain_id` column, and there are only: {listing(columns)}. "
                "`featurestore export --text` writes each chain's id beside its text."
            )
        columns["chain_id"] = columns.pop(ids)
        for name in ("chain_id", *columns):
            if not isinstance(columns[name], list) or len(columns[name]) != len(columns["chain_id"]):
                raise InputError(f"The column {name!r} must have one value for each chain_id.")
        return cls(columns)

    @property
    def is_export(self) -> bool:
        """Whether it began as our own export, in which `label` may still hold the old labels."""
        return not self.columns.keys().isdisjoint({"row", "group_id", "text_hash"})

    def label_column(self, named: str | None) -> str:
        if named is not None:
            named = named if named in self.columns else normal(named)
            if named not in self.columns:
                raise InputError(
                    f"--label names {named!r}, but there is no such column.{suggestion(named, self.columns)} "
                    f"Choose among: {listing(self.columns, 40)}."
                )
            return named
        if not self.is_export and (
            usual := usual_column(self.columns, LABEL, "Name one with --label COLUMN.")
        ):
            return usual
        possible = [name for name in self.columns if name == "label" or name not in _EXPORTED]
        filled = [name for name in possible if any(map(spelling, self.columns[name]))] or possible
        if len(filled) != 1:
            raise InputError(
                f"It is not clear which column holds the new labels: {listing(filled or self.columns, 40)}. "
                "Name it with --label COLUMN."
            )
        return filled[0]

    def labels(self, column: str, positive: str | None) -> list[int | None]:
        values = self.columns[column]
        by_spelling = label_map(values, f"The column {column!r}", positive)
        return [by_spelling[spelling(value)] for value in values]

    def label_means(self, column: str, options: RelabelOptions, stored: str) -> str | None:
        """What the table or the options say that 1 means. None where it goes on meaning `stored`."""
        means = stated_meaning(column, options.positive, options.label_means)
        if means or stored == "unknown":
            return means or stored
        if column != "label" or options.positive:
            raise InputError(
                f"Label 1 means {stored} in the dataset, and nothing tells what {options.positive or 'a 1 or yes'} "
                f"in {column!r} means. Say so with --label-means: error, true, or your own words."
            )
        if stored == "error" and {spelling(value) for value in self.columns[column]} & {"true", "yes"}:
            raise InputError(
                "Label 1 means error in the dataset, and true or yes in 'label' may mean an error or a right answer. "
                "Say which with --label-means error or --label-means true."
            )
        return None


_WITHIN_CHAIN = ("row", "step", "position", "token_index")
# Three zeros after the mark may be thousands.
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:[.,]00?)?")

Key = tuple[str | None, ...]  # a chain's id, then the values that name some of its rows


def match(
    table: LabelTable,
    labels: list[int | None],
    dataset: Dataset,
    examples: pa.Table,
    chains: pa.Table,
    options: RelabelOptions,
) -> tuple[dict[int, int | None], list[str]]:
    """The new label of each row that the table speaks of, and warnings."""
    places, cautions = _places_about(table, dataset)
    names = ["chain_id", *_columns_within_chain(table, dataset, examples, options.per)]
    rows = _rows_by_key(examples, names)
    keys = list(zip(*(_as_stored(table.columns[n], examples[n].to_pylist()) for n in names), strict=True))
    by_key: dict[Key, set[int | None]] = defaultdict(set)
    for place in places:
        if keys[place][0] is not None or labels[place] is not None:
            by_key[keys[place]].add(labels[place])

    def described(some: list[Key]) -> str:
        return listing((" ".join(f"{n} {v!r:.60}" for n, v in zip(names, k, strict=True)) for k in some), 5)

    unknown = [key for key in by_key if key not in rows]
    contradictory = [key for key, given in by_key.items() if key in rows and {0, 1} <= given]
    faults = []
    if unknown:
        faults.append(
            f"{len(unknown)} of the table's {len(by_key)} ids are not in {dataset.name!r}: {described(unknown)}. "
            f"Its ids look like {described(list(rows)[:2])}."
        )
    if contradictory:
        by_row = len(names) == 1 and not table.columns.keys().isdisjoint(_WITHIN_CHAIN)
        faults.append(
            f"{len(contradictory)} id(s) are given both labels: {described(contradictory)}."
            + (" If each row is to have its own label, pass --per row." if by_row else "")
        )
    usable = by_key.keys() - {*unknown, *contradictory}
    if faults and not (options.skip_bad and usable):
        remedy = "Correct them, or pass --skip-bad to go on without them." if usable else "Correct them."
        raise InputError(" ".join([*faults, "No label was changed.", remedy]))
    matched = {place: rows[keys[place]][0] for place in places if keys[place] in usable}
    _check_texts(table, examples, matched)
    _check_groups(table, examples, matched)
    _check_ids(table, examples, chains, matched)
    # A judge may fill in just one of a chain's rows, so an empty label gives way to any other.
    new = {row: max(by_key[key] - {None}, default=None, key=bool) for key in usable for row in rows[key]}
    return new, cautions + [f"Skipped: {fault}" for fault in faults]


def _places_about(table: LabelTable, dataset: Dataset) -> tuple[list[int], list[str]]:
    """The table's rows that are about this dataset. Chain ids repeat from one dataset to the next."""
    places = everything = list(range(len(table.columns["chain_id"])))
    for column, name in (("dataset", dataset.name), ("model", dataset.model)):
        values = _as_stored(table.columns.get(column, ()), [name])
        if identifier(name) in values:
            places = [place for place in places if values[place] in (identifier(name), None)]
        elif table.is_export and (others := sorted(filter(None, set(values)))):
            raise InputError(
                f"The table is an export of the {column} {listing(others, 5)}, not {name}. If the same ids "
                f"stand for the same chains in both, delete its `{column}` column."
            )
    n_others = len(everything) - len(places)
    return places, [
        f"Passed over {n_others} row(s) of the table that name another dataset."
    ] if n_others else []


def _columns_within_chain(
    table: LabelTable, dataset: Dataset, examples: pa.Table, per: str | None
) -> list[str]:
    """The table's columns that say which of a chain's rows a label is for. None if it is for them all."""
    if per == "chain":
        return []
    present = [name for name in _WITHIN_CHAIN if name in table.columns]
    if per == "row":
        if not present:
            raise InputError(
                "--per row needs a column `row`, `step` or `position`, as an export has. Add one."
            )
        return present
    by_step = {"row", "step"}.intersection(present) and _varies(examples, "step", ["chain_id"])
    by_token = "token_index" in present and not table.is_export
    if not (by_step or by_token or _varies(examples, "label", ["chain_id"])):
        return []
    if _varies(examples, "label", ["chain_id", *present]):
        raise InputError(
            f"{dataset.title} has different labels within a chain, such as one for each step, and the table "
            "does not tell those rows apart. Add a `step` or `row` column, as an export has, or pass "
            "--per chain to give all of a chain's rows one label."
        )
    return present


def _varies(examples: pa.Table, column: str, within: list[str]) -> bool:
    """Whether rows that agree in the columns `within` can differ in `column`. Null counts as a value."""

    def n_distinct(names: list[str]) -> int:
        return len(examples.group_by(names, use_threads=False).aggregate([]))

    return n_distinct([*within, column]) > n_distinct(within)


def _rows_by_key(examples: pa.Table, names: list[str]) -> dict[Key, list[int]]:
    rows = defaultdict(list)
    for row, key in enumerate(zip(*(examples[name].to_pylist() for name in names), strict=True)):
        rows[tuple(map(identifier, key))].append(row)
    return dict(rows)


def _as_stored(values: Iterable[Any], stored: Iterable[Any]) -> list[str | None]:
    """Each value as the one stored value that it can stand for, after a CSV export and a spreadsheet."""

    def loose(text: str) -> str:
        number = _WHOLE_NUMBER.fullmatch(text)
        return number[1] if number else inert(text)

    known = {text for text in map(identifier, set(stored)) if text is not None}
    fits = defaultdict(list)
    for text in known:
        fits[loose(text)].append(text)

    def restore(text: str | None) -> str | None:
        if text is None or text in known:
            return text
        candidates = fits.get(loose(text.removeprefix("'")), [])
        return candidates[0] if len(candidates) == 1 else text

    return [restore(identifier(value)) for value in values]


def _check_groups(table: LabelTable, examples: pa.Table, rows: dict[int, int]) -> None:
    """Refuse a table that puts chains in one group that the store keeps apart."""
    if (column := usual_column(table.columns, GROUP)) is None:
        return
    stored = examples["group_id"].to_pylist()
    pairs = {(identifier(table.columns[column][place]), stored[row]) for place, row in rows.items()}
    given = [group for group, _ in pairs if group is not None]
    if len(set(given)) < len(given):
        raise InputError(
            f"The column {column!r} puts chains together that are in different groups in the store, and relabel "
            "changes only labels. Store the dataset again with these groups and --replace, or delete the column."
        )


def _check_ids(table: LabelTable, examples: pa.Table, chains: pa.Table, rows: dict[int, int]) -> None:
    """Refuse a table whose text for a chain is that of another, as when its ids count from another number."""
    if (column := usual_column(table.columns, TEXT[:2])) is None:
        return
    stored = dict(zip(chains["chain_id"].to_pylist(), chains["text"].to_pylist(), strict=True))
    texts, chain_ids = set(stored.values()), examples["chain_id"].to_pylist()
    for place, row in rows.items():
        if (text := str(table.columns[column][place])) in texts and text != stored[chain_ids[row]]:
            raise InputError(
                f"The table gives chain {chain_ids[row]!r} the text of another chain, so its ids are not the "
                "store's. `featurestore export --text` writes each chain's id beside its text."
            )


def _check_texts(table: LabelTable, examples: pa.Table, rows: dict[int, int]) -> None:
    """Refuse an export of other texts than those stored. `rows` has a stored row for each of its places."""
    if (given := table.columns.get("text_hash")) is None:
        return
    stored = examples["text_hash"].to_pylist()
    other = {
        examples["chain_id"][row].as_py(): None
        for place, row in rows.items()
        # A spreadsheet rewrites a hash that looks like a number, so only the rest are compared.
        if stored[row] and re.search("[a-df]", str(given[place] or "")) and given[place] != stored[row]
    }
    if other:
        raise InputError(
            f"By its `text_hash` column, the table has another text than the store for {len(other)} chain(s): "
            f"{listing(map(repr, other), 5)}. The dataset was probably replaced after the export. Export and "
            "judge it again or, if the labels still hold, delete that column."
        )
