"""What every kind of chain has: an id, a group, a format, template fields and the other columns."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.utils.hashing import text_hash
from featurestore.utils.labels import identifier
from ingest.layouts import unread
from ingest.layouts.chains import Chain, Kind, Source
from ingest.layouts.columns import ChatSettings, columns_named
from ingest.layouts.messages import usual_role
from ingest.options import ReadOptions
from ingest.readers import limits, names
from ingest.readers.cells import RowError, as_name
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names

# A row's chain, or its alternatives. Each of those has an id that tells it from the others, and all share a group.
Maker = Callable[[Row], Chain | list[Chain]]


class Assembly:
    """Completes the chains that a reader makes from rows, and collects the rows that it rejects."""

    def __init__(
        self, table: Table, options: ReadOptions, used: Sequence[Column | None], *, chain_file: bool = False
    ) -> None:
        self.table = table
        self.group_named = options.group is not None
        usual = None if options.group else table.usual(names.GROUP, "--group")
        self.groups = [usual] if usual else columns_named(table, options.group, "--group")
        self.format = table.usual(names.FORMAT)
        self.fields = {
            name: table.named(name, "--template")
            for name in field_names(options.template or "")
            if name != "text"
        }
        self.label_turns = options.label_turns
        self.settings = ChatSettings(table, options, [*used, *self.fields.values()])
        read = [*used, *self.fields.values(), self.settings.system, *self.groups]
        unread.warn_of_context(table, options, list(filter(None, read)))
        self.id = self._id_column(chain_file)
        self.given_ids = {identifier(self.id.of(row)) for row in table.rows} if self.id else set()
        self.id_lines: dict[str, int] = {}
        self.n_ungrouped = 0
        taken = {col.key for col in (*used, self.id, self.format, usual) if col and not col.path}
        if self.group_named:
            taken -= {column.key for column in self.groups}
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

    def chains(self, make: Maker) -> list[Chain]:
        """`make` gives a row's content and labels. It may set the group to use where the user gives none.

        The table's rows are used up, so that the data is not in memory twice.
        """
        return self.table.keep(self._chains(make))

    def _chains(self, make: Maker) -> Iterator[Chain]:
        rows = self.table.rows
        rows.reverse()
        while rows:
            row = rows.pop()
            try:
                yield from self._of_row(make(row), row)
            except RowError as error:
                self.table.bad.append((row.line, str(error)))

    def _of_row(self, made: Chain | list[Chain], row: Row) -> list[Chain]:
        chains = made if isinstance(made, list) else [made]
        for chain in chains:
            if (length := len(chain.input_ids or chain.text)) > limits.MAX_TEXT:
                unit = "token ids" if chain.input_ids else "characters"
                raise RowError(f"it has {length:,} {unit}, and the limit is {limits.MAX_TEXT:,}")
        first, row_id = chains[0], self._id(row)
        group = self._group(row) or first.group or group_of(first.text or str(first.input_ids))
        for chain in chains:
            chain.id, chain.group = f"{row_id}-{chain.id}" if chain.id else row_id, group
            self._complete(chain, row)
        return chains

    def _complete(self, chain: Chain, row: Row) -> None:
        chain.label_turns = self.label_turns
        self.settings.add_to(chain, row)
        if self.format:
            chain.format = identifier(as_name(self.format.of(row), "the format"))
        if self.fields:
            chain.fields = self.fields_of(row)
        if self.extra:
            others = {key: row.cells[key] for key in sorted(self.extra.intersection(row.cells))}
            chain.extra = others | (chain.extra or {}) or None
        chain.origin = self.table.origin(row.line)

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
        if not self.groups:
            return None
        values = [identifier(as_name(column.of(row), "the group")) for column in self.groups]
        if None in values and self.group_named:
            raise RowError(f"the group {self.groups[values.index(None)]} is empty")
        self.n_ungrouped += None in values
        return values[0] if len(values) == 1 else json.dumps(values, ensure_ascii=False)

    def source(self, kind: Kind, chains: list[Chain], label_means: str, unit: str = "text") -> Source:
        """Whatever the layout, chains of which any has messages are of the kind `chats`."""
        table = self.table
        is_chat = any(chain.messages for chain in chains)
        if self.label_turns and chains and not is_chat:
            raise InputError("--label-turns is for `messages`, and this data has none. Leave it out.")
        self.settings.report(is_chat)
        if not self.groups:
            table.notes.append(f"Each distinct {unit} is a group.")
            table.warnings += _split_questions(chains)
        else:
            table.notes.append(f"Groups are the values of {' and '.join(map(str, self.groups))}.")
        if self.n_ungrouped:
            table.notes.append(f"{self.n_ungrouped} row(s) have no group, and are grouped by their {unit}.")
        if conflicts := _conflicts(chains):
            table.warnings.append(
                f"{len(conflicts)} row(s) repeat an earlier text with a different label: "
                f"{listing(conflicts, 5)}. All are kept; correct or remove the wrong ones."
            )
        return Source(
            table.name,
            "chats" if is_chat else kind,
            chains,
            label_means,
            bad=table.bad_rows(),
            notes=table.notes,
            warnings=table.warnings,
        )


def group_of(text: str) -> str:
    """The default group. Copies that differ only in outer spaces or in how accents are encoded share it."""
    return text_hash(identifier(text) or "")


def _split_questions(chains: list[Chain]) -> list[str]:
    """A warning if answers to one question, a chat's first user turn or a template's field, lie in different groups."""
    groups: dict[tuple[str, str], set[str]] = defaultdict(set)
    for chain in chains:
        turns = enumerate(chain.messages or ())
        asked = [(f"COLUMN.{at}.content", m["content"]) for at, m in turns if usual_role(m["role"]) == "user"]
        asked += [item for item in (chain.fields or {}).items() if item[0] in names.PROMPT[0]]
        if asked:
            groups[asked[0]].add(chain.group)
    split = [path for (path, _), own in groups.items() if len(own) > 1]
    if not split:
        return []
    where = ", where COLUMN holds the messages" * split[0].startswith("COLUMN")
    return [
        f"{len(split)} question(s) have answers in different groups, which may lie on both the train and the "
        f"test side. To keep them together, pass --group {split[0]}{where}."
    ]


def _conflicts(chains: list[Chain]) -> list[str]:
    """The rows that label a read point otherwise than an earlier row with the same content."""
    first: dict[Any, Chain] = {}
    copies: dict[Any, list[Chain]] = {}
    for chain in chains:
        content: Any = chain.text or tuple(chain.input_ids or ())
        if chain.fields:
            content = (content, *chain.fields.values())
        if chain.system or chain.tools or any(len(message) > 2 for message in chain.messages or ()):
            content = (content, chain.system, text_hash(ascii([chain.tools, chain.messages])))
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
