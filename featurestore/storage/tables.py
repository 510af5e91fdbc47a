"""Columns of `examples.parquet` and `chains.parquet`, and the summary of them that a commit carries."""

import json
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

EXAMPLES = pa.schema(
    [
        ("dataset", pa.string()),
        ("model", pa.string()),
        ("row", pa.int64()),
        ("chain_id", pa.string()),
        ("group_id", pa.string()),
        ("step", pa.int32()),
        ("position", pa.string()),
        ("format", pa.string()),
        ("label", pa.int32()),
        ("token", pa.string()),
        ("token_index", pa.int32()),
        ("token_start", pa.int32()),
        ("char_start", pa.int32()),
        ("char_end", pa.int32()),
        ("text_hash", pa.string()),
        ("extra", pa.string()),
    ]
)
CHAINS = pa.schema(
    [
        ("dataset", pa.string()),
        ("model", pa.string()),
        ("chain_id", pa.string()),
        ("text", pa.string()),
        ("prompt", pa.string()),
        ("n_tokens", pa.int32()),
        ("tokens_hash", pa.string()),
    ]
)


# What SQL on a dataset's rows means by these names, whatever fields `extra` has.
RESERVED = frozenset({*EXAMPLES.names, "text", "prompt"})
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(?P<fraction>\.[0-9]+)?")


def free_field_name(name: str, taken: Collection[str]) -> str:
    """A name under which SQL sees a target in `extra`: its own where that is free."""
    name = "target" if name.lower() in RESERVED or not name.isprintable() else name
    while name.lower() in {other.lower() for other in taken}:
        name += "_"
    return name


def conform(columns: Mapping[str, Any], schema: pa.Schema, n_rows: int) -> pa.Table:
    """A table of this schema. A string stands for a constant column, and a missing one is null."""

    def column(field: pa.Field) -> pa.Array:
        values = columns.get(field.name)
        if values is None or isinstance(values, str):
            return pa.repeat(pa.scalar(values, field.type), n_rows)
        return pa.array(values, field.type)

    return pa.table([column(field) for field in schema], schema=schema)


def plain(value: Any) -> Any:
    """A value as JSON can hold it: NaN becomes null, and what JSON has no type for becomes text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    elif isinstance(value, pa.ChunkedArray):
        value = value.to_pylist()
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    return value if value is None or isinstance(value, str | int | float) else str(value)


def extra_json(fields: Mapping[str, Any]) -> str:
    return json.dumps(plain(fields), ensure_ascii=False) if fields else "{}"


def summarise(examples: pa.Table) -> dict[str, Any]:
    """Label counts for the whole and for each slice, and the SQL type of each `extra` field."""
    slices: dict[str, dict[str, dict[str, int]]] = {}
    for column in ("position", "step", "format"):
        counts = examples.group_by(column, use_threads=False).aggregate(
            [([], "count_all"), ("label", "count"), ("label", "sum")]
        )
        slices[column] = {
            str(row[column]): _counts(row["count_all"], row["label_count"], row["label_sum"] or 0)
            for row in counts.to_pylist()
            if row[column] is not None
        }
    labels = examples["label"].drop_null().to_numpy()
    return {
        "counts": _counts(len(examples), len(labels), int(labels.sum())),
        "slices": slices,
        "extra_types": extra_types(examples["extra"].unique().to_pylist()),
    }


def _counts(total: int, labelled: int, positive: int) -> dict[str, int]:
    return {"n_examples": total, "n_positive": positive, "n_negative": labelled - positive}


def extra_types(documents: list[str]) -> dict[str, str]:
    """The SQL type of each field."""
    seen: dict[str, set[str]] = {}
    for document in documents:
        for name, value in json.loads(document).items():
            kinds = seen.setdefault(name, set())
            if value is not None and value != "":
                kinds.add(_sql_type(value))
    numeric = {"BIGINT", "DOUBLE"}
    return {
        name: next(iter(kinds)) if len(kinds) == 1 else "DOUBLE" if kinds == numeric else "VARCHAR"
        for name, kinds in seen.items()
    }


def _sql_type(value: Any) -> str:
    """CSV cells are kept as written, so `12` counts as a number here, and `007` and `1e3` do not."""
    if isinstance(value, str):
        if number := _PLAIN_NUMBER.fullmatch(value):
            return "DOUBLE" if number["fraction"] else "BIGINT"
        return "VARCHAR"
    if isinstance(value, bool):
        return "BOOLEAN"
    if isinstance(value, int):
        return "BIGINT" if abs(value) < 2**63 else "VARCHAR"
    return "DOUBLE" if isinstance(value, float) else "JSON"


def to_parquet(table: pa.Table) -> bytes:
    pq.write_table(table, sink := pa.BufferOutputStream(), compression="zstd")
    return sink.getvalue().to_pybytes()
