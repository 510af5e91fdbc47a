"""`store.add`: states that were made elsewhere."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, get_args

import numpy as np
import pyarrow as pa

from featurestore.errors import FeatureStoreWarning, InputError, listing
from featurestore.storage import tables
from featurestore.storage.datasets import check_name
from featurestore.storage.objects import Storage
from featurestore.storage.records import DefaultTarget
from featurestore.storage.states import BLOCK_ROWS, Floats, require_finite
from featurestore.utils import labels
from featurestore.utils.hashing import text_hash
from featurestore.utils.layer_lists import parse_layers
from featurestore.utils.machine import cpu_count
from featurestore.utils.target_values import Task, survey
from featurestore.utils.version import versions
from featurestore.writing.arrays import floats, named_columns, sliceable
from featurestore.writing.block_writer import BlockWriter
from featurestore.writing.dataset_writer import DatasetWriter, NewDataset, states_record

_WHOLE = ("step", "token_index", "char_start", "char_end")
_COPIED = (*_WHOLE, "position", "format", "token", "text_hash")
_DERIVED = ("dataset", "model", "row", "token_start")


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
    target: str | Sequence[str],
    weights_id: str | None,
    site: str,
    replace: bool,
) -> None:
    check_name(name)
    for option, value in (("model", model), ("label_means", label_means), ("site", site)):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{option}= takes some text, not {value!r}.")
    hidden = sliceable(hidden)
    shape = tuple(hidden.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"hidden has shape {shape}. Give (examples, layers, width) or (examples, width).")
    n_rows, n_layers, width = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    numbers = list(range(n_layers)) if layers is None else parse_layers(layers)
    if len(numbers) != n_layers or numbers != sorted(numbers):
        raise InputError(f"layers must be {n_layers} rising numbers from 0 up, one for each layer of hidden.")
    columns = _columns(meta, n_rows)
    notes = _take_target(columns, task, target)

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
        name, model, states, *_tables(name, model, columns, vectors), labels.meaning(label_means), notes
    )
    writer = DatasetWriter(storage, new, replace)
    unwritten, damaged = writer.pending_blocks()
    with BlockWriter(writer.array) as blocks:
        for number in unwritten + damaged:
            blocks.write(number, block(number * BLOCK_ROWS), overwrite=number in damaged)
    writer.commit()


def _row_hashes(rows: Floats) -> list[str]:
    return [hashlib.sha256(row).hexdigest()[:16] for row in rows]


def _columns(meta: Any, n_rows: int) -> dict[str, list[Any]]:
    columns = {name: tables.plain(values) for name, values in named_columns(meta, "meta").items()}
    for name, values in columns.items():
        if not isinstance(values, list) or len(values) != n_rows:
            raise InputError(f"meta[{name!r}] must have one value for each of the {n_rows} rows of hidden.")
    return columns


def _take_target(columns: dict[str, list[Any]], task: str, target: str | Sequence[str]) -> dict[str, Any]:
    """Leaves binary labels, or none, in `label`. Returns what the dataset's record says of any other target."""
    if task not in get_args(Task):
        raise InputError(f"task= takes {listing(get_args(Task))}, not {task!r}.")
    if isinstance(target, str):
        target = [target] if target in columns else [name.strip() for name in target.split(",")]
    for name in target or ["label"]:
        if name not in columns:
            raise InputError(
                f"meta needs a `{name}` column. Give a dict of columns, a list of dicts, or a table. "
                "target= names another column to predict."
            )
    if len(target) != 1 and (task != "number" or not target):
        raise InputError("target= names one column, or several with task='number'.")
    if target[0] != "label" and "label" in columns and "label" not in target:
        raise InputError(
            "meta has a `label`, so that is the default target. Drop it, or give target= to a question."
        )
    first, fields = columns[target[0]], []
    if task == "binary":
        columns["label"] = labels.binary(
            first, f"meta[{target[0]!r}]", "Or pass task='classes' or task='number'."
        )
        return {}
    for name in target:
        for message in survey(columns[name], task, f"meta[{name!r}]")[1]:
            warnings.warn(message, FeatureStoreWarning, stacklevel=4)
        fields.append(tables.free_field_name(name, columns.keys() - {name}))
        columns[fields[-1]] = columns[name]
    columns["label"] = [None] * len(first)
    return {"target": DefaultTarget(task=task, fields=fields)}


