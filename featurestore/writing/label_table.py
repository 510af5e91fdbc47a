"""A table of new labels: which column holds them, and what its 1 means."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError, listing, suggestion
from featurestore.storage import tables
from featurestore.store_options import RelabelOptions
from featurestore.utils.column_names import ID, LABEL, normal, usual_column
from featurestore.utils.labels import label_map, spelling, stated_meaning
from featurestore.writing.arrays import named_columns
from featurestore.writing.meta_table import with_usual_names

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

    def label_means(self, column: str, options: RelabelOptions, stored: str) -> tuple[str, list[str]]:
        """What 1 means in the new labels, and any warning. `stored` is what it has meant so far."""
        if means := stated_meaning(column, options.positive, options.label_means):
            changed = f"Label 1 meant {stored}, and means {means} from here on."
            return means, [] if stored in (means, "unknown") else [changed]
        if stored == "unknown":
            return stored, []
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
        return stored, []
