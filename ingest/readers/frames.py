"""Parquet files, and tables held in Python. Those are known by their methods, so that pandas is not imported."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import InputError, listing
from featurestore.writing.label_table import holds_states
from ingest.readers.cells import without_filled_nulls
from ingest.readers.table import Table

_BATCH_ROWS = 128  # few, because a value that Parquet stores once may be long and in every row
_ACCEPTED = "Pass a path, a list of dicts, a dict of columns, a pandas or Arrow table, or a Dataset."


def memory_records(data: Any, table: Table) -> Iterable[Any]:
    """Return the records of a list of dicts, a dict of columns, a pandas, Polars or Arrow table, or a Dataset."""
    if hasattr(data, "to_arrow"):  # Polars
        data = data.to_arrow()
    if isinstance(data, pa.Table | pa.RecordBatch):
        return table.keyed(data.column_names, _arrow_rows(pa.table(data).to_batches(_BATCH_ROWS)))
    if hasattr(data, "itertuples"):  # pandas, in which a list that came from Arrow is an array of objects
        named = [name for name in data.index.names if name is not None and name not in data.columns]
        data = data.reset_index(named) if named else data
        rows = (
            [without_filled_nulls(cell) if getattr(cell, "dtype", None) == "O" else cell for cell in row]
            for row in data.itertuples(index=False, name=None)
        )
        return table.keyed(data.columns, rows)
    if isinstance(data, Mapping):
        if any(hasattr(value, "features") for value in data.values()):
            raise InputError(f"The data has the splits {listing(data)}. Pass one of them.")
        return column_records(data, table)
    if hasattr(data, "features") and hasattr(data, "to_list"):  # Dataset
        for column, feature in data.features.items():
            if classes := getattr(feature, "names", None):
                numbered = listing(f"{number} is {name!r}" for number, name in enumerate(classes))
                table.notes.append(f"In {column!r}, {numbered}.")
        return table.keyed(data.column_names, _arrow_rows(data.with_format("arrow").iter(_BATCH_ROWS), True))
    if hasattr(data, "features"):  # IterableDataset
        return map(without_filled_nulls, data)
    if isinstance(data, Iterable) and not isinstance(data, bytes) and not hasattr(data, "read"):
        return ({"text": item} if isinstance(item, str) else item for item in data)
    raise InputError(f"The data is of type {type(data).__name__}, which cannot be read. {_ACCEPTED}")


def column_records(columns: Mapping[Any, Any], table: Table) -> Iterator[Any]:
    """Return the records of a dict of columns."""
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not isinstance(column, Sized):
            raise InputError(f"The data is a dict, but {name!r} in it is not a list of values. {_ACCEPTED}")
    if len({len(column) for column in columns.values()}) > 1:
        lengths = listing(f"{name} has {len(column)}" for name, column in columns.items())
        raise InputError(f"{table.title} has columns of different lengths: {lengths}. Make them equal.")
    lists = [_arrow_values(column) if hasattr(column, "to_pylist") else column for column in columns.values()]
    return table.keyed(columns, zip(*lists, strict=True))


def read_parquet(file: IO[bytes], table: Table) -> str:
    """Fill `table`, and say how the file was understood. An export's states, which may be gigabytes, are left out."""
    table.place = "row"
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        schema = parquet.schema_arrow
        names = [
            each.name for each in schema if not (holds_states(each.name) and pa.types.is_nested(each.type))
        ]
        wanted = names if len(names) < len(schema) else None  # by name, a repeated one cannot be asked for
        batches = parquet.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False)
        table.load(enumerate(table.keyed(names, _arrow_rows(batches)), 1))
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{table.title} cannot be read as Parquet ({error}). Save or download it again."
        ) from None
    return "Parquet"


def _arrow_rows(batches: Iterable[Any], parse_columns: bool = False) -> Iterator[tuple[Any, ...]]:
    for batch in batches:
        yield from zip(*(_arrow_values(column, parse_columns) for column in batch.columns), strict=True)


def _arrow_values(column: Any, parse_column: bool = False) -> list[Any]:
    """A whole column of Arrow's JSON type stays text, which a layout can parse, unless `parse_column`."""
    values: list[Any] = column.to_pylist()
    if "struct<" in str(column.type):
        values = without_filled_nulls(values)
    if "arrow.json" in str(column.type) and (parse_column or pa.types.is_nested(column.type)):
        values = [_json_parsed(value, column.type) for value in values]
    return values


def _json_parsed(value: Any, kind: Any) -> Any:
    """`datasets` holds objects of unlike shapes, such as messages and tools' arguments, as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    if isinstance(value, dict) and pa.types.is_struct(kind):
        return {key: _json_parsed(item, kind.field(key).type) for key, item in value.items()}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_json_parsed(item, kind.value_type) for item in value]
    return value
