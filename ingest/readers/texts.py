"""Statements, chats and the chain file: rows with a text, messages or token ids, and perhaps spans."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

from featurestore.errors import InputError
from ingest.chains import Chain, Kind, Source
from ingest.options import ReadOptions
from ingest.readers import labelling, names
from ingest.readers.assembly import Assembly
from ingest.readers.cells import RowError, as_integer, as_list, as_text, is_empty, looks_nested, parse_nested
from ingest.readers.labelling import Labels
from ingest.readers.messages import as_messages, render
from ingest.readers.spans import as_spans, span_labels
from ingest.readers.table import Column, Row, Table
from ingest.templates import field_names, fill


@dataclass(frozen=True)
class _Content:
    """The columns that may hold a row's content. A row uses the first of them that it fills."""

    messages: Column | None = None
    text: Column | None = None
    input_ids: Column | None = None

    def chain(self, row: Row) -> Chain:
        if self.messages and not (is_empty(value := self.messages.of(row)) and (self.text or self.input_ids)):
            messages = as_messages(value, str(self.messages))
            return Chain("", "", render(messages), messages=messages)
        if self.input_ids and (self.text is None or is_empty(self.text.of(row))):
            ids = [as_integer(item, "a token id") for item in as_list(self.input_ids.of(row), "'input_ids'")]
            if not ids or min(ids) < 0:
                raise RowError(f"{self.input_ids} {'has a negative id' if ids else 'is empty'}")
            return Chain("", "", input_ids=ids)
        return Chain("", "", as_text(self.text and self.text.of(row), "the text"))

    def __str__(self) -> str:
        parts = {"messages": self.messages, "text": self.text, "token ids": self.input_ids}
        return ", else ".join(f"{what} from {column}" for what, column in parts.items() if column)


def read_texts(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    spans = _list_column(table, names.SPANS)
    template = options.template if options.template and "text" not in field_names(options.template) else None
    if template is None:
        content = _find_content(table, options)
    elif spans or options.text or not field_names(template):
        raise InputError("--template has no {text} field, so the text would be lost. Add {text} to it.")
    else:
        content = _Content()
    table.notes.append(f"Took {content}." if template is None else "The text is the filled template.")
    label, labels = _find_labels(table, options, spans, labels_required)
    used = [content.messages, content.text, content.input_ids, spans, label]
    assembly = Assembly(table, options, used, chain_file=spans is not None)

    def make(row: Row) -> Chain:
        if template is None:
            chain = content.chain(row)
        else:
            chain = Chain("", "", as_text(fill(template, "", assembly.fields_of(row))[0], "the text"))
        if label and labels:
            chain.label = labels(label.of(row))
        if spans:
            chain.spans = as_spans(spans.of(row), chain, labels) or ()
        return chain

    chains = assembly.chains(make)
    kind: Kind = "statements"
    if any(chain.messages for chain in chains):
        kind = "chats"
    elif any(chain.spans for chain in chains):
        kind = "spans"
    means = labelling.meaning(options, label) or labelling.named_meaning(options, label)
    return assembly.source(kind, chains, means or "unknown")


def _list_column(table: Table, tiers: names.Tiers) -> Column | None:
    """A column by a usual name, unless it holds something else, such as a count of messages."""
    column = table.usual(tiers)
    return column if column and any(looks_nested(column.of(row)) for row in table.rows) else None


def _find_content(table: Table, options: ReadOptions) -> _Content:
    if options.text is not None:
        return _content_of(table, table.named(options.text, "--text"))
    messages, input_ids = _list_column(table, names.MESSAGES), _list_column(table, names.INPUT_IDS)
    if messages or input_ids:
        text = table.usual(names.TEXT[:1])
        if messages and not any(is_empty(messages.of(row)) for row in table.rows):
            return _Content(messages)
        return _Content(messages, text, input_ids)
    text = table.usual(names.TEXT, "--text")
    if text is None:
        raise table.lacks("text", "Name it with --text COLUMN. A CSV file needs a header line.")
    return _content_of(table, text)


def _content_of(table: Table, column: Column) -> _Content:
    """What one column holds, going by its first value."""
    written = first = table.first(column)
    with suppress(RowError):
        first = parse_nested(written)
    item = first[0] if isinstance(first, list) and first else None
    if isinstance(item, dict) and ("role" in item or "from" in item):
        return _Content(messages=column)
    if isinstance(item, int) and (written is first or column.key == "input_ids"):  # "[1, 2]" may be a text
        return _Content(input_ids=column)
    return _Content(text=column)


def _find_labels(
    table: Table, options: ReadOptions, spans: Column | None, required: bool
) -> tuple[Column | None, Labels | None]:
    """The column of the chains' own labels, and the one rule for those and the spans' labels."""
    if labelling.declined(options):
        return None, None
    optional = not required and options.label is None and options.positive is None
    try:
        column = table.find(options.label, names.LABEL[:1] if spans else names.LABEL, "--label")
        if column is None and spans is None:
            if optional:
                return None, None
            raise table.lacks("label", "Name it with --label COLUMN; --label none ingests it unlabelled.")
        values = [column.of(row) for row in table.rows] if column else []
        if spans:
            values += [value for row in table.rows for value in span_labels(spans.of(row))]
        what = f"The column {column or spans}"
        labels = labelling.fit(values, what, options.positive, table)
        if optional:
            for value in values:
                labels(value)
    except (InputError, RowError):
        if not optional:
            raise
        table.notes.append("The labels do not make two plain classes, and were not read.")
        return None, None
    if len(labels.by_spelling) > 1:
        places = " and ".join(str(each) for each in (column, spans) if each)
        table.notes.append(
            f"Took labels from {places}: {labels.spellings(1)} is 1, and {labels.spellings(0)} is 0."
        )
    elif required:
        table.warnings.append(f"No row of {table.title_in_sentence} has a label.")
    return column, labels
