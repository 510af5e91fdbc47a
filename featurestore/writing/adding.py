"""`store.add`: states that were made elsewhere."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, get_args

import numpy as np

from featurestore.errors import InputError, listing
from featurestore.storage import tables
from featurestore.storage.datasets import check_name
from featurestore.storage.objects import Storage
from featurestore.storage.states import BLOCK_ROWS, Floats, require_finite
from featurestore.utils.column_names import Names
from featurestore.utils.hashing import text_hash
from featurestore.utils.layer_lists import parse_layers
from featurestore.utils.machine import cpu_count
from featurestore.utils.target_values import Task
from featurestore.utils.version import versions
from featurestore.writing.arrays import floats, named_columns, require_one_order, sliceable
from featurestore.writing.block_writer import BlockWriter
from featurestore.writing.dataset_writer import DatasetWriter, NewDataset, states_record
from featurestore.writing.meta_table import take_target, to_tables, with_usual_names


def add(
    storage: Storage,
    name: str,
    hidden: Any,
    meta: Any,
    *,
    model: str,
    layers: Sequence[int] | None,
    label_means: str,
    task: str,
    target: Names,
    group: Names,
    weights_id: str | None,
    site: str,
    replace: bool,
) -> None:
    check_name(name)
    for option, value in (("model", model), ("label_means", label_means), ("site", site)):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{option}= takes some text, not {value!r}.")
    if task not in get_args(Task):
        raise InputError(f"task= takes {listing(get_args(Task))}, not {task!r}.")
    given = named_columns(meta, "meta")
    require_one_order([hidden, *given.values()])
    hidden = sliceable(hidden)
    shape = tuple(hidden.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"hidden has shape {shape}. Give (examples, layers, width) or (examples, width).")
    n_rows, n_layers, width = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    numbers = list(range(n_layers)) if layers is None else parse_layers(layers)
    if len(numbers) != n_layers or numbers != sorted(numbers):
        raise InputError(f"layers must be {n_layers} rising numbers from 0 up, one for each layer of hidden.")
    columns = with_usual_names({key: tables.plain(values) for key, values in given.items()})
    for key, values in columns.items():
        if not isinstance(values, list) or len(values) != n_rows:
            raise InputError(f"meta[{key!r}] must have one value for each of the {n_rows} rows of hidden.")
    label_means, notes = take_target(columns, task, target, label_means)

    def block(start: int) -> Floats:
        return floats(hidden[start : start + BLOCK_ROWS]).reshape(-1, n_layers, width)

    def checked(start: int) -> Floats:
        require_finite(rows := block(start), start, numbers)
        return rows

    with ThreadPoolExecutor(
        cpu_count()
    ) as pool:  # `hidden` is read by this thread alone, as it may be a file
        parts = (np.array_split(checked(start), cpu_count()) for start in range(0, n_rows, BLOCK_ROWS))
        vectors = [vector for rows in parts for some in pool.map(_row_hashes, rows) for vector in some]
    states = states_record(
        n_rows=n_rows,
        layers=numbers,
        width=width,
        content=text_hash("".join(vectors)),
        weights_id=weights_id or model,
        dtype=str(hidden.dtype).removeprefix("torch."),
        site=site,
        prompt={},
        last_layer=numbers[-1] if layers is None else None,
        source=None,
        versions=versions(),
    )
    new = NewDataset(
        name, model, states, *to_tables(name, model, columns, group, vectors), label_means, notes
    )
    writer = DatasetWriter(storage, new, replace)
    unwritten, damaged = writer.pending_blocks()
    with BlockWriter(writer.array) as blocks:
        for number in unwritten + damaged:
            blocks.write(number, block(number * BLOCK_ROWS), overwrite=number in damaged)
    writer.commit()


def _row_hashes(rows: Floats) -> list[str]:
    return [hashlib.sha256(row).hexdigest()[:16] for row in rows]
