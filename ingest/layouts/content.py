"""The columns that hold what the model reads: a text, messages or token ids."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

from featurestore.errors import InputError
from ingest.layouts.assembly import Assembly
from ingest.layouts.chains import Chain
from ingest.layouts.messages import as_messages, holds_messages, transcript
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import (
    RowError,
    as_integer,
    as_list,
    as_text,
    is_empty,
    looks_nested,
    parse_nested,
)
from ingest.readers.table import Column, Row, Table
from ingest.readers.templates import field_names, fill


class RowContent(Protocol):
    """How a row's cells become the content of its chain."""

    def columns(self) -> list[Column | None]: ...

    def chain(self, row: Row, assembly: Assembly) -> Chain: ...

    def note(self) -> str:
        """Which columns were chosen, for the user to check."""


@dataclass(frozen=True)
class Content:
    """The columns that may hold a row's content. A row uses the first of them that it fills."""

    messages: Column | None = None
    text: Column | None = None
    input_ids: Column | None = None
    template: str | None = None  # one without {text}, which is filled to make the text

    def columns(self) -> list[Column | None]:
        return [self.messages, self.text, self.input_ids]

    def chain(self, row: Row, assembly: Assembly) -> Chain:
        if self.template:
            return Chain("", "", as_text(fill(self.template, "", assembly.fields_of(row))[0], "the text"))
        if self.messages and not (is_empty(value := self.messages.of(row)) and (self.text or self.input_ids)):
            messages = as_messages(value, str(self.messages))
            return Chain("", "", transcript(messages), messages=messages)
        if self.input_ids and (self.text is None or is_empty(self.text.of(row))):
            ids = [as_integer(item, "a token id") for item in as_list(self.input_ids.of(row), "'input_ids'")]
            if not ids or min(ids) < 0:
                raise RowError(f"{self.input_ids} {'has a negative id' if ids else 'is empty'}")
            return Chain("", "", input_ids=ids)
        return Chain("", "", as_text(self.text and self.text.of(row), "the text"))

    def note(self) -> str:
        if self.template:
            return "The text is the filled template."
        parts = {"messages": self.messages, "text": self.text, "token ids": self.input_ids}
        return "Took " + ", else ".join(f"{what} from {col}" for what, col in parts.items() if col) + "."


def text_lost(what: str = "text") -> InputError:
    return InputError(f"--template has no {{text}} field, so the {what} would be lost. Add {{text}} to it.")


def list_column(table: Table, tiers: names.Tiers) -> Column | None:
    """A column by a usual name, unless it holds something else, such as a count of messages."""
    column = table.usual(tiers)
    return column if column and any(looks_nested(column.of(row)) for row in table.rows) else None


def find_content(table: Table, options: ReadOptions) -> Content:
    if options.template and "text" not in field_names(options.template):
        if options.text or not field_names(options.template):
            raise text_lost()
        return Content(template=options.template)
    if options.text is not None:
        return _content_of(table, table.named(options.text, "--text"))
    messages, input_ids = list_column(table, names.MESSAGES), list_column(table, names.INPUT_IDS)
    if messages or input_ids:
        text = table.usual(names.TEXT[:1])
        if messages and not any(is_empty(messages.of(row)) for row in table.rows):
            return Content(messages)
        return Content(messages, text, input_ids)
    text = table.usual(names.TEXT, "--text")
    if text is None:
        raise table.lacks("text", "Name it with --text COLUMN. A CSV file needs a header line.")
    return _content_of(table, text)


def _content_of(table: Table, column: Column) -> Content:
    """What one column holds, going by its first value."""
    written = first = table.first(column)
    with suppress(RowError):
        first = parse_nested(written)
    item = first[0] if isinstance(first, list) and first else None
    if holds_messages(item):
        return Content(messages=column)
    if isinstance(item, int) and (written is first or column.key == "input_ids"):  # "[1, 2]" may be a text
        return Content(input_ids=column)
    return Content(text=column)
