"""What a layout is, and what every kind of chain has: an id, a group, a format and the other columns."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from featurestore.errors import InputError, listing
from featurestore.storage.records import DefaultTarget
from featurestore.utils.hashing import text_hash
from featurestore.utils.labels import identifier
from ingest.layouts.chains import BadRow, Chain, Kind, Source
from ingest.layouts.columns import columns_named, is_none, template_columns, template_values
from ingest.layouts.messages import as_messages, as_tools, usual_role
from ingest.layouts.sampling import ChatQuestions, group_of
from ingest.options import ReadOptions
from ingest.readers import limits, names
from ingest.readers.cells import RowError, as_name, as_text, is_empty
from ingest.readers.table import Column, Row, Table, survey

# A row's chain, or its alternatives, each with an id that tells it from the others. All share a group, which is
# theirs to set. It may be called twice on a row.
Maker = Callable[[Row], Chain | list[Chain]]


@dataclass(frozen=True)
class Reading:
    """How one table's rows become chains."""

    kind: Kind
    columns: Sequence[Column]  # those that the model sees, any prompt first
    label: Column | None
    make: Maker
    label_means: str
    target: DefaultTarget | None = None
    has_spans: bool = False


@dataclass(frozen=True)
class Layout:
    """One way in which columns hold chains."""

    name: str
    read: Callable[[Table, ReadOptions], Reading | None]  # None for a table in another layout
    options: tuple[str, ...] = ()  # those that it understands and some other layouts do not


class Assembly:
    """Completes the chains that a layout makes from rows, and collects the rows that it rejects."""

    def __init__(
        self, table: Table, options: ReadOptions, used: Sequence[Column | None], *, chain_file: bool = False
    ) -> None:
        """`used` are the columns that the layout reads. In a `chain_file`, a repeated id is a bad row."""
        self.table, self.options = table, options
        self.fields = template_columns(table, options)
        read = [*used, *self.fields.values()]
        self.system = _chat_column(table, options.system, names.SYSTEM, "--system", read)
        self.tools = _chat_column(table, options.tools, names.TOOLS, "--tools", read)
        self.question = _question_column(table, read)
        usual = None if options.group else table.usual(names.GROUP, "--group")
        self.groups = [usual] if usual else columns_named(table, options.group, "--group")
        self.format = table.usual(names.FORMAT)
        self.id = table.usual(names.ID)
        self.given_ids = {identifier(self.id.of(row)) for row in table.rows} if self.id else set()
        if self.id and not chain_file and len(self.given_ids - {None}) < len(table.rows):
            table.notes.append(f"{self.id} does not tell every row apart, so chains are numbered.")
            self.id, self.given_ids = None, set()
        self.id_lines: dict[str, int] = {}
        taken = {column.key for column in (*used, self.id, self.format, usual) if column and not column.path}
        if options.group:
            taken -= {column.key for column in self.groups}
        self.extra = [Column(key) for key in sorted(set(table.columns) - taken)]

    def fields_of(self, row: Row) -> dict[str, str] | None:
        return template_values(self.fields, row) or None

    def chains(self, make: Maker) -> list[Chain]:
        """Return all chains, or only the sample if the rows are on disk.

        The table's rows are used up, so that the data is not in memory twice.
        """
        if not (self.table.spill and self.table.sampler):
            return list(self._chains(make))
        self.table.notes.append("It is large, so only the sample was searched for repeated texts.")
        return self.table.sampler(self._chains(make))

    def _chains(self, make: Maker) -> Iterator[Chain]:
        rows, surveyed = self.table.rows, self.table.some_rows()
        questions = ChatQuestions(survey(lambda row: _listed(make(row))[0].messages, surveyed))
        rows.reverse()
        while rows:
            row = rows.pop()
            try:
                yield from self._completed(_listed(make(row)), row, questions)
            except RowError as error:
                self.table.bad.append((row.line, str(error)))

    def _completed(self, chains: list[Chain], row: Row, questions: ChatQuestions) -> list[Chain]:
        first, row_id = chains[0], self._id(row)
        group = self._given_group(row) or questions.group(first.messages) or first.group
        if not group:
            question = self.question.of(row) if self.question and not first.messages else None
            group = group_of(str((first.text or first.input_ids) if is_empty(question) else question))
        others = {column.key: column.of(row) for column in self.extra if column.key in row.cells}
        for chain in chains:
            if (length := len(chain.input_ids or chain.text)) > limits.MAX_TEXT:
                unit = "token ids" if chain.input_ids else "characters"
                raise RowError(f"it has {length:,} {unit}, and the limit is {limits.MAX_TEXT:,}")
            chain.id, chain.group = f"{row_id}-{chain.id}" if chain.id else row_id, group
            chain.origin, chain.label_turns = self.table.origin(row.line), self.options.label_turns
            chain.extra = others | (chain.extra or {}) or None
            if self.format:
                chain.format = identifier(as_name(self.format.of(row), "the format"))
            if self.fields:
                chain.fields = self.fields_of(row)
            if self.system or self.tools:
                self._add_system_and_tools(chain, row)
        return chains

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

    def _given_group(self, row: Row) -> str | None:
        if not self.groups:
            return None
        values = [identifier(as_name(column.of(row), "the group")) for column in self.groups]
        if None in values and self.options.group:
            raise RowError(f"the group {self.groups[values.index(None)]} is empty")
        return values[0] if len(values) == 1 else json.dumps(values, ensure_ascii=False)

    def _add_system_and_tools(self, chain: Chain, row: Row) -> None:
        turns = chain.messages or []
        in_chat = next((turn["content"] for turn in turns if usual_role(turn["role"]) == "system"), None)
        value = self.system.of(row) if self.system else None
        if isinstance(value, list) and value and all(isinstance(part, dict) for part in value):
            value = as_messages({"role": "system", "content": value}, str(self.system))[0]["content"]
        if not is_empty(value) and (isinstance(value, str) or self.options.system):
            system = as_text(value, str(self.system))
            if in_chat is not None and system.strip() not in in_chat:
                raise RowError(
                    f"its system turn differs from {self.system}. Remove the turn, or pass --system none to use it"
                )
            chain.system = system if in_chat is None else None
        try:
            tools = as_tools(self.tools.of(row), str(self.tools)) if self.tools else []
        except RowError as error:
            if self.options.tools or turns:
                raise RowError(f"{error}. Write the tools as JSON schemas, or pass --tools none") from None
            return
        # Some files have the tools in the system text already, in a form of their own.
        written = in_chat or chain.system or ""
        descriptions = [tool["function"].get("description") for tool in tools]
        if not all(isinstance(text, str) and text and text in written for text in descriptions):
            chain.tools = tools

    def source(
        self, kind: Kind, chains: list[Chain], label_means: str, unit: str = "question or text"
    ) -> Source:
        """Whatever the layout, chains of which any has messages are of the kind `chats`."""
        table, is_chat = self.table, any(chain.messages for chain in chains)
        if self.options.label_turns and chains and not is_chat:
            raise InputError("--label-turns is for `messages`, and this data has none. Leave it out.")
        for name, column in (("system", self.system), ("tools", self.tools)):
            if column and any(getattr(chain, name) for chain in chains):
                table.notes.append(f"{column} goes to the chat template; --{name} none leaves it out.")
        groups = " and ".join(map(str, self.groups))
        table.notes.append(
            f"Groups are the values of {groups}." if groups else f"Each distinct {unit} is a group."
        )
        if conflicts := _conflicts(chains):
            table.warnings.append(
                f"{len(conflicts)} row(s) repeat an earlier text with a different label: "
                f"{listing(conflicts, 5)}. All are kept; correct or remove the wrong ones."
            )
        kind = "chats" if is_chat else kind
        return Source(
            table.name,
            kind,
            chains,
            label_means,
            bad=bad_rows(table),
            notes=table.notes,
            warnings=table.warnings,
        )


