"""One label a row, of a text, a chat, or a prompt and its completion. This takes any table that is left."""

from __future__ import annotations

from ingest.layouts import labels
from ingest.layouts.assembly import Layout, Reading
from ingest.layouts.chains import Chain, Kind
from ingest.layouts.columns import is_none
from ingest.layouts.content import completion_column, find_completions, find_content
from ingest.layouts.messages import as_messages, holds_messages
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import looks_nested
from ingest.readers.table import Column, Row, Table, survey

_BY_TURN = (
    'To label each reply, give a column of spans such as [{"message": 1, "text": "the reply", "label": 0}], '
    "and name it with --spans."
)


def _read(table: Table, options: ReadOptions) -> Reading:
    completion = completion_column(table, options)
    content = find_completions(table, options, completion) if completion else find_content(table, options)
    kind: Kind = "completions" if completion else "statements"
    targets = None if options.task == "binary" else labels.TargetColumns(table, options)
    if not (targets or is_none(options.label) or options.label_turns):
        for column in content.columns:
            _check_labels_of_turns(table, options, column)
    label, rule = (targets.columns[0], None) if targets else labels.find(table, options)

    def make(row: Row) -> Chain:
        chain = content.chain(row)
        if label and rule:
            chain.label = rule(label.of(row))
        if targets:
            chain.extra = targets.of(row)
        return chain

    means = "unknown" if targets else labels.recorded_meaning(options, label)
    return Reading(kind, content.columns, label, make, means, targets.target if targets else None)


def _check_labels_of_turns(table: Table, options: ReadOptions, chats: Column) -> None:
    if not holds_messages(table.first(chats)):
        return
    label = table.find(options.label, names.LABEL, "--label")
    if label and looks_nested(table.first(label)):
        raise Ambiguity(f"{label} holds lists, and a chat takes one label. {_BY_TURN}")
    some_chats = survey(lambda row: as_messages(chats.of(row), ""), table.some_rows())
    if any("label" in message for messages in some_chats for message in messages):
        raise Ambiguity(
            f"The messages have labels of their own. {_BY_TURN} Or label only the last reply.",
            {"label": label.dotted if label else f"{chats.dotted}.-1.label", "label_turns": "last"},
        )


STATEMENTS = Layout("statements", _read, ("completion",))
