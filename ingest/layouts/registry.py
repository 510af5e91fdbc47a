"""Users' own files and tables, read as chains. docs/inputs.md describes what is accepted.

`read_table` turns any input into rows, one of `LAYOUTS` says how those become chains, and `assemble` makes them.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

from featurestore.errors import InputError
from featurestore.utils.column_names import MESSAGES, TEXT, normal, several
from featurestore.utils.display import flag
from ingest.layouts import spans, steps, texts, unread
from ingest.layouts.assembly import assemble
from ingest.layouts.chains import Source
from ingest.layouts.content import PAIR, Layout, template_columns, template_is_text
from ingest.options import ReadOptions
from ingest.readers.cells import RowError
from ingest.readers.files import read_table
from ingest.readers.table import Table
from ingest.readers.templates import field_names

# Each returns None for a table that is not its own, and the first that does not reads it. Beside each are the
# options that it understands and some others do not.
LAYOUTS: dict[Callable[[Table, ReadOptions], Layout | None], tuple[str, ...]] = {
    steps.steps: ("steps", "steps_from", "independent_steps"),
    spans.spans: ("spans", "completion"),
    texts.choices: ("choices", "choice_by"),
    texts.pairs: ("pair",),
    texts.statements: ("completion",),
}


def read(
    data: Any, options: ReadOptions, *, labels_required: bool = True, n: int | None = None, seed: int = 0
) -> Source:
    """Read a path, or a table held in memory.

    Args:
        data: What `read_table` takes.
        options: How to understand it.
        labels_required: False for text that is only scored, whose labels are passed over unless all are usable.
        n: About how many chains to sample, in whole groups. With it, the input may be larger.
        seed: Chooses the sample.

    Returns:
        The chains. Rows that cannot be used are listed in its `bad`.

    Raises:
        InputError: For a problem with the whole input, with every other that was found.
    """
    table = read_table(data, options, expected_names(options), is_sampled=bool(n))
    return assemble(table, options, partial(find_layout, labels_required=labels_required), n, seed)


def expected_names(options: ReadOptions) -> set[str]:
    """Return the names that mark a line of a file as its header."""
    given = [options.text, options.label, options.steps, options.completion, options.spans]
    given += chain(*map(several, (options.label, options.group, options.pair, options.choices)))
    usual = {"label", "problem", "steps", "completions", "input_ids", "spans", "completion", *PAIR}
    return usual.union(
        *TEXT, *MESSAGES, map(normal, filter(None, given + field_names(options.template or "")))
    )


def find_layout(table: Table, options: ReadOptions, labels_required: bool) -> Layout:
    """Return how a table's rows become chains, unless that leaves out what a label may depend on."""
    is_optional = not (labels_required or options.label or options.positive)
    layout = _labelled_if_usable(table, options) if is_optional else _first_fitting(table, options)
    if template_is_text(options) and (layout.columns or options.text or not template_columns(table, options)):
        raise InputError("--template has no {text} field, so the text would be lost. Add {text} to it.")
    unread.check(table, options, layout, takes_template=labels_required)
    return layout


def _first_fitting(table: Table, options: ReadOptions) -> Layout:
    """No option is ever ignored: a layout is only asked if it understands all that are given."""
    given = set(filter(options.has, chain(*LAYOUTS.values())))
    fitting = [find for find, understood in LAYOUTS.items() if given <= set(understood)]
    flags = " and ".join(map(flag, sorted(given)))
    if not fitting:
        raise InputError(f"{flags} describe different layouts of a file. Keep those of one.")
    layout = next(filter(None, (find(table, options) for find in fitting)), None)
    if layout is None:
        name = LAYOUTS[fitting[0]][0]
        raise table.lacks(name, f"Name it with --{name} COLUMN, or leave out {flags}.")
    if options.has("task") and not layout.target:
        raise InputError(
            f"{table.title} has steps, spans, pairs or choices, whose labels are binary. Leave out --task: the "
            "other columns are kept, and an analysis takes any of them as its target."
        )
    return layout


def _labelled_if_usable(table: Table, options: ReadOptions) -> Layout:
    notes = list(table.notes)
    with suppress(InputError, RowError):
        layout = _first_fitting(table, options)
        for row in table.rows:
            layout.make(row)
        return layout
    table.notes[:] = notes
    return _first_fitting(table, options.model_copy(update={"label": "none"}))
