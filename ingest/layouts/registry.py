"""Users' own files and tables, read as chains. docs/inputs.md describes what is accepted.

`read_table` turns any input into rows, one of `LAYOUTS` says how those become chains, and `Assembly` makes them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from featurestore.errors import InputError
from ingest.layouts import unread
from ingest.layouts.assembly import Assembly, Reading
from ingest.layouts.chains import Source, refuse
from ingest.layouts.columns import template_columns, template_is_text
from ingest.layouts.kinds import contrasts, spans, statements, steps
from ingest.options import FileOptions, ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity, as_flags
from ingest.readers.cells import RowError
from ingest.readers.files import read_table
from ingest.readers.table import Sampler, Table

__all__ = ["read", "read_rows", "read_table", "settled"]

Options = TypeVar("Options", bound=FileOptions)

# The first that recognises a table reads it.
LAYOUTS = (steps.STEPS, spans.SPANS, contrasts.CHOICES, contrasts.PAIRS, statements.STATEMENTS)


def read(
    data: Any, options: ReadOptions, *, labels_required: bool = True, sampler: Sampler | None = None
) -> Source:
    """Read a path, or a table held in memory.

    Args:
        data: What `read_table` takes.
        options: How to understand it.
        labels_required: False for text that is only scored, whose labels are passed over unless all are usable.
        sampler: With it, the input may be larger, and chains outside its sample may be left out.

    Returns:
        The chains. Rows that cannot be used are listed in its `bad`.

    Raises:
        InputError: For a problem with the whole input, with every other that was found.
    """
    return read_rows(read_table(data, options, names.expected(options), sampler), options, labels_required)


def read_rows(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    """The same, of rows that are already read."""

    def source_of(options: ReadOptions) -> Source:
        is_optional = not (labels_required or options.label or options.positive)
        reading = _labelled_if_usable(table, options) if is_optional else _reading(table, options)
        if template_is_text(options) and (
            reading.columns or options.text or not template_columns(table, options)
        ):
            raise InputError("--template has no {text} field, so the text would be lost. Add {text} to it.")
        unread.check(table, options, reading, takes_template=labels_required)
        assembly = Assembly(table, options, [*reading.columns, reading.label], chain_file=reading.has_spans)
        source = assembly.source(reading.kind, assembly.chains(reading.make), reading.label_means)
        source.target = reading.target
        return source

    return settled(source_of, table, options)


def settled(source_of: Callable[[Options], Source], table: Table, options: Options) -> Source:
    """Return `source_of(options)`, or refuse the table with every cause at once.

    After an `Ambiguity`, which must come before the rows are used up, it goes on under the likeliest reading. So the
    options that the refusal suggests are known to read the file.
    """
    causes: list[str] = []
    added: dict[str, Any] = {}
    notes = list(table.notes)
    while True:
        try:
            source = source_of(options.model_copy(update=added))
            break
        except InputError as error:
            likeliest = error.readings[0] if isinstance(error, Ambiguity) and error.readings else {}
            causes.append(str(error))
            if {**added, **likeliest} == added or causes.count(causes[-1]) > 1:
                raise InputError("\n".join(dict.fromkeys(causes))) from None
        added |= likeliest
        table.notes[:], table.warnings[:] = notes, []
        table.ignore(added.get("ignore", options.ignore))
    if len(causes) > 1:
        causes.append(f"To take the first reading of each, pass {as_flags(added)}.")
    if causes and source.bad and not getattr(options, "skip_bad", False):
        causes.append(str(refuse(source.bad)))
    if causes:
        raise InputError("\n".join(causes))
    return source


def _reading(table: Table, options: ReadOptions) -> Reading:
    """No option is ever ignored: a layout is only asked if it understands all that are given."""
    given = {name for layout in LAYOUTS for name in layout.options if options.has(name)}
    fitting = [layout for layout in LAYOUTS if given <= set(layout.options)]
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in sorted(given))
    if not fitting:
        raise InputError(f"{flags} describe different layouts of a file. Keep those of one.")
    for layout in fitting:
        if reading := layout.read(table, options):
            if options.has("task") and not reading.target:
                raise InputError(
                    f"{table.title} is read as {layout.name}, whose labels are binary. Leave out --task: the other "
                    "columns are kept, and an analysis takes any of them as its target."
                )
            return reading
    raise table.lacks(fitting[0].name, f"Name it with --{fitting[0].name} COLUMN, or leave out {flags}.")


def _labelled_if_usable(table: Table, options: ReadOptions) -> Reading:
    notes = list(table.notes)
    with suppress(InputError, RowError):
        reading = _reading(table, options)
        for row in table.rows:
            reading.make(row)
        return reading
    table.notes[:] = notes
    return _reading(table, options.model_copy(update={"label": "none"}))
