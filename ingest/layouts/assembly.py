"""From a layout to its chains, each with an id, a group, a format and the other columns."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from featurestore.errors import InputError, listing
from featurestore.utils.column_names import FORMAT, GROUP, ID
from featurestore.utils.hashing import text_hash
from featurestore.utils.labels import identifier
from ingest.layouts.chains import BadRow, Chain, Source, refuse
from ingest.layouts.content import SYSTEM, Layout, template_columns, template_values
from ingest.layouts.groups import chat_question, sample, stock_turns
from ingest.layouts.messages import as_functions, as_messages, usual_role
from ingest.options import GenerateOptions, ReadOptions
from ingest.readers import limits
from ingest.readers.cells import RowError, as_name, as_text, is_empty
from ingest.readers.table import Ambiguity, Column, Row, Table, hint, survey

Options = TypeVar("Options", ReadOptions, GenerateOptions)
NUMBERED = "does not tell every row apart, so chains are numbered."


def assemble(
    table: Table,
    options: Options,
    find_layout: Callable[[Table, Options], Layout],
    n: int | None = None,
    seed: int = 0,
) -> Source:
    """Return a table's chains, or about `n` of them. Its rows are used up, so that the data is not held twice.

    After an `Ambiguity` it goes on under the likeliest reading. So one refusal has every cause, and the options that
    it suggests are known to read the file.

    Raises:
        InputError: For problems with the whole table. Bad rows are only listed, in the result's `bad`.
    """
    causes: list[str] = []
    added: dict[str, Any] = {}
    notes = list(table.notes)
    while True:
        try:
            tried = options.model_copy(update=added)
            source = _Assembly(table, tried, find_layout(table, tried)).source(n, seed)
            break
        except InputError as error:
            likeliest = error.readings[0] if isinstance(error, Ambiguity) and error.readings else {}
            if likeliest.items() <= added.items() or str(error) in causes:
                raise InputError("\n".join(dict.fromkeys([*causes, str(error)]))) from None
            causes.append(str(error))
        added |= likeliest
        table.notes[:], table.warnings[:] = notes, []
        table.ignore(added.get("ignore", options.ignore))
    if len(causes) > 1:
        causes.append(f"To take the first reading of each, pass {hint(added)}.")
    if causes and source.bad and not options.skip_bad:
        causes.append(str(refuse(source.bad)))
    if causes:
        raise InputError("\n".join(causes))
    return source


def bad_rows(table: Table) -> list[BadRow]:
    return [BadRow(table.origin(line), reason) for line, reason in sorted(table.bad)]


class _Assembly:
    def __init__(self, table: Table, options: ReadOptions | GenerateOptions, layout: Layout) -> None:
        self.table, self.options, self.layout = table, options, layout
        self.label_turns = options.label_turns if isinstance(options, ReadOptions) else None
        self.fields = template_columns(table, options)
        read = [*layout.columns, layout.label, *self.fields.values()]
        system = table.find(options.system, [[name] for name in SYSTEM], "system")
        tools = table.find(options.tools, [["tools"], ["functions"]], "tools")
        self.system = system if options.system or system not in read else None
        self.tools = tools if options.tools or tools not in read else None
        self.question = _question_column(table, read)
        usual = None if options.group else table.usual(GROUP)
        self.groups = [usual] if usual else table.all_named(options.group, "group")
        self.format, self.id = table.usual(FORMAT), table.usual(ID)
        self.given_ids = {identifier(self.id.of(row)) for row in table.rows} if self.id else set()
        if self.id and not layout.has_spans and len(self.given_ids - {None}) < len(table.rows):
            table.notes.append(f"{self.id} {NUMBERED}")
            self.id, self.given_ids = None, set()
        self.id_lines: dict[str, int] = {}
        used = [*layout.columns, layout.label, self.id, self.format, usual]
        kept = {column.key for column in self.groups if options.group}
        self.extra = [Column(key) for key in sorted(table.columns) if key in kept or Column(key) not in used]

    def source(self, n: int | None, seed: int) -> Source:
        """Whatever the layout, chains of which any has messages are of the kind `chats`."""
        table, layout = self.table, self.layout
        chains = sample(self._chains(), n, seed) if n else list(self._chains())
        is_chat = any(chain.messages for chain in chains)
        if self.label_turns and chains and not is_chat:
            raise InputError("--label-turns is for `messages`, and this data has none. Leave it out.")
        for name, column in (("system", self.system), ("tools", self.tools)):
            if column and any(getattr(chain, name) for chain in chains):
                table.notes.append(f"{column} goes to the chat template; --{name} none leaves it out.")
        groups = " and ".join(map(str, self.groups))
        table.notes.append(
            f"Groups are the values of {groups}." if groups else "Each distinct question or text is a group."
        )
        if conflicts := list(_conflicts(chains)):
            table.warnings.append(
                f"{len(conflicts)} row(s) repeat an earlier text with a different label: "
                f"{listing(conflicts, 5)}. All are kept; correct or remove the wrong ones."
            )
        return Source(
            table.name,
            "chats" if is_chat else layout.kind,
            chains,
            layout.label_means,
            target=layout.target,
            bad=bad_rows(table),
            notes=table.notes,
            warnings=table.warnings,
        )

    def _chains(self) -> Iterator[Chain]:
        rows = self.table.rows
        stock = stock_turns(chains[0] for chains in survey(self.layout.make, self.table.some_rows()))
        rows.reverse()
        while rows:
            row = rows.pop()
            try:
                yield from self._completed(self.layout.make(row), row, stock)
            except RowError as error:
                self.table.bad.append((row.line, str(error)))

    def _completed(self, chains: list[Chain], row: Row, stock: set[str]) -> list[Chain]:
        row_id, given = self._id(row), self._given_group(row) if self.groups else None
        group = given or self._default_group(chains[0], row, stock)
        others = {column.key: column.of(row) for column in self.extra if column.key in row.cells}
        for chain in chains:
            if (length := len(chain.input_ids or chain.text)) > limits.MAX_TEXT:
                unit = "token ids" if chain.input_ids else "characters"
                raise RowError(f"it has {length:,} {unit}, and the limit is {limits.MAX_TEXT:,}")
            chain.id, chain.group = f"{row_id}-{chain.id}" if chain.id else row_id, group
            chain.origin, chain.label_turns = self.table.origin(row.line), self.label_turns
            chain.extra = others | (chain.extra or {}) or None
            chain.format = as_name(self.format.of(row), "the format") if self.format else None
            chain.fields = template_values(self.fields, row) if self.fields else None
            if self.system or self.tools:
                self._add_system_and_tools(chain, row)
        return chains

    def _id(self, row: Row) -> str:
        given = as_name(self.id.of(row), "the id") if self.id else None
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
        values = [as_name(column.of(row), "the group") for column in self.groups]
        if None in values and self.options.group:
            raise RowError(f"the group {self.groups[values.index(None)]} is empty")
        return json.dumps(values, ensure_ascii=False) if len(values) > 1 else values[0]

    def _default_group(self, chain: Chain, row: Row, stock: set[str]) -> str:
        """By the question, else the text. Copies that differ only in outer spaces or accents' encoding share it."""
        asked = chain.group or (self.question.of(row) if self.question else None)
        question = chat_question(chain, stock) if chain.messages else asked
        content = (chain.text or chain.input_ids) if is_empty(question) else question
        return text_hash(identifier(str(content)) or "")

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
            tools = as_functions(self.tools.of(row), f"a tool of {self.tools}") if self.tools else []
        except RowError as error:
            if self.options.tools or turns:
                raise RowError(f"{error}. Write the tools as JSON schemas, or pass --tools none") from None
            return
        # Some files have the tools in the system text already, in a form of their own.
        written = in_chat or chain.system or ""
        descriptions = [tool["function"].get("description") for tool in tools]
        if not all(isinstance(text, str) and text and text in written for text in descriptions):
            chain.tools = tools


