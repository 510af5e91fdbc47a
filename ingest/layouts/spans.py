"""The chain file: a text, messages, token ids or a completion, and the spans in them to read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ingest.layouts import labelling, unread
from ingest.layouts.assembly import Assembly
from ingest.layouts.chains import Chain, Kind, Source
from ingest.layouts.completions import find_completions, has_completions
from ingest.layouts.content import RowContent, find_content, list_column, text_lost
from ingest.layouts.layout import Layout
from ingest.layouts.span_cells import SpanPlacer, as_object, span_items
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError
from ingest.readers.table import Column, Row, Table

_IN_COMPLETION = "If the spans lie in the completion, pass --completion completion"


def _recognises(table: Table, options: ReadOptions) -> bool:
    return bool(options.spans) or list_column(table, names.SPANS) is not None


def _items(table: Table, column: Column) -> Iterator[Any]:
    """Every span of the file. What is wrong with a cell is reported when its row is read."""
    for row in table.rows:
        with suppress(RowError):
            yield from span_items(column.of(row), "")


def _read(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    spans = table.find(options.spans, names.SPANS, "--spans")
    assert spans is not None
    # A column `spans` of objects with a start is the project's own chain file, in which nothing is inferred.
    is_own = not options.spans and all(isinstance(x, dict) and "start" in x for x in _items(table, spans))
    in_completions = bool(options.completion or not is_own) and has_completions(table, options)
    may_be_in_completions = not in_completions and has_completions(table, options)
    if may_be_in_completions:
        table.warnings.append(f"The spans count characters of the prompt. {_IN_COMPLETION}.")
    content = _content(table, options, in_completions)
    table.notes.append(f"{content.note()} Took spans from {spans}.")
    label_key = _label_key(table, options, spans, is_own)
    if label_key and label_key == options.label and names.normal(label_key) not in table.columns:
        options = options.model_copy(update={"label": None})  # it names no column of the rows
    rows_have_labels = options.label or options.positive or table.usual(names.LABEL[:1]) not in (None, spans)
    only_marks, label_key = not (is_own or label_key or rows_have_labels), label_key or "label"
    if only_marks:
        label, labels = None, None
        table.notes.append("The spans have no labels, so each is 1, and the text outside them is 0.")
    else:
        values = [as_object(item).get(label_key) for item in _items(table, spans)]
        label, labels = labelling.find(table, options, labels_required, spans, values)
    if not in_completions:
        unread.warn(table, options, [*content.columns(), spans], label)
    assembly, placer = (
        Assembly(table, options, [*content.columns(), spans, label], chain_file=True),
        SpanPlacer(),
    )

    def make(row: Row) -> Chain:
        chain, items = content.chain(row, assembly), span_items(spans.of(row), str(spans))
        if label and labels:
            chain.label = labels(label.of(row))
        try:
            chain.spans = placer.spans(items, chain, label_key if labels else None) or ()
        except RowError as error:
            raise RowError(f"{error}. {_IN_COMPLETION}" if may_be_in_completions else str(error)) from None
        for number, (span, item) in enumerate(zip(chain.spans, items, strict=True), 1):
            if labels:
                span.label = labels(as_object(item).get(label_key), f"the label of span {number}")
            elif only_marks:
                span.label = 1
        chain.unmarked_label = 0 if only_marks else None
        return chain

    chains = assembly.chains(make)
    _report(placer, table)
    kind: Kind = "spans" if any(chain.spans for chain in chains) else "statements"
    named = label if label or label_key == "label" else Column(label_key)
    return assembly.source(
        "completions" if in_completions else kind, chains, labelling.recorded_meaning(table, options, named)
    )


def _label_key(table: Table, options: ReadOptions, spans: Column, is_own: bool) -> str | None:
    """The key under which the spans have labels, if they have any."""
    objects = map(as_object, _items(table, spans))
    keys = {key for item in objects for key, value in item.items() if value is not None}
    named = [options.label] if options.label and names.normal(options.label) not in table.columns else []
    usual = names.flat(names.LABEL[: 1 if is_own else 2])
    return next((key for key in [*named, *usual] if key in keys), None)


def _content(table: Table, options: ReadOptions, in_completions: bool) -> RowContent:
    if in_completions:
        return find_completions(table, options)
    content = find_content(table, options)
    if content.template:
        raise text_lost()
    return content


def _report(placer: SpanPlacer, table: Table) -> None:
    if placer.n_repeated:
        table.warnings.append(
            f"{placer.n_repeated} span(s) are strings that their text has more than once, and are read at the "
            "first. To mean another, quote more of the text, or give offsets."
        )
    if placer.n_mismatched:
        table.warnings.append(
            f"{placer.n_mismatched} span(s) have a text that is not what their offsets point to. The offsets are "
            "used: check that they count characters from 0, and that the end is exclusive."
        )
    if placer.n_in_last_reply:
        table.warnings.append(
            f"{placer.n_in_last_reply} span(s) have no `message` index in a chat of several replies, and are "
            "counted in the last reply. Give the index to mean another."
        )


SPANS = Layout("spans", _recognises, _read, ("spans", "completion"))
