"""Tables held in Python, known by their methods so that pandas and datasets need not be imported."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import pyarrow as pa

from featurestore.errors import InputError, listing
from ingest.readers import limits
from ingest.readers.table import Table

_ACCEPTED = "Pass a path, a list of dicts, a dict of columns, a pandas or Arrow table, or a Dataset."


def read_memory(data: Any) -> Table:
    table = Table()
    if isinstance(data, Sized):
        limits.check_rows(len(data), table.title)
    table.load(enumerate(_records(data, table), 1))
    return table


def _records(data: Any, table: Table) -> Iterable[Any]:
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    if isinstance(data, pa.RecordBatch):
        data = pa.Table.from_batches([data])
    if isinstance(data, pa.Table):
        return arrow_records(data.column_names, data.to_batches(4096), table)
    if hasattr(data, "itertuples"):  # pandas
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(named) if named else data
        keys = table.distinct(map(str, data.columns))
        return (dict(zip(keys, row, strict=True)) for row in data.itertuples(index=False, name=None))
    if isinstance(data, Mapping):
        if any(hasattr(value, "features") for value in data.values()):
            raise InputError(f"The data has the splits {listing(data)}. Pass one of them.")
        return column_records(data, table)
    if hasattr(data, "features") and hasattr(data, "to_list"):  # Dataset
        for column, feature in data.features.items():
            if classes := getattr(feature, "names", None):
                numbered = listing(f"{number} is {name!r}" for number, name in enumerate(classes))
                table.notes.append(f"In {column!r}, {numbered}.")
        return data.to_list()
    if isinstance(data, Iterable) and not isinstance(data, bytes) and not hasattr(data, "read"):
        return ({"text": item} if isinstance(item, str) else item for item in data)
    raise InputError(f"The data is of type {type(data).__name__}, which cannot be read. {_ACCEPTED}")


def arrow_records(header: list[str], batches: Iterable[Any], table: Table) -> Iterator[dict[str, Any]]:
    keys = table.distinct(header)
    for batch in batches:
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            yield dict(zip(keys, row, strict=True))


def column_records(columns: Mapping[Any, Any], table: Table) -> Iterator[dict[str, Any]]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Sized):
            raise InputError(f"The data is a dict, but {name!r} in it is not a list of values. {_ACCEPTED}")
        limits.check_rows(len(column), table.title)
    if len({len(column) for column in columns.values()}) > 1:
        lengths = listing(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"{table.title} has columns of different lengths: {lengths}. Make them equal.")
    lists = [column.to_pylist() if hasattr(column, "to_pylist") else column for column in columns.values()]
    return (dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True))
