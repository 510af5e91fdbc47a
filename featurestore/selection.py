"""Rows of a store, with their states."""

from __future__ import annotations

import copy
import html
import math
import operator
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.catalog import slices
from featurestore.catalog.export import export
from featurestore.catalog.frames import to_pandas
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, LimitError, needs_extra
from featurestore.storage.datasets import Dataset
from featurestore.storage.objects import Folder
from featurestore.storage.states import BLOCK_ROWS, Floats, Rows, StatesArray
from featurestore.storage.tables import CHAINS
from featurestore.utils.column_names import Names
from featurestore.utils.display import html_table, human_bytes
from featurestore.utils.layer_lists import Layers, format_layers, parse_layers
from featurestore.utils.machine import cpu_count

TEXT_COLUMNS = ["text", "prompt"]


class Selection(ABC):
    """Rows of a store as they were when selected. `meta` and every array have the same order."""

    meta: pa.Table
    layers: list[int]
    width: int

    @abstractmethod
    def read_layers(self, places: Rows, layers: list[int]) -> Floats: ...  # (places, layers, width)

    @abstractmethod
    def texts(self, places: Rows) -> pa.Table: ...  # the `text` and `prompt` of each place's chain

    def __len__(self) -> int:
        """The number of rows."""
        return len(self.meta)

    def __repr__(self) -> str:
        names = ", ".join(self.meta["dataset"].unique().to_pylist()) or "no dataset"
        return f"<Selection: {len(self)} rows of {names}, layers {format_layers(self.layers)}, width {self.width}>"

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>" + html_table(self.meta.slice(0, 5).to_pylist())

    def array(self, layer: int | None = None, *, layers: Layers = None) -> Floats:
        """Read the states.

        Args:
            layer: One layer, by the model's own numbering.
            layers: Several, such as `0-8,27`. Default: all that were selected.

        Returns:
            float32, of shape (n, width) for `layer`, else (n, layers, width).
        """
        states = self.read_layers(np.arange(len(self)), slices.choose_layers(self.layers, layer, layers))
        return states if layer is None else states[:, 0]

    def batches(
        self, size: int = BLOCK_ROWS, *, layer: int | None = None, layers: Layers = None
    ) -> Iterator[tuple[Floats, pa.Table]]:
        """Yield states and their `meta`, `size` rows at a time, in bounded memory. Shapes are as in `array`."""
        if size < 1:
            raise InputError(f"A batch needs at least one row, not {size}.")
        chosen = slices.choose_layers(self.layers, layer, layers)
        stride = size * max(1, BLOCK_ROWS // size)  # small batches share one read of their chunk
        for start in range(0, len(self), stride):
            states = self.read_layers(np.arange(start, min(start + stride, len(self))), chosen)
            for offset in range(0, len(states), size):
                batch = states[offset : offset + size]
                yield batch if layer is None else batch[:, 0], self.meta.slice(start + offset, len(batch))

    def __getitem__(self, index: int) -> tuple[Floats, int]:
        """One row's (layers, width) states and its label, -1 if it has none: what a DataLoader asks for."""
        return self.__getitems__([index])[0]

    def __getitems__(self, indexes: Sequence[int]) -> list[tuple[Floats, int]]:
        places = np.array([range(len(self))[operator.index(index)] for index in indexes], dtype=np.int64)
        labels = self.meta["label"].take(places).fill_null(-1).to_pylist()
        return list(zip(self.read_layers(places, self.layers), labels, strict=True))

    def to_pandas(self) -> Any:
        """`meta` as a DataFrame, with the fields of `extra` as typed columns."""
        return to_pandas(self.meta)

    def to_xarray(self) -> Any:
        """A lazy DataArray (example, layer, width), with `meta`'s columns as coordinates."""
        with needs_extra("xarray"):
            from featurestore.catalog.lazy_xarray import data_array
        return data_array(self.meta, self.layers, self.width, self.read_layers)

    def export(self, path: str | os.PathLike[str], *, replace: bool = False, text: bool = False) -> Path:
        """Write the states and `meta` to a file, which appears whole or not at all.

        Args:
            path: A `.npz`, `.safetensors` or `.parquet` file, or `.csv` for `meta` alone.
            replace: Write over an existing file.
            text: Add the `text` and `prompt` of each row's chain.
        """
        return export(self._with_text() if text else self, path, replace)

    def _with_text(self) -> Selection:
        """These rows with two more columns, dictionary-encoded so that a chain's text is in memory once."""
        chains = _chain_keys(self.meta).combine_chunks().dictionary_encode().indices
        firsts = np.unique(chains.to_numpy(), return_index=True)[1]
        texts = self.texts(firsts) if len(self) else CHAINS.empty_table()
        rows = copy.copy(self)
        for name in TEXT_COLUMNS:
            column = pa.DictionaryArray.from_arrays(
                chains, texts[name].cast(pa.large_string()).combine_chunks()
            )
            rows.meta = rows.meta.append_column(name, column)
        return rows


def _taken(table: pa.Table, rows: Rows) -> pa.Table:
    return table if np.array_equal(rows, np.arange(len(table))) else table.take(rows)


class LocalSelection(Selection):
    def __init__(self, snapshot: Snapshot, parts: list[tuple[Dataset, Rows]], layers: Layers = None) -> None:
        self.datasets = [dataset for dataset, _ in parts]
        slices.check_comparable(self.datasets)
        self.layers = slices.shared_layers(self.datasets, None if layers is None else parse_layers(layers))
        self.width = self.datasets[0].states.width
        self.meta = pa.concat_tables([_taken(snapshot.examples(dataset), rows) for dataset, rows in parts])
        self.parts = parts
        self._chains = [partial(dataset.table, snapshot.storage, "chains") for dataset in self.datasets]
        self._arrays: list[StatesArray] = [snapshot.array(dataset) for dataset in self.datasets]

    @cached_property
    def _index(self) -> tuple[Rows, Rows]:
        sizes = [len(rows) for _, rows in self.parts]
        return np.repeat(np.arange(len(sizes)), sizes), np.concatenate([rows for _, rows in self.parts])

    def read_layer(self, places: Rows, layer: int, out: Floats | None = None) -> Floats:
        """(len(places), width), read in the calling thread."""
        out = np.empty((len(places), self.width), dtype=np.float32) if out is None else out
        part, rows = (column[places] for column in self._index)
        starts = np.flatnonzero(np.diff(part, prepend=-1))
        if len(starts) <= len(self._arrays):
            for start, stop in zip(starts, [*starts[1:], len(places)], strict=False):
                self._arrays[part[start]].read(rows[start:stop], layer, out[start:stop])
        else:  # datasets interleave, as in a shuffled batch
            order = np.argsort(part, kind="stable")
            out[order] = self.read_layer(places[order], layer)
        return out

    def texts(self, places: Rows, most_bytes: float = math.inf) -> pa.Table:
        chains = pa.concat_tables(read() for read in self._chains)
        indexes = pc.index_in(_chain_keys(self.meta.take(places)), _chain_keys(chains))
        lengths = (pc.binary_length(chains[name]).take(indexes) for name in TEXT_COLUMNS)
        if sum(pc.sum(column).as_py() or 0 for column in lengths) > most_bytes:
            raise LimitError(
                f"The text of these rows is more than {human_bytes(most_bytes)}. Lower the limit."
            )
        return chains.select(TEXT_COLUMNS).take(indexes)

    def read_layers(self, places: Rows, layers: list[int]) -> Floats:
        """(len(places), len(layers), width), read on several threads."""
        out = np.empty((len(places), len(layers), self.width), dtype=np.float32)
        step = 4 * BLOCK_ROWS
        pieces = [(slice(at, at + step), i) for at in range(0, len(places), step) for i in range(len(layers))]
        threads = min(cpu_count(), 8) if isinstance(self._arrays[0].storage, Folder) else 16
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda p: self.read_layer(places[p[0]], layers[p[1]], out[p[0], p[1]]), pieces))
        return out


