"""Contrast pairs and multiple choice: one chain for each alternative, in one group. The right one is 0."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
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
from ingest.readers.ambiguity import Ambiguity
from ingest.readers.cells import RowError, as_list, brief, is_empty, parse_nested
from ingest.readers.table import Column, Row, Table

Choices = dict[str, Any]  # a row's choices, in order, by their keys

# The first of a column for each choice, such as A, option_a, choice1, opa or ending0.
_CHOICE_COLUMN = re.compile(r"(|(?:option|opt|op|choice|ending|answer|ans|sol|candidate|alternative)_?)[a01]")
_LETTERED = re.compile(r"^\s*[(\[]?([A-Za-z])(?: ?[)\]]|[.:]\s)\s*(?=\S)")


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
    label = label if options.label else marks_among(table, columns) or label
    if label is None and labels_required and not options.label:
        raise table.lacks(
            "label",
            "Name the column of right choices with --label COLUMN; --label none ingests it unlabelled.",
        )
    way = way_of_naming(table, columns, label, options.choice_by) if label else None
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


def find_choices(table: Table, named: str | Sequence[str] | None = None) -> list[Column]:
    """Return the columns that hold a table's choices: those that are `named`, else any by a usual name.

    That is one column of lists or objects, or a column for each choice. Without choices the list is empty.
    """
    if named:
        return [] if named == "none" else columns_named(table, named, "--choices")
    for column in filter(None, (table.usual([[name]]) for name in names.flat(names.CHOICES))):
        if any(_is_list_of_choices(row, column) for row in table.some_rows()):
            return [column]
    for stem in (match[1] for key in table.columns if (match := _CHOICE_COLUMN.fullmatch(key))):
        for marks in (string.ascii_lowercase, range(27), range(1, 27)):
            keys = list(takewhile(table.columns.__contains__, (f"{stem}{mark}" for mark in marks)))
            if len(keys) >= (2 if stem else 3):  # a and b alone may be anything
                return [Column(key) for key in keys]
    return []


def _is_list_of_choices(row: Row, column: Column) -> bool:
    try:
        return all(isinstance(choice, str | int) for choice in choices_of(row, [column]).values())
    except RowError:
        return False


def marks_among(table: Table, columns: list[Column]) -> Column | None:
    """Return where an object of choices itself marks the right ones with 1, as TruthfulQA's does."""
    with suppress(RowError):
        cell = parse_nested(table.first(columns[0])) if len(columns) == 1 else None
        if isinstance(cell, dict) and "choices" in cell and "labels" in cell:
            return Column(columns[0].key, (*columns[0].path, "labels"))
        if _is_marked(cell):
            return columns[0]
    return None


def _is_marked(cell: Any) -> bool:
    """Whether a cell has the choices as its keys, and 1 or 0 for each. Keys of one character name choices."""
    return (
        isinstance(cell, dict)
        and all(mark in (0, 1, None) for mark in cell.values())
        and any(len(key) > 1 for key in cell)
    )


def choices_of(row: Row, columns: list[Column]) -> Choices:
    """Return a row's choices by their keys, without any letters that they carry.

    Raises:
        RowError: If the row has fewer than two.
    """
    if len(columns) > 1:
        choices = {column.name: column.of(row) for column in columns}
        while choices and is_empty(choices[next(reversed(choices))]):  # a question with fewer choices
            choices.popitem()
    else:
        choices = _in_cell(parse_nested(columns[0].of(row)), str(columns[0]))
    if len(choices) < 2:
        raise RowError(f"it has {len(choices)} choice(s), and needs at least two")
    texts = [str(text) if type(text) is float else text for text in choices.values()]
    letters = list(string.ascii_uppercase[: len(texts)])
    if [_letter_before(text) for text in texts] == letters:
        texts = [_without_letter(text, letter) for text, letter in zip(texts, letters, strict=True)]
    return dict(zip(choices, texts, strict=True))


