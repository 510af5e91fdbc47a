"""Writing `catalog.duckdb`, with as much as can be taken from an earlier one."""

from __future__ import annotations

import json
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb

from featurestore.storage.commits import Commit
from featurestore.storage.datasets import Dataset, datasets_of
from featurestore.storage.objects import Storage, flush

OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_DATASET_COLUMNS = """dataset VARCHAR, model VARCHAR, weights_id VARCHAR, dtype VARCHAR, site VARCHAR,
    read VARCHAR, template VARCHAR, chat BOOLEAN, fingerprint VARCHAR, n_examples BIGINT, n_positive BIGINT,
    n_negative BIGINT, n_chains BIGINT, layers INTEGER[], last_layer INTEGER, width INTEGER,
    label_means VARCHAR, created VARCHAR, zarr_path VARCHAR"""
_MANY = (
    16  # datasets, from which on new rows go at the end of the earlier file, and not in the order of names
)
# The old storage version lets DuckDB 1.x open the file too. New rows make it rewrite the last row group.
_SETTINGS = "STORAGE_VERSION 'v1.0.0', ROW_GROUP_SIZE 16384"

Connection = duckdb.DuckDBPyConnection


class _Rows(NamedTuple):
    """Where a dataset lies in each table of a catalog."""

    examples: range
    chains: range


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def build(storage: Storage, commit: Commit, path: Path, earlier: Path | None = None) -> None:
    """Rows that the catalog `earlier` holds are taken from it, which spares reading every dataset's files."""
    datasets = datasets_of(commit)
    if earlier:
        with suppress(duckdb.Error, ValueError, FileNotFoundError):  # it is damaged or edited
            return _write(storage, datasets, commit.checksum, path, earlier)
        for left in (path, Path(f"{path}.wal")):
            left.unlink(missing_ok=True)
    _write(storage, datasets, commit.checksum, path, None)


def _write(
    storage: Storage, datasets: list[Dataset], checksum: str, path: Path, earlier: Path | None
) -> None:
    import pyarrow as pa

    from featurestore.storage.tables import CHAINS, EXAMPLES

    with duckdb.connect(":memory:", config=OFFLINE) as connection:
        held: dict[str, _Rows] = {}
        if earlier:
            connection.execute(f"ATTACH {literal(earlier)} AS earlier (READ_ONLY, TYPE duckdb)")
            held = _held(connection, "earlier", f"rows_hash = {_rows_hash('earlier')}")
        live = {item.metadata_id: item for item in datasets}
        kept = []
        if earlier and len(held) >= _MANY and held.keys() <= live.keys():
            shutil.copyfile(earlier, path)
            kept = [live.pop(entry) for entry in held]
        connection.execute(f"ATTACH {literal(path)} AS catalog ({_SETTINGS}); USE catalog; BEGIN")
        if kept and _held(connection, "catalog", "true") != held:
            raise ValueError("Another writer has replaced the earlier catalog.")
        for name, schema, columns in (
            ("examples", EXAMPLES, "* REPLACE (extra::JSON AS extra)"),
            ("chains", CHAINS, "*"),
        ):
            connection.register("source", schema.empty_table())
            connection.execute(f"CREATE TABLE IF NOT EXISTS {name} AS SELECT {columns} FROM source")
            for run in _runs(list(live.values()), held):
                if run[0].metadata_id in held:
                    first, last = (getattr(held[item.metadata_id], name) for item in (run[0], run[-1]))
                    rows = f"FROM earlier.{name} WHERE rowid >= {first.start} AND rowid < {last.stop}"
                else:
                    connection.register("source", pa.concat_tables(item.table(storage, name) for item in run))
                    rows = f"SELECT {columns} FROM source"
                connection.execute(f"INSERT INTO {name} {rows}")
        connection.execute(f"CREATE OR REPLACE TABLE datasets ({_DATASET_COLUMNS})")
        if datasets:
            connection.register("source", pa.Table.from_pylist([item.row() for item in datasets]))
            connection.execute("INSERT INTO datasets BY NAME SELECT * FROM source")
        connection.execute("CREATE SCHEMA IF NOT EXISTS internal; COMMIT; BEGIN")  # rows get their ids
        parts = [
            (item.metadata_id, item.states.n_rows, item.metadata.n_chains) for item in (*kept, *live.values())
        ]
        connection.execute(
            f"CREATE OR REPLACE TABLE internal.commit AS SELECT {literal(checksum)} AS checksum, "
            f"{literal(json.dumps(parts))} AS parts, {_rows_hash('catalog')} AS rows_hash"
        )
        connection.execute("COMMIT; USE memory; DETACH catalog")
    flush(path)


def _rows_hash(database: str) -> str:
    sums = (f"(SELECT sum(hash(rowid, *COLUMNS(*))) FROM {database}.{name})" for name in _Rows._fields)
    return f"concat({', '.join(sums)})"


def _held(connection: Connection, database: str, condition: str) -> dict[str, _Rows]:
    """The rows of each metadata entry, in the catalog's order. Nothing, unless the condition holds."""
    records = connection.execute(f"SELECT parts FROM {database}.internal.commit WHERE {condition}").fetchall()
    held, last = {}, _Rows(range(0), range(0))
    for entry, *counts in json.loads(records[0][0]) if records else ():
        last = held[entry] = _Rows(
            *(range(span.stop, span.stop + n) for span, n in zip(last, counts, strict=True))
        )
    return held


def _runs(datasets: list[Dataset], held: dict[str, _Rows]) -> list[list[Dataset]]:
    """Neighbours that are all new, or that were also neighbours in the earlier catalog."""
    runs: list[list[Dataset]] = []
    end: int | None = -1
    for item in datasets:
        rows = held.get(item.metadata_id)
        if (rows.examples.start if rows else None) != end:
            runs.append([])
        runs[-1].append(item)
        end = rows.examples.stop if rows else None
    return runs
