"""The rows that one question is about: their labels, groups and chains, and the checks on mixing them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from analyses.lapack import Array
from analyses.work import Work
from featurestore import labels as spelling
from featurestore import slices
from featurestore.catalog import quoted
from featurestore.dataset import Dataset
from featurestore.errors import InputError, listing
from featurestore.selection import LocalSelection, select
from featurestore.snapshot import Snapshot
from featurestore.util import token_kind

_OPPOSITE = {"error": "true", "true": "error"}

# A slice's name, and the condition on its rows.
Wanted = tuple[str, str | None]


@dataclass(frozen=True, eq=False)
class Slice:
    name: str
    datasets: tuple[Dataset, ...]
    rows: Array  # the labelled ones, rising
    unlabelled: Array


def _codes(values: pa.ChunkedArray) -> tuple[Array, pa.Array]:
    """A number for each value, in the values' own order and -1 for null, and the distinct values."""
    distinct = pc.unique(values).drop_null()
    distinct = distinct.take(pc.sort_indices(distinct))
    return pc.index_in(values, distinct).fill_null(-1).to_numpy().astype(np.int64), distinct


class Scene:
    """Every row of the question's datasets, numbered through. `options` is any of the question models."""

    def __init__(
        self, snapshot: Snapshot, options: Any, wanted: Sequence[Wanted], model: str | None, work: Work
    ):
        self.snapshot = snapshot
        self.target: str = getattr(options, "target", "label")
        chosen = {
            key: select(snapshot, key[0], dataset=options.dataset, model=model, where=key[1])
            for key in dict.fromkeys(wanted)
        }
        for (name, _), selection in chosen.items():
            work.admit(name, len(selection))
        used = {dataset for selection in chosen.values() for dataset in selection.datasets}
        self.datasets = [dataset for dataset in snapshot.datasets if dataset in used]
        sizes = [dataset.states["n_rows"] for dataset in self.datasets]
        self.selection = LocalSelection(
            snapshot, [(d, np.arange(n)) for d, n in zip(self.datasets, sizes, strict=True)]
        )
        self.meta = self.selection.meta
        self.owner = np.repeat(np.arange(len(sizes)), sizes)
        self.model = self.datasets[0].model
        self.last_layer: int | None = self.datasets[0].states["last_layer"]

        self.flipped = (
            {d.name for d in slices.narrow(snapshot.datasets, options.flip, None)} if options.flip else set()
        )
        self._check_meanings()
        self.labels = np.concatenate([self._labels(dataset) for dataset in self.datasets])
        self.groups, self.group_names = _codes(self._group_ids(getattr(options, "group_by", None)))

        starts = dict(zip(self.datasets, np.cumsum([0, *sizes]), strict=False))
        self.slices: dict[Wanted, Slice] = {}
        for key, selection in chosen.items():
            rows = np.sort(np.concatenate([starts[dataset] + part for dataset, part in selection.parts]))
            if not len(rows):
                raise InputError(f"No row of {key[0]!r} meets the condition {key[1]!r}. Loosen it.")
            known = self.labels[rows] >= 0
            own = tuple(dataset for dataset in self.datasets if dataset in selection.datasets)
            self.slices[key] = Slice(key[0], own, rows[known], rows[~known])

    def meaning(self, dataset: Dataset, of_label: bool = False) -> str:
        """What label 1 means, after any flip."""
        means = dataset.metadata["label_means"] if of_label or self.target == "label" else self.target
        return _OPPOSITE.get(means, f"not {means}") if dataset.name in self.flipped else means

    def _check_meanings(self) -> None:
        # A target made from the label has the label's opposite meanings too, unless it tells the datasets apart.
        words = set(re.findall(r"\w+", self.target.lower()))
        of_label = "label" in words and "dataset" not in words
        by_meaning = {self.meaning(dataset, of_label): dataset.name for dataset in self.datasets}
        if set(_OPPOSITE) <= set(by_meaning):
            raise InputError(
                f"Label 1 means error in {by_meaning['error']} and true in {by_meaning['true']}"
                f"{', after the flip' if self.flipped else ''}, so an AUC would read backwards. "
                f"Invert one of them: --flip {by_meaning['true']} (flip= in Python)."
            )

    def _evaluate(self, dataset: Dataset, expression: str) -> list[Any]:
        is_column = expression in dataset.metadata["extra_types"]
        return list(
            self.snapshot.evaluate(dataset, quoted(expression) if is_column else expression).to_pylist()
        )

    def _labels(self, dataset: Dataset) -> Array:
        if self.target == "label":
            column = self.snapshot.examples(dataset)["label"]
        else:
            values = spelling.binary(self._evaluate(dataset, self.target), f"The target {self.target!r}")
            column = pa.array(values, pa.int32())
        labels = column.fill_null(-1).to_numpy().astype(np.int64)
        return np.where(labels >= 0, 1 - labels, -1) if dataset.name in self.flipped else labels

    def _group_ids(self, expression: str | None) -> pa.ChunkedArray:
        if expression is None:
            return self.meta["group_id"]
        parts = [
            [spelling.identifier(value) for value in self._evaluate(d, expression)] for d in self.datasets
        ]
        for dataset, part in zip(self.datasets, parts, strict=True):
            if None in part:
                raise InputError(
                    f"group_by is empty in row {part.index(None)} of {dataset.name}. Give every row a group, "
                    f"for instance by coalesce(({expression})::VARCHAR, group_id)."
                )
        return pa.chunked_array(parts, pa.string())

    def _within_dataset(self, column: str) -> Array:
        codes, distinct = _codes(self.meta[column])
        return np.unique(self.owner * (len(distinct) + 1) + codes + 1, return_inverse=True)[1]

    @cached_property
    def chains(self) -> Array:
        return self._within_dataset("chain_id")

    @cached_property
    def texts(self) -> Array:
        return _codes(self.meta["text_hash"])[0]

    def kinds(self, center: str) -> Array:
        """For each row, which mean is subtracted from it."""
        return self.owner if center == "dataset" else self._within_dataset(center)

    def integers(self, column: str) -> Array:
        return self.meta[column].fill_null(-1).to_numpy()

    def rows_of(self, datasets: Sequence[Dataset]) -> Array:
        return np.flatnonzero(np.isin(self.owner, [self.datasets.index(dataset) for dataset in datasets]))

    def layers(self, wanted: Sequence[int] | None = None, but_last: bool = False) -> list[int]:
        """`wanted`, checked. By default all that are stored, perhaps without the model's last hidden state."""
        layers = slices.shared_layers(self.datasets, wanted)
        return [x for x in layers if not (but_last and wanted is None and x == self.last_layer)] or layers

    def provenance(self) -> list[dict[str, Any]]:
        return [dataset.provenance() for dataset in self.datasets]

    def differences(self, train: Slice, test: Slice) -> list[str]:
        """Warnings about what the two sides do not have in common."""
        datasets = [dataset for dataset in self.datasets if dataset in train.datasets + test.datasets]
        facts = {
            "dtype": [d.states["dtype"] for d in datasets],
            "template": [_template(d.states["prompt"]) for d in datasets],
            "read rule": [d.states["prompt"].get("read") for d in datasets],
            "meaning of label 1": [self.meaning(d) for d in datasets],
        }
        found = [
            f"The {fact} differs: {listing(f'{d.name} has {v}' for d, v in zip(datasets, values, strict=True))}."
            for fact, values in facts.items()
            if len(set(values)) > 1
        ]
        ours, theirs = self.token_kinds(train), self.token_kinds(test)
        if ours and theirs and sum(min(share, theirs.get(kind, 0)) for kind, share in ours.items()) < 0.5:
            found.append(
                f"{train.name} is read mostly at {max(ours, key=lambda k: ours[k])}, and {test.name} at "
                f"{max(theirs, key=lambda k: theirs[k])}. A weak transfer may come from the kind of token "
                "alone; --read at ingest chooses the token."
            )
        return found

    def token_kinds(self, part: Slice) -> dict[str, float]:
        counts: Counter[str] = Counter()
        for item in self.meta["token"].take(part.rows).drop_null().value_counts().to_pylist():
            counts[token_kind(item["values"])] += item["counts"]
        return {kind: count / counts.total() for kind, count in counts.items()}


def _template(prompt: dict[str, Any]) -> str:
    plain = repr(prompt["template"]) if prompt.get("template") else "none"
    arguments = f" {prompt['chat_args']}" if prompt.get("chat_args") else ""
    inside = f" around {plain}" if prompt.get("template") else ""
    return f"the chat template{arguments}{inside}" if prompt.get("chat") else plain
