"""The containers that people keep states in, as arrays."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.errors import InputError
from featurestore.storage.states import Floats
from featurestore.utils.column_names import LABEL, normal, usual_column

_METADATA_NAME = re.compile(r"group|id|row|step|token_index|(is|has)_.+|.+_id")


def sliceable(hidden: Any) -> Any:
    """`hidden` with a `shape`, a `dtype` and rows to slice. What has them stays unread, as it may be on disk."""
    if hasattr(hidden, "tocsr"):  # a SciPy sparse array, of which only this form can be sliced
        return hidden.tocsr() if hidden.ndim == 2 else hidden.toarray()
    if hasattr(hidden, "to_dense"):  # a torch tensor, perhaps sparse
        return hidden.to_dense()
    if hasattr(hidden, "columns"):
        return _table(hidden)
    if hasattr(hidden, "iloc") or isinstance(hidden, pa.Array | pa.ChunkedArray):
        return _column(hidden)
    if not (hasattr(hidden, "shape") and hasattr(hidden, "dtype")):
        return floats(hidden)
    return floats(hidden) if _holds_arrays(hidden) else hidden


def floats(values: Any) -> Floats:
    """Values in memory, as float32."""
    if hasattr(values, "detach"):  # a torch tensor, perhaps bfloat16 or on a GPU
        values = values.detach().cpu()
        values = values.resolve_conj() if values.is_complex() else values.float()
    elif hasattr(values, "toarray"):
        values = values.toarray()
    elif _holds_arrays(values):
        return _stack([floats(item) for item in values], axis=0)
    if np.ma.is_masked(values):
        raise InputError("hidden has masked values. Fill them in, or leave their rows out.")
    try:
        array = np.asarray(values)
        if array.dtype.kind in "cmM":
            raise TypeError(f"it holds {array.dtype}")
        with np.errstate(over="ignore"):  # refused as infinite when written
            return np.asarray(array, dtype=np.float32, order="C")
    except (TypeError, ValueError) as error:
        raise InputError(f"hidden must be an array of real numbers: {error}.") from error


def _holds_arrays(values: Any) -> bool:
    """Whether this is a list or an object array of vectors, not of numbers."""
    is_objects = isinstance(values, np.ndarray) and values.dtype == object and values.ndim > 0
    if not (is_objects or isinstance(values, list | tuple)) or not len(values):
        return False
    first = values.flat[0] if is_objects else values[0]
    return hasattr(first, "__len__") and not isinstance(first, str | bytes)


def _stack(parts: list[Any], axis: int) -> Any:
    if odd := [part.shape for part in parts if part.shape != parts[0].shape]:
        raise InputError(
            f"The {'columns' if axis else 'rows'} of hidden differ in shape: {parts[0].shape} and {odd[0]}. "
            "Give one vector of the same width for each example and layer."
        )
    return np.stack(parts, axis=axis)


def _column(column: Any) -> Any:
    """(examples,) for a column of numbers, and (examples, …) for one of vectors or tensors."""
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column, pa.FixedShapeTensorArray) and len(column) and not column.null_count:
        return column.to_numpy_ndarray()
    values = np.asarray(column)
    return values if values.dtype.kind == "f" else floats(values)


def _table(table: Any) -> Any:
    """A column of numbers is one unit of the width, and a column of vectors is one layer."""
    if hasattr(table, "iloc"):
        named = list(table.items())
    else:
        table = pa.table(table) if hasattr(table, "__arrow_c_stream__") else pa.table({})
        named = list(zip(table.column_names, table.columns, strict=True))
    if not named:
        raise InputError("hidden has no columns that can be read. Give an array, or a pandas or Arrow table.")
    columns = []
    for name, column in named:
        if _METADATA_NAME.fullmatch(normal(str(name))) or usual_column([str(name)], LABEL):
            raise InputError(f"hidden has a column `{name}`, which a probe would read. Move it to meta.")
        try:
            columns.append(_column(column))
        except InputError as error:
            raise InputError(f"Column {name!r}: {error} Keep only the states in hidden.") from error
    return columns[0] if len(columns) == 1 and columns[0].ndim > 1 else _stack(columns, axis=1)


def require_one_order(parts: list[Any]) -> None:
    """Refuse pandas objects that would be matched otherwise by their index than by position."""
    indexes = [part.index for part in parts if hasattr(part, "iloc")]
    if any(not index.equals(indexes[0]) and set(index) == set(indexes[0]) for index in indexes[1:]):
        raise InputError(
            "The pandas indexes hold the same rows in different orders. To match rows by index, use .loc[index]. "
            "To match them by position, use .reset_index(drop=True)."
        )


def named_columns(table: Any, what: str) -> dict[str, Any]:
    """The columns of a dict of columns, a list of dicts, or a pandas or Arrow table. Anything else has none."""
    if isinstance(table, Sequence) and all(isinstance(row, Mapping) for row in table):
        keys = dict.fromkeys(key for row in table for key in row)
        table = {key: [row.get(key) for row in table] for key in keys}
    if isinstance(table, pa.Table | pa.RecordBatch):
        named = list(zip(table.column_names, table.columns, strict=True))
    else:
        named = list(table.items()) if hasattr(table, "items") else []
    columns = {}
    for key, values in named:
        if str(key) in columns:
            raise InputError(f"{what} has two columns named {str(key)!r}. Rename or drop one.")
        columns[str(key)] = values
    return columns