def select(
    snapshot: Snapshot,
    slice: Names = None,
    *,
    dataset: Names = None,
    model: str | None = None,
    label: int | None = None,
    where: str | None = None,
    layers: Layers = None,
) -> LocalSelection:
    return LocalSelection(snapshot, chosen_rows(snapshot, slice, dataset, model, label, where), layers)


def chosen_rows(
    snapshot: Snapshot,
    name: Names,
    dataset: Names,
    model: str | None,
    label: int | None,
    where: str | None,
) -> list[tuple[Dataset, Rows]]:
    masks: dict[Dataset, Any] = {}
    for term in slices.resolve(slices.narrow(snapshot.datasets, dataset, model), name):
        examples = snapshot.examples(term.dataset)
        mask = np.ones(len(examples), dtype=bool)
        if term.column is not None:
            mask = _equal(examples[term.column], term.value)
        if label is not None:
            mask = mask & _equal(examples["label"], int(label))
        masks[term.dataset] = mask | masks.get(term.dataset, False)
    if where is not None:
        for item, mask in masks.items():
            masks[item] = mask & _equal(snapshot.evaluate(item, f"({where}\n)::BOOLEAN"), True)
    return [(item, np.flatnonzero(mask)) for item, mask in masks.items()]


def _chain_keys(table: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(table["dataset"], table["model"], table["chain_id"], "\0")


def _equal(column: pa.ChunkedArray, value: Any) -> Any:
    if pa.types.is_boolean(column.type) != isinstance(value, bool):
        raise InputError("`where` must be a condition, such as step >= 2.")
    return pc.equal(column, value).fill_null(False).to_numpy()
