"""Multiple choice: where a table has its choices, and how it names the right one."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from featurestore.utils.column_names import Names, Tiers
from featurestore.utils.labels import SPELLINGS, spelling
from ingest.layouts.messages import holds_messages
from ingest.readers.cells import RowError, as_list, brief, is_empty, nested_or_text, parse_nested
from ingest.readers.table import Ambiguity, Column, Row, Table, is_none, survey

Choices = dict[str, Any]  # a row's choices, in order, by their keys

RIGHT_CHOICE: Tiers = [
    ["label"],
    ["answer_key", "answerkey", "answer_index", "answer_idx"],
    ["answer", "correct_answer", "gold", "target"],
    ["correct", "correct_option", "correct_answer_num", "cop", "labels"],
]
# The first of a column for each choice, such as A, option_a, choice1, opa or ending0.
_CHOICE_COLUMN = re.compile(
    r"(|(?:option|opt|op|choice|ending|mc_answer|answer|ans|sol|candidate|alternative)_?)[a01]"
)
_LETTERED = r"\s*[(\[]?({})(?: ?[)\]]|[.:]\s)\s*(?=\S)"  # takes the pattern of the letter


def find_choices(table: Table, given: Names = None) -> list[Column]:
    """Return the columns that hold a table's choices: those that are `given`, else any by a usual name.

    That is one column of lists or objects, or a column for each choice. Without choices the list is empty.
    """
    if given:
        return [] if is_none(given) else table.all_named(given, "choices")
    for column in table.present(
        "choices", "options", "endings", "answer_choices", "mc1_targets", "target_scores"
    ):
        rows = survey(partial(choices_of, columns=[column]), table.some_rows())
        if any(all(isinstance(choice, str | int) for choice in choices.values()) for choices in rows):
            return [column]
    free = [key for key in table.columns if key not in table.ignored]
    for stem in (match[1] for key in free if (match := _CHOICE_COLUMN.fullmatch(key))):
        for marks in (ascii_lowercase, range(27), range(1, 27)):
            keys = list(takewhile(free.__contains__, (f"{stem}{mark}" for mark in marks)))
            if len(keys) >= (2 if stem else 3):  # a and b alone may be anything
                return [Column(key) for key in keys]
    return []


def marks_among(table: Table, columns: list[Column]) -> Column | None:
    """Return where an object of choices itself marks the right ones with 1, as TruthfulQA's does."""
    cell = nested_or_text(table.first(columns[0]))
    if isinstance(cell, dict) and "choices" in cell and "labels" in cell:
        return Column(columns[0].key, (*columns[0].path, "labels"))
    return columns[0] if _is_marked(cell) else None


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
    letters = [_letter_before(text) for text in texts]
    if letters == list(ascii_uppercase[: len(texts)]):  # some rows of AQuA have the letter twice
        prefixes = [f"(?i)^({_LETTERED.format(letter)}){{1,2}}" for letter in letters]
        texts = [re.sub(prefix, "", text) for prefix, text in zip(prefixes, texts, strict=True)]
    return dict(zip(choices, texts, strict=True))


def _in_cell(cell: Any, what: str) -> Choices:
    """From a list of texts or of objects, an object keyed by letter, ARC's object or TruthfulQA's."""
    keys: Any = None
    if isinstance(cell, str) and _letter_before(cell) == "A":  # all in one text, as MathQA has them
        texts: Any = re.split(r"(?:^|\s*[,;]?\s)\(?[A-Ja-j](?: ?\)|\.) ", cell.strip())[1:]
    elif _is_marked(cell):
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
    match = re.match(_LETTERED.format("[A-Za-z]"), str(text))
    return match[1].upper() if match else None


def _among(value: Any, spellings: Iterable[Any]) -> list[int]:
    """Where a value is in a list: exactly, else apart from case, spaces and the spelling of numbers."""
    items = list(enumerate(spellings))
    exact = [at for at, item in items if item == value]
    return exact or [at for at, item in items if spelling(item) == spelling(value)]


def _marked(value: Any, choices: Choices) -> list[int]:
    """From a list or an object with 1 for each right choice and 0 for the others."""
    marks = nested_or_text(value)
    if isinstance(marks, dict):
        marks = [mark for mark in marks.values() if mark is not None]
    labels = [SPELLINGS.get(spelling(mark) or "") for mark in marks] if isinstance(marks, list) else []
    return (
        [] if None in labels or len(labels) != len(choices) else [at for at, one in enumerate(labels) if one]
    )


# The ways in which a label may name the right choice, and the places of the choices that it then names.
WAYS: dict[str, Callable[[Any, Choices], list[int]]] = {
    "index from 0": lambda value, choices: _among(value, range(len(choices))),
    "index from 1": lambda value, choices: _among(value, range(1, len(choices) + 1)),
    "letter": lambda value, choices: _among(
        _letter_before(value) or str(value).strip("(). "), ascii_uppercase[: len(choices)]
    ),
    "key": _among,
    "text": lambda value, choices: _among(value, choices.values()),
    "mark": _marked,
}


def right_places(value: Any, choices: Choices, way: str) -> list[int]:
    """Return the places of the choices that a label names in one of the `WAYS`. An empty label names none."""
    places = [] if is_empty(value) else WAYS[way](value, choices)
    if not (places or is_empty(value)):
        raise RowError(f"the answer is {brief(value)}, which is not the {way} of one of its choices")
    return places


def way_of_naming(table: Table, columns: list[Column], label: Column, choice_by: str | None) -> str:
    """Return the key of `WAYS` that fits the most rows. It holds for the whole file, as 2 may be an index or a text.

    Raises:
        Ambiguity: If several fit as many rows and name different choices, and `choice_by` does not say which.
    """
    if choice_by:
        return choice_by.replace("index", "index from ")
    n_fitting: Counter[str] = Counter()
    named: dict[str, int] = {}  # for each way, a hash of the choices that it names
    has_keys = is_like_choices = False
    labelled = (row for row in table.rows if not is_empty(label.of(row)))
    for value, choices in survey(lambda row: (label.of(row), choices_of(row, columns)), labelled):
        has_keys |= next(iter(choices)) != "0"
        is_like_choices |= type(value) in map(type, choices.values())
        for way, find in WAYS.items():
            places = find(value, choices)
            n_fitting[way] += bool(places)
            named[way] = hash((named.get(way, 0), *places))
    best = [way for way in WAYS if n_fitting[way] == max(n_fitting.values(), default=0)]
    # Keys that the file gives outweigh any index or letter. A list's keys are only its indices.
    rivals = [way for way in best if (way in ("key", "text") if has_keys and "key" in best else way != "key")]
    if not is_like_choices:  # a number among texts is an index, even where a text spells it
        rivals = [way for way in rivals if way != "text"] or rivals
    if len({named.get(way) for way in rivals}) > 1:
        rivals.sort(key=lambda way: way != "index from 1")  # which is likelier, if no index is 0
        raise Ambiguity(
            f"{label} may give the {' or the '.join(rivals)} of the right choice, and they differ.",
            *({"choice_by": way.replace(" from ", "")} for way in rivals),
        )
    return rivals[0]
