"""Columns and SQL expressions, read as a target, as groups or as a concept to erase."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from analyses.data.targets import Binary, Classes, Number, Target
from analyses.utils.arrays import Array
from featurestore.catalog import slices
from featurestore.catalog.database import quoted
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import Caution, InputError, LimitError, WarningCode, listing
from featurestore.selection import LocalSelection
from featurestore.storage.datasets import Dataset
from featurestore.utils import labels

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
    is_kept = np.isin(np.arange(len(values)), rows)
    return [value if kept else None for value, kept in zip(values, is_kept.tolist(), strict=True)]


def _classes(values: Sequence[Any], what: str) -> tuple[Classes, list[Caution]]:
    cells, cautions = labels.classes(values, what)
    distinct = {cell for cell in cells if cell is not None}
    if len(distinct) > MAX_CLASSES:
        raise LimitError(
            f"{what} has {len(distinct)} different values, and the limit is {MAX_CLASSES} classes. "
            "Join the rare ones in an SQL expression, or narrow the slice."
        )
    are_whole = all(re.fullmatch(r"-?[0-9]{1,30}", name) for name in distinct)
    names = sorted(distinct, key=lambda name: (int(name), name)) if are_whole else sorted(distinct)
    places: dict[str | None, int] = {None: -1, **{name: place for place, name in enumerate(names)}}
    return Classes(np.array([places[cell] for cell in cells], dtype=np.int64), tuple(names)), cautions


def _number(columns: Mapping[str, Sequence[Any]], role: str) -> tuple[Number, list[Caution]]:
    read = [labels.numbers(values, f"{role} {name!r}") for name, values in columns.items()]
    values = np.array([part for part, _ in read], dtype=np.float64).T
    if (np.abs(values) > 1e100).any():
        raise InputError(f"{role} holds numbers past 1e100, whose squares overflow. Take their logarithm.")
    return Number(values, tuple(columns)), [caution for _, part in read for caution in part]


def read(
    columns: Mapping[str, Sequence[Any]], task: str, role: str, remedy: str = ""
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
        task, guessed = labels.task_of(values, what, remedy)
    if task == "binary":
        cells = labels.binary(list(values), what, "Or predict it as it is, with evaluate.")
        return Binary(np.array([-1 if cell is None else cell for cell in cells], dtype=np.int64)), []
    target, cautions = _classes(values, what) if task == "classes" else _number(columns, role)
    return target, guessed + cautions


def left_out(what: str, name: str, n_unknown: int, n_rows: int, of: str = "") -> list[Caution]:
    message = f"{what} has no value in {n_unknown} of the {n_rows} rows of {name}, which are left out{of}."
    return [Caution(WarningCode.VALUES_LEFT_OUT, message)] if n_unknown else []


class Columns:
    """Those of some datasets, whose rows are numbered through. `target` and `flip` are the query's options."""

    def __init__(self, snapshot: Snapshot, datasets: list[Dataset], target: str, flip: str | None) -> None:
        self.snapshot, self.datasets, self.target_name = snapshot, datasets, target
        self.selection = LocalSelection(snapshot, [(d, np.arange(d.states.n_rows)) for d in datasets])
        self.meta = self.selection.meta
        self.dataset_index = np.repeat(np.arange(len(datasets)), [d.states.n_rows for d in datasets])
        self.model, self.last_layer = datasets[0].model, datasets[0].states.last_layer
        self.flipped = {d.name for d in slices.narrow(snapshot.datasets, flip, None)} if flip else set()

    def meaning(self, dataset: Dataset, of_label: bool = False) -> str:
        """What label 1 means, after any flip."""
        means = dataset.metadata.label_means if of_label or self.target_name == "label" else self.target_name
        return labels.OPPOSITE.get(means, f"not {means}") if dataset.name in self.flipped else means

    def _require_same_meaning(self, probe_means: str | None) -> None:
        """Refuse labels that mean the opposite of each other, or of a saved probe's."""
        # A target made from the label has the label's opposite meanings too, unless it tells the datasets apart.
        words = set(re.findall(r"\w+", self.target_name.lower()))
        of_label = "label" in words and "dataset" not in words
        meanings = {dataset.name: self.meaning(dataset, of_label) for dataset in self.datasets}
        if not set(labels.OPPOSITE) <= {*meanings.values(), probe_means}:
            return
        wanted = probe_means if probe_means in labels.OPPOSITE else "error"
        opposed = {name for name, means in meanings.items() if means == labels.OPPOSITE[wanted]}
        flips = ",".join(sorted(self.flipped ^ opposed))
        facts = [f"{means} in {name}" for name, means in meanings.items()]
        raise InputError(
            f"Label 1 means {f'{probe_means} to the probe, ' if probe_means else ''}{', '.join(facts)}"
            f"{', after the flip' if self.flipped else ''}, so an AUC would read backwards. "
            + (f"Pass --flip {shlex.quote(flips)} (flip= in Python)." if flips else "Leave --flip out.")
        )

    def _evaluate(self, dataset: Dataset, expression: str) -> list[Any]:
        sql = quoted(expression) if expression in dataset.metadata.extra_types else expression
        return self.snapshot.evaluate(dataset, sql).to_pylist()

    def values(self, expression: str, datasets: Sequence[Dataset] | None = None) -> list[Any]:
        """A column's or an SQL expression's value for each example, and None outside any `datasets`."""
        return [
            value
            for item in self.datasets
            for value in (
                self._evaluate(item, expression)
                if datasets is None or item in datasets
                else [None] * item.states.n_rows
            )
        ]

    def can_evaluate(self, expression: str) -> bool:
        try:
            self.values(expression)
        except InputError:
            return False
        return True

    def integers(self, column: str) -> Array:
        """With -1 for null."""
        return self.meta[column].fill_null(-1).to_numpy()

    def extras(self, rows: Array) -> list[dict[str, Any]]:
        """Each row's fields."""
        return [json.loads(text or "{}") for text in self.meta["extra"].take(rows).to_pylist()]

    def chain_texts(self, rows: Array, column: str = "prompt") -> list[Any]:
        """The whole `prompt` or `text` of each row's chain. None where that is not stored."""
        texts = {
            (dataset.name, chain["chain_id"]): chain[column]
            for dataset in self.datasets
            for chain in self.snapshot.chains(dataset).select(["chain_id", column]).to_pylist()
        }
        keys = (self.meta[name].take(rows).to_pylist() for name in ("dataset", "chain_id"))
        return [texts[key] for key in zip(*keys, strict=True)]

    def texts_read(self, rows: Array) -> list[str | None]:
        """Each row's prompt up to its read point."""
        ends = self.meta["char_end"].take(rows).to_pylist()
        return [text and text[:end] for text, end in zip(self.chain_texts(rows), ends, strict=True)]

    def kinds(self, expression: str, datasets: Sequence[Dataset] | None = None) -> Array:
        """`values` as the names of kinds of row."""
        return np.array(
            ["(none)" if v is None else str(v) for v in self.values(expression, datasets)], object
        )

    def datasets_of(self, rows: Array) -> tuple[Dataset, ...]:
        return tuple(self.datasets[index] for index in np.unique(self.dataset_index[rows]))

    def expressions(self, text: str) -> list[str]:
        """Those that commas part, unless the whole is a field's name."""
        is_field = any(text in dataset.metadata.extra_types for dataset in self.datasets)
        return [text] if is_field else expressions(text)

    def _target_columns(self, task: str) -> tuple[str, dict[str, list[Any]]]:
        """The task, as far as the datasets say, and each expression's values."""
        defaults = {dataset: dataset.target for dataset in self.datasets if dataset.target}
        if self.target_name != "label" or not defaults:
            names = self.expressions(self.target_name)
            stored = {default.task for default in defaults.values() if set(names) <= set(default.fields)}
            task = stored.pop() if task == "auto" and len(stored) == 1 else task
            return task, {name: self.values(name) for name in names}
        first, *others = defaults.values()
        labelled = [
            d for d in self.datasets if d.metadata.counts["n_positive"] + d.metadata.counts["n_negative"]
        ]
        if labelled or any(default != first for default in others):
            held = (
                f"{d.name} has {','.join(d.target.fields) if d.target else 'label'}" for d in self.datasets
            )
            raise InputError(f"The default targets differ: {listing(held)}. Name one for all with target.")
        names = first.fields
        self.target_name = (
            names[0] if len(names) == 1 else ",".join(n if n.isidentifier() else quoted(n) for n in names)
        )
        return first.task if task == "auto" else task, {
            name: self.values(name, list(defaults)) for name in names
        }

    def _read_target(self, task: str, used: Array) -> tuple[Target, list[Caution]]:
        """Only the `used` rows decide the task, and which classes there are."""
        target: Target
        has_default = any(dataset.target for dataset in self.datasets)
        if self.target_name == "label" and (task == "binary" or (task == "auto" and not has_default)):
            target, cautions = Binary(self.integers("label").astype(np.int64)), list[Caution]()
        elif task == "binary":
            target, cautions = read({self.target_name: self.values(self.target_name)}, task, "The target")
        else:
            task, cells = self._target_columns(task)
            kept = {name: only(values, used) for name, values in cells.items()}
            target, cautions = read(kept, task, "The target", "Set task to classes or number to choose.")
        if not self.flipped:
            return target, cautions
        if target.kind != "binary":
            raise InputError(f"flip inverts binary labels, and the task is {target.kind}. Leave it out.")
        is_flipped = np.array([dataset.name in self.flipped for dataset in self.datasets])[self.dataset_index]
        return Binary(np.where(is_flipped & target.known, 1 - target.values, target.values)), cautions

    def _group_ids(self, expression: str | None) -> pa.ChunkedArray:
        if expression is None:
            return self.meta["group_id"]
        parts = [[labels.identifier(value) for value in self._evaluate(d, expression)] for d in self.datasets]
        for dataset, part in zip(self.datasets, parts, strict=True):
            if None in part:
                raise InputError(
                    f"group_by is empty in row {part.index(None)} of {dataset.name}. Give every row a group, "
                    f"for instance by coalesce(({expression})::VARCHAR, group_id)."
                )
        return pa.chunked_array(parts, pa.string())