def _ids(columns: dict[str, list[Any]], name: str) -> list[str] | None:
    if name not in columns:
        return None
    ids = [labels.identifier(value) for value in columns.pop(name)]
    if None in ids:
        raise InputError(f"meta[{name!r}] is empty in row {ids.index(None)}. Fill it in, or leave it out.")
    return [value for value in ids if value is not None]


def _tables(
    name: str, model: str, columns: dict[str, list[Any]], vectors: list[str]
) -> tuple[pa.Table, pa.Table]:
    n_rows = len(vectors)
    chain_ids, groups = _ids(columns, "chain_id"), _ids(columns, "group_id")
    if not groups and "group" in columns:
        warnings.warn(
            "meta['group'] is kept as a field, and does not decide the folds. If its rows belong together, name "
            "it group_id.",
            FeatureStoreWarning,
            stacklevel=4,
        )
    elif not (groups or chain_ids):
        warnings.warn(
            "meta has no group_id or chain_id, so only identical vectors are kept in one fold. Related rows "
            "may leak between train and test: give a group_id.",
            FeatureStoreWarning,
            stacklevel=4,
        )
    groups = groups or chain_ids or vectors
    chain_ids = chain_ids or [str(row) for row in range(n_rows)]
    texts = [None if text is None else str(text) for text in columns.pop("text", [None] * n_rows)]
    for key in _WHOLE:  # Arrow would round these down without a word
        if odd := [value for value in columns.get(key, ()) if isinstance(value, float) and value % 1]:
            raise InputError(f"meta[{key!r}] takes whole numbers, not {odd[0]}. Round or rename the column.")
    examples = {
        "dataset": name,
        "model": model,
        "row": range(n_rows),
        "chain_id": chain_ids,
        "group_id": groups,
        "label": columns.pop("label"),
        "text_hash": [None if text is None else text_hash(text) for text in texts],
        **{key: columns.pop(key) for key in _COPIED if key in columns},
    }
    rest = {key: values for key, values in columns.items() if key not in _DERIVED}

    def extra(row: int) -> str:
        fields = {key: values[row] for key, values in rest.items()}
        nested = fields.get("extra")  # as in another selection's meta
        if isinstance(nested, str) and nested.startswith("{"):
            with suppress(ValueError):
                nested = json.loads(nested)
        if isinstance(nested, dict):
            fields = {**nested, **{key: value for key, value in fields.items() if key != "extra"}}
        return tables.extra_json(fields)

    chain_texts = dict(zip(chain_ids, texts, strict=True))
    if any(chain_texts[chain] != text for chain, text in zip(chain_ids, texts, strict=True)):
        warnings.warn(
            "Rows of one chain_id have different texts, and the `chains` table keeps only the last. "
            "Give each row's own text another column name.",
            FeatureStoreWarning,
            stacklevel=4,
        )
    given = list(chain_texts.values())
    chains = {"dataset": name, "model": model, "chain_id": list(chain_texts), "text": given, "prompt": given}
    try:
        examples["extra"] = [extra(row) for row in range(n_rows)]
        return (
            tables.conform(examples, tables.EXAMPLES, n_rows),
            tables.conform(chains, tables.CHAINS, len(given)),
        )
    except (pa.ArrowException, ValueError, OverflowError) as error:
        raise InputError(
            f"meta has a value of the wrong type: {error}. step, token_index, char_start and char_end are "
            "whole numbers; position, format and token are text."
        ) from error