def _in_cell(cell: Any, what: str) -> Choices:
    """From a list of texts or of objects, an object keyed by letter, ARC's object or TruthfulQA's."""
    keys: Any = None
    if _is_marked(cell):
        texts = [text for text, mark in cell.items() if mark is not None]
    elif not isinstance(cell, dict):
        texts = as_list(cell, what)
        if all(isinstance(item, dict) and not holds_messages(item) for item in texts):
            keys = [item.get("label", at) for at, item in enumerate(texts)]
            texts = [item.get("text") for item in texts]
    elif isinstance(texts := cell.get("text", cell.get("choices")), list):
        keys = cell.get("label")
    else:
        return {key: text for key, text in cell.items() if text is not None}
    keys = keys if isinstance(keys, list) else range(len(texts))
    if not len(set(map(str, keys))) == len(keys) == len(texts):
        raise RowError(f"its {len(texts)} choices have the keys {brief(keys)}")
    return dict(zip(map(str, keys), texts, strict=True))


def _letter_before(text: Any) -> str | None:
    match = _LETTERED.match(str(text))
    return match[1].upper() if match else None


def _without_letter(text: str, letter: str) -> str:
    """Some rows of AQuA have the letter twice."""
    for _ in range(2):
        if _letter_before(text) == letter:
            text = _LETTERED.sub("", text)
    return text


def _among(value: Any, spellings: Iterable[Any]) -> list[int]:
    """Where a value is in a list: exactly, else apart from case, spaces and the spelling of numbers."""
    items = list(enumerate(spellings))
    exact = [at for at, item in items if item == value]
    return exact or [at for at, item in items if spelling(item) == spelling(value)]


def _marked(value: Any, choices: Choices) -> list[int]:
    """From a list or an object with 1 for each right choice and 0 for the others."""
    marks = parse_nested(value)
    if isinstance(marks, dict):
        marks = [mark for mark in marks.values() if mark is not None]
    if not isinstance(marks, list) or len(marks) != len(choices):
        return []
    labels = [SPELLINGS.get(spelling(mark) or "") for mark in marks]
    return [] if None in labels else [at for at, label in enumerate(labels) if label]


# The ways in which a label may name the right choice, and the places of the choices that it then names.
WAYS: dict[str, Callable[[Any, Choices], list[int]]] = {
    "index from 0": lambda value, choices: _among(value, range(len(choices))),
    "index from 1": lambda value, choices: _among(value, range(1, len(choices) + 1)),
    "letter": lambda value, choices: _among(
        _letter_before(value) or str(value).strip("(). "), string.ascii_uppercase[: len(choices)]
    ),
    "key": _among,
    "text": lambda value, choices: _among(value, choices.values()),
    "mark": _marked,
}
_CHOICE_BY = {way: way.replace(" from ", "") for way in WAYS}  # as --choice-by spells them


def way_of_naming(table: Table, columns: list[Column], label: Column, choice_by: str | None = None) -> str:
    """Return the key of `WAYS` that fits the most rows. It holds for the whole file, as 2 may be an index or a text.

    Raises:
        Ambiguity: If several fit as many rows and name different choices, and `choice_by` does not say which.
    """
    if choice_by:
        return next(way for way in WAYS if _CHOICE_BY[way] == choice_by)
    n_fitting: Counter[str] = Counter()
    named: dict[str, int] = {}  # for each way, a hash of the choices that it names
    has_keys = is_like_choices = False
    for row in table.rows:
        with suppress(RowError):
            if is_empty(value := label.of(row)):
                continue
            choices = choices_of(row, columns)
            has_keys |= next(iter(choices)) != "0"
            is_like_choices |= type(value) in map(type, choices.values())
            for way, find in WAYS.items():
                places = find(value, choices)
                n_fitting[way] += bool(places)
                named[way] = hash((named.get(way, 0), *places))
    best = [way for way in WAYS if n_fitting[way] == max(n_fitting.values(), default=0)]
    if not (has_keys and "key" in best):  # a list's keys are its indices
        rivals = [way for way in best if way != "key"]
    else:
        rivals = [way for way in best if way in ("key", "text")]
    if not is_like_choices:  # a number among texts is an index, even where a text spells it
        rivals = [way for way in rivals if way != "text"] or rivals
    if len({named.get(way) for way in rivals}) > 1:
        if "index from 1" in rivals:  # which is likelier, as no index is 0
            rivals.sort(key=lambda way: way != "index from 1")
        raise Ambiguity(
            f"{label} may give the {' or the '.join(rivals)} of the right choice, and they differ.",
            *({"choice_by": _CHOICE_BY[way]} for way in rivals),
        )
    return rivals[0]


PAIRS = Layout("pairs", _has_pairs, _read_pairs, ("pair",))
CHOICES = Layout("choices", lambda table, options: bool(options.choices), _read_choices, ("choices",))
