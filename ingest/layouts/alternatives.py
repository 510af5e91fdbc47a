"""Contrast pairs and multiple choice: one chain for each alternative, in one group. The right one is 0."""

from __future__ import annotations

import string
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from itertools import takewhile
from typing import Any

from featurestore.errors import InputError
from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.assembly import Assembly, Maker, group_of
from ingest.layouts.chains import Chain, Kind, Source
from ingest.layouts.columns import columns_named, is_none
from ingest.layouts.completions import Prompts, chooses_text
from ingest.layouts.layout import Layout
from ingest.layouts.messages import holds_messages, transcript
from ingest.options import ReadOptions
from ingest.readers import names
from ingest.readers.cells import RowError, as_list, brief, is_empty, parse_nested
from ingest.readers.table import Column, Row, Table

Choices = dict[str, Any]  # a row's choices, in order, by their keys


def _source(
    table: Table, options: ReadOptions, prompts: Prompts, used: list[Column | None], make: Maker
) -> Source:
    if options.positive is not None or options.label_means == "true":
        raise InputError(
            "The right alternative is labelled 0 and the others 1, so 1 means error. Leave out --positive and "
            "--label-means true."
        )
    if prompts.column:
        table.notes.append(f"Each follows the prompt in {prompts.column}; --text none leaves that out.")
    assembly = Assembly(table, options, [prompts.column, *used])
    kind: Kind = "completions" if prompts.column else "statements"
    unit = "prompt" if prompts.column else "first alternative"
    return assembly.source(kind, assembly.chains(make), options.label_means or "error", unit)


def _has_pairs(table: Table, options: ReadOptions) -> bool:
    """Without --pair, only where there is no label that may judge another column."""
    if options.pair:
        return True
    if not set(names.PAIR) <= set(table.columns) or options.label or table.usual(names.LABEL):
        return False
    return not chooses_text(table, options, [Column(key) for key in names.PAIR])


