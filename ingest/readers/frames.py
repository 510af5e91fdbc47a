"""Parquet files, and tables held in Python. Those are known by their methods, so that pandas is not imported."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import InputError, listing
from ingest.readers import limits
from ingest.readers.cells import without_filled_nulls
from ingest.readers.table import Table

_BATCH_ROWS = 128  # few, because a value that Parquet stores once may be long and in every row
_ACCEPTED = "Pass a path, a list of dicts, a dict of columns, a pandas or Arrow table, or a Dataset."


def read_memory(data: Any, table: Table) -> None:
    """Fill `table` from a list of dicts, a dict of columns, a pandas, Polars or Arrow table, or a Dataset."""
    table.load(enumerate(_records(data, table), 1))


def _records(data: Any, table: Table) -> Iterable[Any]:
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return _arrow_records(data.column_names, pa.table(data).to_batches(_BATCH_ROWS), table)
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
        batches = data.with_format("arrow").iter(_BATCH_ROWS)
        return _arrow_records(data.column_names, batches, table, json_columns=True)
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
    lists = [_arrow_values(column) if hasattr(column, "to_pylist") else column for column in columns.values()]
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))


def read_parquet(file: IO[bytes], table: Table) -> str:
    """Fill `table`, and say how the file was understood."""
    table.place = "row"
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        limits.check_rows(parquet.metadata.num_rows, table.title)
        batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
        table.load(enumerate(_arrow_records(parquet.schema_arrow.names, batches, table), 1))
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{table.title} cannot be read as Parquet ({error}). Save or download it again."
        ) from None
    return "Parquet"


def _arrow_records(
    header: list[str], batches: Iterable[Any], table: Table, *, json_columns: bool = False
) -> Iterator[dict[str, Any]]:
    """A whole column of Arrow's JSON type stays text, which a layout can parse, unless `json_columns`."""
    keys = table.distinct(header)
    for batch in batches:
        for row in zip(*(_arrow_values(column, json_columns) for column in batch.columns), strict=True):
            yield dict(zip(keys, row, strict=True))


def _arrow_values(column: Any, json_column: bool = False) -> list[Any]:
    values: list[Any] = column.to_pylist()
    kind, is_nested = str(column.type), pa.types.is_nested(column.type)
    if "struct<" in kind:
        values = without_filled_nulls(values)
    if "arrow.json" in kind and (is_nested or json_column):
        values = [_json_parsed(value, column.type) for value in values]
    return values


def _json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` holds objects of unlike shapes, such as messages and tools' arguments, as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            return value
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _json_parsed(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_parsed(item, kind.value_type) for item in value]
    return value