def bad_rows(table: Table) -> list[BadRow]:
    return [BadRow(table.origin(line), reason) for line, reason in sorted(table.bad)]


def _listed(made: Chain | list[Chain]) -> list[Chain]:
    return made if isinstance(made, list) else [made]


def _chat_column(
    table: Table, name: str | None, tiers: names.Tiers, option: str, read: Sequence[Column | None]
) -> Column | None:
    column = None if is_none(name) else table.find(name, tiers, option)
    return None if name is None and column in read else column


def _question_column(table: Table, read: Sequence[Column | None]) -> Column | None:
    """The question that each row answers, whether or not the model sees it. One that all rows share is none."""
    usual = (table.usual([[name]]) for name in ("question", "problem", "query", "prompt"))
    column = next((each for each in usual if each and (each in read or each.key == "question")), None)
    rows = table.some_rows()
    return None if column and len(rows) > 10 and len({str(column.of(row)) for row in rows}) == 1 else column


def _conflicts(chains: list[Chain]) -> list[str]:
    """The rows that label a read point otherwise than an earlier row with the same content."""
    first: dict[Any, Chain] = {}
    conflicts = []
    for chain in chains:
        content: Any = chain.text or tuple(chain.input_ids or ())
        if chain.fields or chain.system or chain.tools or any(len(turn) > 2 for turn in chain.messages or ()):
            content = content, text_hash(ascii([chain.fields, chain.system, chain.tools, chain.messages]))
        if (original := first.setdefault(content, chain)) is not chain:
            earlier = _labels(original)
            if any(earlier.get(point, label) != label for point, label in _labels(chain).items()):
                conflicts.append(f"{chain.origin} against {original.origin}")
    return conflicts


def _labels(chain: Chain) -> dict[Any, int]:
    points = {(span.message, span.end): span.label for span in chain.spans} | {(None, 0): chain.label}
    return {point: label for point, label in points.items() if label is not None}