def _question_column(table: Table, read: list[Column | None]) -> Column | None:
    """The question that each row answers, whether or not the model sees it. One that all rows share is none."""
    usual = table.present("question", "problem", "query", "prompt")
    column = next((each for each in usual if each in read or each.key == "question"), None)
    rows = table.some_rows()
    return None if column and len(rows) > 10 and len({str(column.of(row)) for row in rows}) == 1 else column


def _conflicts(chains: list[Chain]) -> Iterator[str]:
    """The rows that label a read point otherwise than an earlier row with the same content."""
    first: dict[Any, Chain] = {}
    for chain in chains:
        content: Any = chain.text or tuple(chain.input_ids or ())
        if chain.fields or chain.system or chain.tools or any(len(turn) > 2 for turn in chain.messages or ()):
            content = content, text_hash(ascii([chain.fields, chain.system, chain.tools, chain.messages]))
        if (original := first.setdefault(content, chain)) is not chain:
            earlier = _labels(original)
            if any(earlier.get(point, label) != label for point, label in _labels(chain).items()):
                yield f"{chain.origin} against {original.origin}"


def _labels(chain: Chain) -> dict[Any, int]:
    points = {(span.message, span.end): span.label for span in chain.spans} | {(None, 0): chain.label}
    return {point: label for point, label in points.items() if label is not None}