def _read_pairs(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    columns = columns_named(table, options.pair or names.PAIR, "--pair")
    if len(columns) != 2 or columns[0] == columns[1]:
        raise InputError("--pair takes two columns, the right one first, such as --pair truth,lie.")
    if options.label and not is_none(options.label):
        raise InputError("--pair labels its two columns 0 and 1. Leave out --label.")
    prompts = Prompts.of(table, options)
    if prompts.column in columns:
        prompts = Prompts(None, False)
    table.notes.append(f"Each row is two chains: {columns[0]} is 0, and {columns[1]} is 1.")
    if not options.label and (label := table.usual(names.LABEL)) not in (None, *columns):
        table.warnings.append(
            f"{label} is not read: {columns[0]} is taken to be right in every row. If it says which of the two "
            f"is right, pass --choices {columns[0].key},{columns[1].key} instead of --pair."
        )

    def make(row: Row) -> list[Chain]:
        values = [column.of(row) for column in columns]
        prompt = prompts.column.of(row) if prompts.column else None
        if prompt and all(isinstance(x, str) for x in (prompt, *values)) and _repeat(values, prompt):
            values = [value.removeprefix(prompt) for value in values]
        chains = [prompts.chain(row, value, str(col)) for value, col in zip(values, columns, strict=True)]
        for label, chain in enumerate(chains):
            chain.id, chain.label = ("right", "wrong")[label], None if options.label else label
        _share_opening(*chains)
        return chains

    return _source(table, options, prompts, [*columns], make)


def _repeat(texts: list[str], prompt: str) -> bool:
    return all(text.startswith(prompt) and text.removeprefix(prompt).strip() for text in texts)


def _share_opening(right: Chain, wrong: Chain) -> None:
    """The turns that two conversations begin with alike are their prompt: no label judges those."""
    if not (right.messages and wrong.messages):
        return
    turns = zip(right.messages[:-1], wrong.messages[:-1], strict=False)
    shared = [turn for turn, _ in takewhile(lambda pair: pair[0] == pair[1], turns)]
    for chain in (right, wrong):
        chain.reply_start = max(len(shared), chain.reply_start or 0)
    if shared and not right.group:
        right.group = group_of(transcript(shared))


def _read_choices(table: Table, options: ReadOptions, labels_required: bool) -> Source:
    columns, prompts = columns_named(table, options.choices, "--choices"), Prompts.of(table, options)
    table.notes.append(f"Each choice in {' and '.join(map(str, columns))} is a chain.")
    if prompts.column is None and not (options.text or options.template):
        table.warnings.append(
            "There is no question column by a usual name, so the model sees each choice alone. Name the question "
            "with --text COLUMN; --text none confirms this reading."
        )
    label = None if is_none(options.label) else table.find(options.label, names.RIGHT_CHOICE, "--label")
    if label is None and labels_required and not options.label:
        raise table.lacks(
            "label",
            "Name the column of right choices with --label COLUMN; --label none ingests it unlabelled.",
        )
    way = way_of_naming(table, columns, label) if label else None
    if way:
        table.notes.append(f"{label} is the {way} of the right choice, which is 0. The others are 1.")

    def make(row: Row) -> list[Chain]:
        choices, right = choices_of(row, columns), None
        if label and way and not is_empty(value := label.of(row)):
            right = WAYS[way](value, choices)
            if not right:
                raise RowError(f"the label is {brief(value)}, which is not the {way} of one of its choices")
        chains = [prompts.chain(row, choice, f"choice {key}") for key, choice in choices.items()]
        for index, chain in enumerate(chains):
            chain.id, chain.label = str(index), None if right is None else int(index not in right)
        return chains

    return _source(table, options, prompts, [*columns, label], make)


def choices_of(row: Row, columns: list[Column]) -> Choices:
    """From several columns, a list, an object keyed by letter, or ARC's texts and labels."""
    cell = parse_nested(columns[0].of(row))
    if len(columns) > 1:
        found = {(column.key, *column.path)[-1]: column.of(row) for column in columns}
        while found and is_empty(found[next(reversed(found))]):  # a question with fewer choices
            found.popitem()
    elif isinstance(cell, dict) and isinstance(cell.get("text"), list):
        keys = cell["label"] if isinstance(cell.get("label"), list) else range(len(cell["text"]))
        found = _keyed(list(keys), cell["text"])
    elif isinstance(cell, dict):
        found = {key: value for key, value in cell.items() if value is not None}
    else:
        items = as_list(cell, str(columns[0]))
        objects = [item for item in items if isinstance(item, dict) and not holds_messages(item)]
        if len(objects) == len(items):
            keys = [item.get("label", at) for at, item in enumerate(objects)]
            found = _keyed(keys, [item.get("text") for item in objects])
        else:
            found = _keyed([*range(len(items))], items)
    if len(found) < 2:
        raise RowError(f"it has {len(found)} choice(s), and needs at least two")
    return {key: str(value) if type(value) is float else value for key, value in found.items()}


def _keyed(keys: list[Any], texts: list[Any]) -> Choices:
    if len(set(map(str, keys))) != len(texts) or len(keys) != len(texts):
        raise RowError(f"its {len(texts)} choices have the keys {brief(keys)}")
    return dict(zip(map(str, keys), texts, strict=True))


def _among(value: Any, spellings: list[Any]) -> list[int]:
    """Where a value is in a list: exactly, else apart from case, spaces and the spelling of numbers."""
    exact = [at for at, item in enumerate(spellings) if item == value]
    return exact or [at for at, item in enumerate(spellings) if spelling(item) == spelling(value)]


def _marked(value: Any, choices: Choices) -> list[int]:
    """From a list with 1 for each right choice and 0 for the others, as TruthfulQA has."""
    marks = parse_nested(value)
    if not isinstance(marks, list) or len(marks) != len(choices):
        return []
    found = [SPELLINGS.get(spelling(mark) or "") for mark in marks]
    return [] if None in found else [at for at, mark in enumerate(found) if mark]


# The ways in which a label may name the right choice, and the places of the choices that it then names.
WAYS: dict[str, Callable[[Any, Choices], list[int]]] = {
    "index from 0": lambda value, choices: _among(value, [*range(len(choices))]),
    "letter": lambda value, choices: _among(
        str(value).strip("(). "), [*string.ascii_uppercase[: len(choices)]]
    ),
    "key": lambda value, choices: _among(value, [*choices]),
    "text": lambda value, choices: _among(value, [*choices.values()]),
    "index from 1": lambda value, choices: _among(value, [*range(1, len(choices) + 1)]),
    "mark": _marked,
}


def way_of_naming(table: Table, columns: list[Column], label: Column) -> str:
    """The way that fits the most rows. It is chosen for the whole file, since 2 may be an index or a text."""
    fits: Counter[str] = Counter(dict.fromkeys(WAYS, 0))
    disputed: set[str] = set()  # the ways that name another choice than the text does, in some row
    has_keys = False
    for row in table.rows:
        with suppress(RowError):
            if is_empty(value := label.of(row)):
                continue
            choices = choices_of(row, columns)
            has_keys |= next(iter(choices)) != "0"
            named = {way: find(value, choices) for way, find in WAYS.items()}
            fits.update(way for way, places in named.items() if places)
            # A number among texts is an index, even where a text spells it.
            if named["text"] and any(type(value) is type(choice) for choice in choices.values()):
                disputed.update(way for way, places in named.items() if places and places != named["text"])
    best = [way for way in WAYS if fits[way] == max(fits.values())]
    way = "key" if has_keys and "key" in best else best[0]
    if "text" in best and way in disputed:
        raise InputError(
            f"{label} may give the {way} of the right choice or its text, and the two differ. Write it in a way "
            "that no choice is, such as (A), (B) and (C)."
        )
    if fits[way] and way.startswith("index") and "index from 1" in best:
        table.warnings.append(
            f"{label} is never 0, and is read as the {way}. If that is wrong, write the labels as letters."
        )
    return way


PAIRS = Layout("pairs", _has_pairs, _read_pairs, ("pair",))
CHOICES = Layout("choices", lambda table, options: bool(options.choices), _read_choices, ("choices",))
