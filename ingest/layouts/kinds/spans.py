"""The chain file: a text, messages, token ids or a completion, and the spans in them to read."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

from ingest.layouts import labels
from ingest.layouts.assembly import Layout, Reading
from ingest.layouts.chains import Chain, Kind
from ingest.layouts.columns import is_none, list_column
from ingest.layouts.content import completion_column, find_completions, find_content
from ingest.layouts.kinds.span_cells import as_object, has_offsets, place_spans, span_items
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.table import Column, Row, Table, survey


def _find(table: Table, options: ReadOptions) -> Column | None:
    if spans := table.named(options.spans, "--spans") if options.spans else list_column(table, names.SPANS):
        return spans
    for column in table.fields():
        if not column.path and any(survey(partial(_holds_spans, column), table.some_rows())):
            raise Ambiguity(
                f"{column} holds spans, which may be what is to be read.",
                {"spans": column.key},
                table.ignoring(column),
            )
    return None


def _holds_spans(column: Column, row: Row) -> bool:
    return any(map(has_offsets, span_items(column.of(row), "")))


def _items(table: Table, column: Column) -> Iterator[Any]:
    """Every span of the file."""
    return (
        item for items in survey(lambda row: span_items(column.of(row), ""), table.rows) for item in items
    )


def _read(table: Table, options: ReadOptions) -> Reading | None:
    if (spans := _find(table, options)) is None:
        return None
    # A column `spans` of objects with a start is the project's own chain file, in which nothing is inferred.
    is_chain_file = not options.spans and all(
        isinstance(x, dict) and "start" in x for x in _items(table, spans)
    )
    completion = completion_column(table, options)
    if completion and is_chain_file and not options.completion:
        raise Ambiguity(
            f"The spans may count characters of {completion}, or of the prompt.",
            {"completion": completion.key},
            table.ignoring(completion),
        )
    content = find_completions(table, options, completion) if completion else find_content(table, options)
    table.notes.append(
        f"Took spans from {spans}. In a chat, offsets without a `message` count in the last reply."
    )
    objects = map(as_object, _items(table, spans))
    keys = {key for item in objects for key, value in item.items() if value is not None}
    usual = names.flat(names.LABEL[: 1 if is_chain_file else 2])
    if options.label and options.label in keys and names.normal(options.label) not in table.columns:
        usual, options = [options.label], options.model_copy(update={"label": None})
    label_key = next((key for key in usual if key in keys), "label")
    rows_have_labels = options.label or options.positive or table.usual(names.LABEL[:1]) not in (None, spans)
    only_marks = not (is_chain_file or label_key in keys or rows_have_labels)
    if only_marks:
        table.notes.append("The spans have no labels, so each is 1, and the text outside them is 0.")
    values = [as_object(item).get(label_key) for item in _items(table, spans)]
    label, rule = (None, None) if only_marks else labels.find(table, options, spans, values)

    def make(row: Row) -> Chain:
        chain, items = content.chain(row), span_items(spans.of(row), str(spans))
        if label and rule:
            chain.label = rule(label.of(row))
        chain.spans = place_spans(items, chain, None if is_none(options.label) else label_key) or ()
        for number, (span, item) in enumerate(zip(chain.spans, items, strict=True), 1):
            if rule:
                span.label = rule(as_object(item).get(label_key), f"the label of span {number}")
            elif only_marks:
                span.label = 1
        chain.unmarked_label = 0 if only_marks else None
        return chain

    kind: Kind = "completions" if completion else "spans" if values else "statements"
    means = labels.recorded_meaning(options, label if label or label_key == "label" else Column(label_key))
    return Reading(kind, [*content.columns, spans], label, make, means, has_spans=True)


SPANS = Layout("spans", _read, ("spans", "completion"))
