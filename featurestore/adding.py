"""`store.add`: states that were made elsewhere."""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore import labels
from featurestore.dataset import check_name
from featurestore.disk import tables
from featurestore.disk.states import BLOCK_ROWS, Floats
from featurestore.disk.storage import Storage
from featurestore.disk.writing import DatasetWriter, NewDataset, states_record
from featurestore.errors import FeatureStoreWarning, InputError
from featurestore.util import parse_layers, text_hash, versions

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
    weights_id: str | None,
    site: str,
    replace: bool,
) -> None:
    check_name(name)
    for option, value in (("model", model), ("label_means", label_means), ("site", site)):
        if not isinstance(value, str) or not value.strip():
            raise InputError(f"{option}= takes some text, not {value!r}.")
    if not hasattr(hidden, "shape"):
        hidden = _floats(hidden)
    shape = tuple(hidden.shape)
    if len(shape) not in (2, 3) or 0 in shape:
        raise InputError(f"hidden has shape {shape}. Give (examples, layers, width) or (examples, width).")
    n_rows, n_layers, width = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    numbers = list(range(n_layers)) if layers is None else parse_layers(layers)
    if len(numbers) != n_layers or numbers != sorted(numbers):
        raise InputError(f"layers must be {n_layers} rising numbers from 0 up, one for each layer of hidden.")
    columns = _columns(meta, n_rows)

    def block(start: int) -> Floats:
        return _floats(hidden[start : start + BLOCK_ROWS]).reshape(-1, n_layers, width)

    vectors = [
        hashlib.sha256(row).hexdigest()[:16] for start in range(0, n_rows, BLOCK_ROWS) for row in block(start)
    ]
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
        name, model, states, *_tables(name, model, columns, vectors), labels.meaning(label_means), {}
    )
    writer = DatasetWriter(storage, new, replace)
    unwritten, damaged = writer.pending_blocks()
    try:
        for number in unwritten + damaged:
            writer.array.write_block(number, block(number * BLOCK_ROWS), overwrite=number in damaged)
    except InputError:
        writer.discard()
        raise
    writer.commit()


def _floats(values: Any) -> Floats:
    if hasattr(values, "detach"):  # a torch tensor, perhaps bfloat16 or on a GPU
        values = values.detach().cpu().float()
    try:
        if np.iscomplexobj(values):
            raise TypeError("it is complex")
        with np.errstate(over="ignore"):  # refused as infinite when written
            return np.ascontiguousarray(np.asarray(values), dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise InputError(f"hidden must be an array of real numbers: {error}.") from error


def _columns(meta: Any, n_rows: int) -> dict[str, list[Any]]:
    if isinstance(meta, pa.Table):
        meta = meta.to_pydict()
    elif isinstance(meta, Sequence) and all(isinstance(row, Mapping) for row in meta):
        meta = {key: [row.get(key) for row in meta] for key in dict.fromkeys(k for row in meta for k in row)}
    if not hasattr(meta, "items") or "label" not in meta:
        raise InputError("meta needs a `label` column. Give a dict of columns, a list of dicts, or a table.")
    columns = {str(name): tables.plain(values) for name, values in meta.items()}
    for name, values in columns.items():
        if not isinstance(values, list) or len(values) != n_rows:
            raise InputError(f"meta[{name!r}] must have one value for each of the {n_rows} rows of hidden.")
    return columns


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
    if not (groups or chain_ids):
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
        "label": labels.binary(columns.pop("label"), "meta['label']"),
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
