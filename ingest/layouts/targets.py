"""`--task classes|number`: label columns that are not binary. They are kept as written, among the other fields."""

from __future__ import annotations

from typing import Any

from featurestore.errors import InputError
from featurestore.storage.records import DefaultTarget
from featurestore.storage.tables import free_field_name
from featurestore.utils.target_values import survey
from ingest.layouts.columns import columns_named, is_none
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, brief
from ingest.readers.table import Column, Row, Table


class TargetColumns:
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
