"""Contrast pairs and multiple choice: one chain for each alternative, in one group. The right one is 0."""

from __future__ import annotations

from itertools import takewhile

from featurestore.errors import InputError, listing
from featurestore.utils.target_values import is_binary
from ingest.layouts.alternatives import WAYS, choices_of, find_choices, marks_among, way_of_naming
from ingest.layouts.assembly import Layout, Maker, Reading
from ingest.layouts.chains import Chain
from ingest.layouts.columns import answer_columns, chooses_text, columns_named, is_none
from ingest.layouts.content import Prompts
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, brief, is_empty
from ingest.readers.table import Column, Row, Table


def _reading(
    table: Table,
    options: ReadOptions,
    prompts: Prompts,
    columns: list[Column],
    label: Column | None,
    make: Maker,
) -> Reading:
    if options.positive is not None or options.label_means == "true":
        raise InputError(
            "The right alternative is labelled 0 and the others 1, so 1 means error. Leave out --positive and "
            "--label-means true."
        )
    if prompts.column is None:
        return Reading("statements", columns, label, make, options.label_means or "error")
    table.notes.append(f"Each follows the prompt in {prompts.column}; --text none leaves that out.")
    return Reading("completions", [prompts.column, *columns], label, make, options.label_means or "error")


def _read_pairs(table: Table, options: ReadOptions) -> Reading | None:
    has_label = bool(options.label) and not is_none(options.label)
    is_usual = all(table.usual([[name]]) for name in names.PAIR)
    if not options.pair and (
        not is_usual or has_label or chooses_text(table, options, [*map(Column, names.PAIR)])
    ):
        return None
    columns = columns_named(table, options.pair or names.PAIR, "--pair")
    if len(columns) != 2 or columns[0] == columns[1]:
        raise InputError("--pair takes two columns, the right one first, such as --pair truth,lie.")
    if has_label:
        raise InputError("--pair labels its two columns 0 and 1. Leave out --label.")
    label = None if options.label else table.usual(names.LABEL)
    if label and label not in columns:
        raise Ambiguity(
            f"{columns[0]} may be right in every row, or {label} may say which of the two is (then leave out any "
            "--pair), or judge the prompt.",
            table.ignoring(label),
            {"choices": [column.dotted for column in columns], "choice_by": "index0"},
            table.ignoring(*columns),
        )
    prompts = Prompts.of(table, options)
    if prompts.column in columns:
        prompts = Prompts(None, False)
    table.notes.append(f"Each row is two chains: {columns[0]} is 0, and {columns[1]} is 1.")

    def make(row: Row) -> list[Chain]:
        values = [column.of(row) for column in columns]
        prompt = prompts.column.of(row) if prompts.column else None
        if prompt and all(isinstance(text, str) for text in (prompt, *values)) and _repeat(values, prompt):
            values = [value.removeprefix(prompt) for value in values]
        right, wrong = chains = [
            prompts.chain(row, *each) for each in zip(values, map(str, columns), strict=True)
        ]
        # The turns that two conversations begin with alike are their prompt: no label judges those.
        turns = zip((right.messages or [])[:-1], (wrong.messages or [])[:-1], strict=False)
        n_shared = len(list(takewhile(lambda pair: pair[0] == pair[1], turns)))
        for number, chain in enumerate(chains):
            chain.id, chain.label = ("right", "wrong")[number], None if options.label else number
            if n_shared:
                chain.reply_start = max(n_shared, chain.reply_start or 0)
        return chains

    return _reading(table, options, prompts, columns, None, make)


def _repeat(texts: list[str], prompt: str) -> bool:
    return all(text.startswith(prompt) and text.removeprefix(prompt).strip() for text in texts)


def _are_read(table: Table, options: ReadOptions, columns: list[Column]) -> bool:
    """Whether choices that no option names are what the label is about, and not a part of the question."""
    if chooses_text(table, options.model_copy(update={"text": None}), columns) or table.usual(names.TEXT[:2]):
        return False
    if options.task != "binary":
        return False
    label = None if is_none(options.label) else table.find(options.label, names.LABEL, "--label")
    if not (label and is_binary(label.of(row) for row in table.rows)):
        return True
    if any(column not in (label, *columns) for column in answer_columns(table)):
        return False
    raise Ambiguity(
        f"{label} may be the index of the right choice in {listing(columns)}, or judge the question.",
        {"choices": [column.key for column in columns]},
        table.ignoring(*columns),
    )


def _read_choices(table: Table, options: ReadOptions) -> Reading | None:
    columns = find_choices(table, options.choices)
    if not columns or not (options.choices or _are_read(table, options, columns)):
        return None
    prompts = Prompts.of(table, options)
    table.notes.append(f"Each choice in {listing(columns)} is a chain.")
    if prompts.column is None and not (options.text or options.template):
        passage = table.usual(names.PASSAGE)
        readings = [{"text": column.dotted} for column in ([passage] if passage else table.fields())]
        raise table.lacks(
            "question",
            "Name it, or have the model see each choice alone.",
            *[each for each in readings if Column(each["text"]) not in columns][:3],
            {"text": "none"},
        )
    label = None if options.label else marks_among(table, columns)
    if not (label or is_none(options.label)):
        label = table.find(options.label, names.RIGHT_CHOICE, "--label")
        if label is None:
            raise table.lacks(
                "label", "Name the right choice with --label COLUMN, or read none.", {"label": "none"}
            )
    way = way_of_naming(table, columns, label, options.choice_by) if label else ""
    if way:
        table.notes.append(f"{label} is the {way} of the right choice, which is 0. The others are 1.")

    def make(row: Row) -> list[Chain]:
        choices, right = choices_of(row, columns), None
        if label and not is_empty(value := label.of(row)):
            right = WAYS[way](value, choices)
            if not right:
                raise RowError(f"the label is {brief(value)}, which is not the {way} of one of its choices")
        chains = [prompts.chain(row, choice, f"choice {key}") for key, choice in choices.items()]
        for index, chain in enumerate(chains):
            chain.id, chain.label = str(index), None if right is None else int(index not in right)
        return chains

    return _reading(table, options, prompts, columns, label, make)


PAIRS = Layout("pair", _read_pairs, ("pair",))
CHOICES = Layout("choices", _read_choices, ("choices", "choice_by"))
