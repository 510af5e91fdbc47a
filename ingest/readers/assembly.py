"""What every kind of chain has: an id, a group, a format, template fields and the other columns."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable
from typing import Any

from featurestore.errors import listing
from featurestore.labels import identifier
from featurestore.util import text_hash
from ingest.chains import Chain, Kind, Source
from ingest.options import ReadOptions
from ingest.readers import limits, names
from ingest.readers.cells import RowError, as_name
from ingest.readers.table import Column, Row, Table
from ingest.templates import field_names


class Assembly:
    """Completes the chains that a reader makes from rows, and collects the rows that it rejects."""

    def __init__(
        self, table: Table, options: ReadOptions, used: Iterable[Column | None], *, chain_file: bool = False
    ) -> None:
        self.table = table
        self.group_named = options.group is not None
        self.group = table.find(options.group, names.GROUP, "--group")
        self.format = table.usual(names.FORMAT)
        self.fields = {
            name: table.named(name, "--template")
            for name in field_names(options.template or "")
            if name != "text"
        }
        self.id = self._id_column(chain_file)
        self.given_ids = {identifier(self.id.of(row)) for row in table.rows} if self.id else set()
        self.id_lines: dict[str, int] = {}
        self.n_ungrouped = 0
        taken = {col.key for col in (*used, self.id, self.format, self.group) if col and not col.path}
        if self.group and self.group_named:
            taken.discard(self.group.key)
        self.extra = set(table.columns) - taken

    def _id_column(self, chain_file: bool) -> Column | None:
        column = self.table.usual(names.ID)
        if column is None or chain_file:
            return column
        values = [column.of(row) for row in self.table.rows]
        ids = {identifier(value) for value in values if not isinstance(value, list | dict)} - {None}
        if len(ids) == len(values):
            return column
        self.table.notes.append(f"{column} does not tell every row apart, so chains are numbered.")
        return None

    def fields_of(self, row: Row) -> dict[str, str] | None:
        fields = {}
        for name, column in self.fields.items():
            value = column.of(row)
            if value is None:
                raise RowError(f"{column} has no value for the template")
            fields[name] = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return fields or None

    def chains(self, make: Callable[[Row], Chain]) -> list[Chain]:
        """`make` gives a row's content and labels. It may set the group to use where the user gives none.

        The table's rows are used up, so that the data is not in memory twice.
        """
        chains, rows = [], self.table.rows
        rows.reverse()
        while rows:
            row = rows.pop()
            try:
                chains.append(self._complete(make(row), row))
            except RowError as error:
                self.table.bad.append((row.line, str(error)))
        return chains

    def _complete(self, chain: Chain, row: Row) -> Chain:
        if (length := len(chain.input_ids or chain.text)) > limits.MAX_TEXT:
            unit = "token ids" if chain.input_ids else "characters"
            raise RowError(f"it has {length:,} {unit}, and the limit is {limits.MAX_TEXT:,}")
        chain.id = self._id(row)
        chain.group = self._group(row) or chain.group or group_of(chain.text or str(chain.input_ids))
        if self.format:
            chain.format = identifier(as_name(self.format.of(row), "the format"))
        if self.fields:
            chain.fields = self.fields_of(row)
        if self.extra:
            chain.extra = {key: row.cells[key] for key in sorted(self.extra.intersection(row.cells))} or None
        chain.origin = self.table.origin(row.line)
        return chain

    def _id(self, row: Row) -> str:
        given = identifier(as_name(self.id.of(row), "the id")) if self.id else None
        if given is None:
            number = str(row.number)
            while number in self.given_ids:
                number = f"row-{number}"
            return number
        if given in self.id_lines:
            raise RowError(f"the id {given!r} is already that of {self.table.origin(self.id_lines[given])}")
        self.id_lines[given] = row.line
        return given

    def _group(self, row: Row) -> str | None:
        if self.group is None:
            return None
        group = identifier(as_name(self.group.of(row), "the group"))
        if group is None and self.group_named:
            raise RowError(f"the group {self.group} is empty")
        self.n_ungrouped += group is None
        return group

    def source(self, kind: Kind, chains: list[Chain], label_means: str, unit: str = "text") -> Source:
        table = self.table
        if self.group is None:
            table.notes.append(f"Each distinct {unit} is a group.")
        else:
            table.notes.append(f"Groups are the values of {self.group}.")
        if self.n_ungrouped:
            table.notes.append(f"{self.n_ungrouped} row(s) have no group, and are grouped by their {unit}.")
        if conflicts := _conflicts(chains):
            table.warnings.append(
                f"{len(conflicts)} row(s) repeat an earlier text with a different label: "
                f"{listing(conflicts, 5)}. All are kept; correct or remove the wrong ones."
            )
        return Source(
            table.name,
            kind,
            chains,
            label_means,
            bad=table.bad_rows(),
            notes=table.notes,
            warnings=table.warnings,
        )


def group_of(text: str) -> str:
    """The default group. Copies that differ only in outer spaces or in how accents are encoded share it."""
    return text_hash(identifier(text) or "")


def _conflicts(chains: list[Chain]) -> list[str]:
    """The rows that label a read point otherwise than an earlier row with the same content."""
    first: dict[Any, Chain] = {}
    copies: dict[Any, list[Chain]] = {}
    for chain in chains:
        content: Any = chain.text or tuple(chain.input_ids or ())
        if chain.fields:
            content = (content, *chain.fields.values())
        if (original := first.setdefault(content, chain)) is not chain:
            copies.setdefault(content, [original]).append(chain)
    conflicts = []
    for same in copies.values():
        seen: dict[Any, tuple[int, str]] = {}
        for chain in same:
            points = {(span.message, span.end): span.label for span in chain.spans}
            points[None, 0] = chain.label  # no span ends at 0
            earlier = [
                (label, seen.setdefault(point, (label, chain.origin)))
                for point, label in points.items()
                if label is not None
            ]
            if other := next((origin for label, (was, origin) in earlier if was != label), None):
                conflicts.append(f"{chain.origin} against {other}")
    return conflicts
