"""Statements and chats: a text or messages, and one label a row. Statements take any table that is left."""

from __future__ import annotations

from featurestore.errors import InputError
from ingest.layouts import labelling, unread
from ingest.layouts.assembly import Assembly
from ingest.layouts.chains import Chain, Kind, Source
from ingest.layouts.content import RowContent, find_content
from ingest.layouts.layout import Layout
from ingest.layouts.targets import TargetColumns
from ingest.options import ReadOptions
from ingest.readers.table import Row, Table


def read_labelled(
    table: Table, options: ReadOptions, labels_required: bool, content: RowContent, kind: Kind
) -> Source:
    """One chain for each row, with the row's label."""
    table.notes.append(content.note())
    targets = None if options.task == "binary" else TargetColumns(table, options)
    try:
        label, labels = (
            (targets.columns[0], None) if targets else labelling.find(table, options, labels_required)
        )
    except InputError as error:
        raise InputError(" ".join([str(error), *unread.advice(table, content.columns())])) from None
    if kind != "completions":
        unread.warn(table, options, content.columns(), label)
    table.warnings += unread.labels_of_turns(table, content.columns(), label)
    assembly = Assembly(table, options, [*content.columns(), label])

    def make(row: Row) -> Chain:
        chain = content.chain(row, assembly)
        if label and labels:
            chain.label = labels(label.of(row))
        if targets:
            chain.extra = targets.of(row)
        return chain

    means = "unknown" if targets else labelling.recorded_meaning(table, options, label)
    source = assembly.source(
        kind, assembly.chains(make), means, "prompt" if kind == "completions" else "text"
    )
    source.target = targets.target if targets else None
    return source


def _read_statements(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    return read_labelled(table, options, labels_required, find_content(table, options), "statements")


def _has_messages(table: Table, options: ReadOptions) -> bool:
    return find_content(table, options).messages is not None


def _read_chats(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    return read_labelled(table, options, labels_required, find_content(table, options), "chats")


STATEMENTS = Layout("statements", lambda table, options: True, _read_statements)
CHATS = Layout("chats", _has_messages, _read_chats)
