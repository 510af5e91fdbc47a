"""Columns and SQL expressions, read as a target or as a concept to erase."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from analyses.data.targets import Binary, Classes, Number, Target
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, LimitError, WarningCode, listing
from featurestore.utils import labels, target_values

MAX_CLASSES = 1000
_PIECE = re.compile(r"""'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|.""", re.S)


def expressions(text: str) -> list[str]:
    """The parts between those commas that lie outside brackets, quotes and comments."""
    parts, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "([{") - (piece in ")]}")
        if piece == "," and not depth:
            parts.append("")
        else:
            parts[-1] += piece
    if not all(part.strip() for part in parts):
        raise InputError(f"{text!r} has a comma with no column beside it. Remove the comma.")
    return list(dict.fromkeys(part.strip() for part in parts))


def only(values: Sequence[Any], rows: Array) -> list[Any]:
    """With None outside these rows."""
    is_kept = np.zeros(len(values), dtype=bool)
    is_kept[rows] = True
    return [value if kept else None for value, kept in zip(values, is_kept.tolist(), strict=True)]


def _classes(values: Sequence[Any], what: str) -> tuple[Classes, list[Caution]]:
    cells, cautions = target_values.classes(values, what)
    counts = Counter(cell for cell in cells if cell is not None)
    if len(counts) > MAX_CLASSES:
        raise LimitError(
            f"{what} has {len(counts)} different values, and the limit is {MAX_CLASSES} classes. "
            "Join the rare ones in an SQL expression, or narrow the slice."
        )
    are_whole = all(re.fullmatch(r"-?[0-9]{1,30}", name) for name in counts)
    names = sorted(counts, key=int) if are_whole else sorted(counts)
    places: dict[str | None, int] = {None: -1, **{name: place for place, name in enumerate(names)}}
    return Classes(np.array([places[cell] for cell in cells], dtype=np.int64), tuple(names)), cautions


def _number(columns: Mapping[str, Sequence[Any]], role: str) -> tuple[Number, list[Caution]]:
    read = [target_values.numbers(values, f"{role} {name!r}") for name, values in columns.items()]
    values = np.array([own for own, _ in read], dtype=np.float64).T
    if (np.abs(values) > 1e100).any():
        raise InputError(f"{role} holds numbers past 1e100, whose squares overflow. Take their logarithm.")
    return Number(values, tuple(columns)), [caution for _, own in read for caution in own]


def read(
    columns: Mapping[str, Sequence[Any]], task: str, role: str, remedy: str
) -> tuple[Target, list[Caution]]:
    """From each expression's value for every example. `role` opens a message, and `remedy` ends a guess."""
    (name, values), *others = columns.items()
    what, guessed = f"{role} {name!r}", list[Caution]()
    if others and task not in ("auto", "number"):
        raise InputError(
            f"Only numbers are fitted together, and task is {task}. Give one column as the target."
        )
    if others:
        task = "number"
    elif task == "auto":
        task, guessed = target_values.task_of(values, what, remedy)
    if task == "binary":
        cells = labels.binary(list(values), what)
        return Binary(np.array([-1 if cell is None else cell for cell in cells], dtype=np.int64)), []
    target, cautions = _classes(values, what) if task == "classes" else _number(columns, role)
    return target, guessed + cautions


def left_out(what: str, name: str, n_unknown: int, n_rows: int, of: str = "") -> list[Caution]:
    message = f"{what} has no value in {n_unknown} of the {n_rows} rows of {name}, which are left out{of}."
    return [Caution(WarningCode.VALUES_LEFT_OUT, message)] * (n_unknown > 0)


def untrained(target: Target, is_new: Array, name: str) -> list[Caution]:
    """For the test rows of a slice, and whether each one's class is new to the probe that scores it."""
    counts = Counter(target.names[label] for label in target.strata[is_new])
    message = (
        f"{counts.total()} of the {len(is_new)} test rows of {name} have a class that their probe was not trained on, "
        f"and count as wrong: {listing((f'{own[:40]!r} ({count})' for own, count in counts.most_common()), 5)}."
    )
    return [Caution(WarningCode.CLASS_NOT_TRAINED, message)] * bool(counts)
