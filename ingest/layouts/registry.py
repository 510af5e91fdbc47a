"""Users' own files and tables, read as chains. docs/inputs.md describes what is accepted.

`formats` turns any input into a `Table` of rows, and one of `LAYOUTS` turns the rows into chains.
"""

from __future__ import annotations

import os
from typing import Any

from featurestore.errors import InputError
from ingest.layouts import alternatives, completions, spans, statements, steps
from ingest.layouts.chains import Source, refuse
from ingest.layouts.layout import Layout
from ingest.layouts.sampling import sample
from ingest.options import FileOptions, ReadOptions
from ingest.readers import names
from ingest.readers.files import read_file
from ingest.readers.memory import read_memory
from ingest.readers.table import Sampler, Table

__all__ = ["read", "sample"]

# The first that recognises a table reads it.
LAYOUTS = (
    steps.STEPS,
    spans.SPANS,
    alternatives.CHOICES,
    alternatives.PAIRS,
    completions.COMPLETIONS,
    statements.CHATS,
    statements.STATEMENTS,
)
_ONE_LABEL_A_ROW = (completions.COMPLETIONS, statements.CHATS, statements.STATEMENTS)


def read(
    data: Any, options: ReadOptions, *, labels_required: bool = True, sampler: Sampler | None = None
) -> Source:
    """Read a path, or a table held in memory.

    Rows that cannot be used are listed in `Source.bad`; only a problem with the whole input raises.
    Without `labels_required`, a label column that is absent, or unusable and not named, is passed over.
    With `sampler`, the input may be larger, and chains outside its sample may be left out.
    """
    table = read_table(data, options, names.expected(options), sampler)
    return read_rows(table, options, labels_required)


def read_rows(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    layout = _layout_of(table, options)
    if options.has("task") and layout not in _ONE_LABEL_A_ROW:
        raise InputError(
            f"{table.title} is read as {layout.name}, whose labels are binary. Leave out --task: the other columns "
            "are kept, and a question takes any of them as its target."
        )
    return layout.read(table, options, labels_required)


def read_table(data: Any, options: FileOptions, header: set[str], sampler: Sampler | None) -> Table:
    """The rows. `header` has the names that mark a line of a file as its header."""
    if isinstance(data, str | os.PathLike):
        table = read_file(data, options, header, sampler)
    else:
        table = read_memory(data, sampler)
    if not table.rows:
        if table.bad:
            raise refuse(table.bad_rows())
        raise InputError(f"{table.title} has no rows of data. Check that it is the one you meant.")
    return table


def _layout_of(table: Table, options: ReadOptions) -> Layout:
    """No option is ever ignored: a layout is only asked if it understands all that are given."""
    given = {name for layout in LAYOUTS for name in layout.options if options.has(name)}
    fitting = [layout for layout in LAYOUTS if given <= set(layout.options)]
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in sorted(given))
    if not fitting:
        raise InputError(f"{flags} describe different layouts of a file. Keep those of one.")
    for layout in fitting:
        if layout.recognises(table, options):
            return layout
    name = fitting[0].name
    raise table.lacks(name, f"Name it with --{name} COLUMN, or leave out {flags}.")
