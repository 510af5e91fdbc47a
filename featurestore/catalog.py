"""`catalog.duckdb`: derived from a commit, rebuilt whenever it does not match, and only ever read."""

from __future__ import annotations

import os
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import duckdb

from featurestore.disk.storage import Folder, flush
from featurestore.errors import InputError
from featurestore.util import cache_dir, digest

if TYPE_CHECKING:
    from featurestore.snapshot import Snapshot

FILE = "catalog.duckdb"
TABLES = ("examples", "chains", "datasets")
_OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_DATASET_COLUMNS = """dataset VARCHAR, model VARCHAR, weights_id VARCHAR, dtype VARCHAR, site VARCHAR,
    read VARCHAR, template VARCHAR, chat BOOLEAN, fingerprint VARCHAR, n_examples BIGINT, n_positive BIGINT,
    n_negative BIGINT, n_chains BIGINT, layers INTEGER[], last_layer INTEGER, width INTEGER,
    label_means VARCHAR, created VARCHAR, zarr_path VARCHAR"""

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation
T = TypeVar("T")


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@contextmanager
def _interruptible() -> Iterator[None]:
    """DuckDB turns Ctrl-C into a RuntimeError. This turns it back."""
    try:
        yield
    except RuntimeError as error:
        if "interrupted" in str(error):
            raise KeyboardInterrupt from None
        raise


def attach(path: Path, checksum: str) -> Connection | None:
    """A connection to the catalog of this commit, or None if the file is anything else.

    `duckdb.connect(path)` would keep serving a file that has since been replaced, hence the ATTACH.
    """
    connection = duckdb.connect(":memory:", config=_OFFLINE)
    with suppress(duckdb.Error, UnicodeDecodeError):
        connection.execute(f"ATTACH {literal(path)} AS catalog (READ_ONLY, TYPE duckdb)")
        if connection.execute("SELECT checksum FROM catalog.internal.commit").fetchall() == [(checksum,)]:
            return connection
    connection.close()
    return None


def confine(connection: Connection) -> None:
    for setting in (
        "temp_directory = ''",
        "enable_external_access = false",
        "disabled_filesystems = 'LocalFileSystem'",
        "lock_configuration = true",
    ):
        connection.execute(f"SET {setting}")


def _watched(cursor: Connection, work: Callable[[], T]) -> T:
    """Do the work in another thread, because DuckDB does not notice Ctrl-C during a long query."""
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        try:
            return result.result()
        finally:
            while not result.done():
                cursor.interrupt()
                wait([result], timeout=0.05)


def run(connection: Connection, sql: str, fetch: Callable[[Relation], T], watch: bool = False) -> T:
    """Run one statement that cannot write. Its type is only a first check: a SELECT can hold a DELETE."""
    cursor = connection.cursor()
    try:
        statements = cursor.extract_statements(sql)
        if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
            raise InputError(f"The catalog is read-only: give one SELECT on {', '.join(TABLES)}.")
        cursor.execute("USE catalog; BEGIN TRANSACTION READ ONLY")
        return _watched(cursor, lambda: fetch(cursor.sql(sql))) if watch else fetch(cursor.sql(sql))
    except (duckdb.IOException, duckdb.FatalException, duckdb.OutOfMemoryException):
        raise
    except (duckdb.Error, TypeError, UnicodeError) as error:
        raise InputError(f"The SQL failed. {error}") from None
    finally:
        cursor.close()


def build(snapshot: Snapshot, path: Path) -> None:
    import pyarrow as pa

    from featurestore.disk.tables import CHAINS, EXAMPLES

    with duckdb.connect(":memory:", config=_OFFLINE) as connection:
        # The old storage version lets DuckDB 1.x open the file too.
        connection.execute(f"ATTACH {literal(path)} AS catalog (STORAGE_VERSION 'v1.0.0'); USE catalog")
        connection.execute("BEGIN")
        for name, schema, read, columns in (
            ("examples", EXAMPLES, snapshot.examples, "* REPLACE (extra::JSON AS extra)"),
            ("chains", CHAINS, snapshot.chains, "*"),
        ):
            connection.register(
                "source", pa.concat_tables([schema.empty_table(), *map(read, snapshot.datasets)])
            )
            connection.execute(f"CREATE TABLE {name} AS SELECT {columns} FROM source")
        connection.execute(f"CREATE TABLE datasets ({_DATASET_COLUMNS})")
        if snapshot.datasets:
            connection.register("source", pa.Table.from_pylist([item.row() for item in snapshot.datasets]))
            connection.execute("INSERT INTO datasets BY NAME SELECT * FROM source")
        connection.unregister("source")
        connection.execute("CREATE SCHEMA internal")
        connection.execute(f"CREATE TABLE internal.commit AS SELECT {literal(snapshot.checksum)} AS checksum")
        connection.execute("COMMIT; USE memory; DETACH catalog")
    flush(path)


class Catalog:
    """The catalog of one snapshot: in the store where that can be written, else in the user's cache."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._lock = threading.RLock()
        self._connection: Connection | None = None

    @_interruptible()
    def query(self, sql: str, fetch: Callable[[Relation], T]) -> T:
        watch = threading.current_thread() is threading.main_thread()  # the only one that gets signals
        try:
            try:
                return run(self._connect(), sql, fetch, watch)
            except (duckdb.IOException, duckdb.FatalException):  # a damaged block, found only when read
                return run(self._connect(rebuild=True), sql, fetch, watch)
        except duckdb.Error as error:
            raise InputError(f"The SQL failed. {error}") from None

    def _connect(self, rebuild: bool = False) -> Connection:
        with self._lock:
            while self._connection is None or rebuild:
                self._connection = attach(self.path(rebuild), self._snapshot.checksum)
                rebuild = False
                if self._connection is not None:
                    confine(self._connection)
            return self._connection

    @_interruptible()
    def path(self, rebuild: bool = False) -> Path:
        """A file that held this snapshot's catalog just now. A writer may replace it at any time."""
        with self._lock:
            storage = self._snapshot.storage
            if isinstance(storage, Folder):
                path = storage.root / FILE
                if not rebuild and self._matches(path):
                    return path
                if self._snapshot.is_latest():
                    with suppress(OSError, duckdb.Error):  # read-only or full: use the cache
                        self._build(storage.scratch(), path)
                        if self._snapshot.is_latest():
                            return path
                        # This may have overwritten the catalog of a commit made meanwhile.
                        self._snapshot.newest().catalog.path()
            folder = cache_dir(f"catalogs/{digest(storage.url)}")
            path = folder / f"{self._snapshot.commit.number:08d}-{self._snapshot.checksum}.duckdb"
            if not rebuild and self._matches(path):
                return path
            for old in sorted(folder.glob("*.duckdb"))[:-2]:
                old.unlink(missing_ok=True)
            try:
                return self._build(folder / f"{uuid.uuid4().hex}.tmp", path)
            except duckdb.Error as error:  # a full disk is an IO, a transaction or a fatal error
                raise OSError("The catalog cannot be written to the store or the cache folder") from error

    def _matches(self, path: Path) -> bool:
        connection = attach(path, self._snapshot.checksum) if path.is_file() else None
        if connection is not None:
            connection.close()
        return connection is not None

    def _build(self, scratch: Path, path: Path) -> Path:
        try:
            build(self._snapshot, scratch)
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)
            Path(f"{scratch}.wal").unlink(missing_ok=True)
        return path
