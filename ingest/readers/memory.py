"""Tables held in Python, known by their methods so that pandas and datasets need not be imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from featurestore.errors import InputError, listing
from ingest.readers.arrow import BATCH_ROWS, arrow_records, arrow_values
from ingest.readers.cells import without_filled_nulls
from ingest.readers.table import Table

_ACCEPTED = "Pass a path, a list of dicts, a dict of columns, a pandas or Arrow table, or a Dataset."


def read_memory(data: Any, table: Table) -> None:
    """Fill `table` from a list of dicts, a dict of columns, a pandas, Polars or Arrow table, or a Dataset."""
    table.load(enumerate(_records(data, table), 1))


def _records(data: Any, table: Table) -> Iterable[Any]:
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return arrow_records(data.column_names, pa.table(data).to_batches(BATCH_ROWS), table)
    if hasattr(data, "itertuples"):  # pandas
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(named) if named else data
        keys = table.distinct(map(str, data.columns))
        rows = data.itertuples(index=False, name=None)
        return (dict(zip(keys, map(_pandas_cell, row), strict=True)) for row in rows)
    if isinstance(data, Mapping):
        if any(hasattr(value, "features") for value in data.values()):
            raise InputError(f"The data has the splits {listing(data)}. Pass one of them.")
        return column_records(data, table)
    if hasattr(data, "features") and hasattr(data, "to_list"):  # Dataset
        for column, feature in data.features.items():
            if classes := getattr(feature, "names", None):
                numbered = listing(f"{number} is {name!r}" for number, name in enumerate(classes))
                table.notes.append(f"In {column!r}, {numbered}.")
        batches = data.with_format("arrow").iter(BATCH_ROWS)
        return arrow_records(data.column_names, batches, table, json_columns=True)
    if hasattr(data, "features"):  # IterableDataset
        return map(without_filled_nulls, data)
    if isinstance(data, Iterable) and not isinstance(data, bytes) and not hasattr(data, "read"):
        return ({"text": item} if isinstance(item, str) else item for item in data)
    raise InputError(f"The data is of type {type(data).__name__}, which cannot be read. {_ACCEPTED}")


def _pandas_cell(value: Any) -> Any:
    """A list that came from Arrow is an array in pandas."""
    return without_filled_nulls(value) if isinstance(value, np.ndarray) and value.dtype == object else value


def column_records(columns: Mapping[Any, Any], table: Table) -> Iterator[dict[str, Any]]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Sized):
            raise InputError(f"The data is a dict, but {name!r} in it is not a list of values. {_ACCEPTED}")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = listing(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"{table.title} has columns of different lengths: {lengths}. Make them equal.")
    lists = [arrow_values(column) if hasattr(column, "to_pylist") else column for column in columns.values()]
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
