"""Arrow's columns as rows of plain values, from a Parquet file or from memory."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from featurestore.errors import InputError
from ingest.readers import limits
from ingest.readers.cells import without_filled_nulls
from ingest.readers.table import Table

BATCH_ROWS = 128  # few, because a value that Parquet stores once may be long and in every row


def read_parquet(file: IO[bytes], table: Table) -> str:
    """Fill `table`, and say how the file was understood."""
    table.place = "row"
    try:
        parquet = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        limits.check_rows(parquet.metadata.num_rows, table.title)
        batches = parquet.iter_batches(BATCH_ROWS, use_threads=False)
        table.load(enumerate(arrow_records(parquet.schema_arrow.names, batches, table), 1))
    except (pa.ArrowException, OSError, UnicodeError, OverflowError) as error:
        raise InputError(
            f"{table.title} cannot be read as Parquet ({error}). Save or download it again."
        ) from None
    return "Parquet"


def arrow_records(
    header: list[str], batches: Iterable[Any], table: Table, *, json_columns: bool = False
) -> Iterator[dict[str, Any]]:
    """A whole column of Arrow's JSON type stays text, which a layout can parse, unless `json_columns`."""
    keys = table.distinct(header)
    for batch in batches:
        for row in zip(*(arrow_values(column, json_columns) for column in batch.columns), strict=True):
            yield dict(zip(keys, row, strict=True))


def arrow_values(column: Any, json_column: bool = False) -> list[Any]:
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
