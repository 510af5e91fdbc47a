"""`catalog.duckdb`: derived from a commit, rebuilt whenever it does not match, and only ever read."""

import json
import os
import re
import shutil
import threading
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import duckdb

from featurestore.errors import InputError
from featurestore.storage import commits
from featurestore.storage.commits import Commit
from featurestore.storage.datasets import Fields, datasets_of, fields_of
from featurestore.storage.objects import Folder, Storage, flush
from featurestore.utils.hashing import digest
from featurestore.utils.machine import cache_dir

OFFLINE: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_DATASET_COLUMNS = """dataset VARCHAR, model VARCHAR, weights_id VARCHAR, dtype VARCHAR, site VARCHAR,
    read VARCHAR, template VARCHAR, chat BOOLEAN, fingerprint VARCHAR, n_examples BIGINT, n_positive BIGINT,
    n_negative BIGINT, n_chains BIGINT, layers INTEGER[], last_layer INTEGER, width INTEGER,
    label_means VARCHAR, created VARCHAR, zarr_path VARCHAR"""
# The old storage version lets DuckDB 1.x open the file too. New rows make it rewrite the last row group.
_SETTINGS = "STORAGE_VERSION 'v1.0.0', ROW_GROUP_SIZE 16384"


TABLES = ("examples", "chains", "datasets")
# A row's place in its chain, of the table `e`, counted from 1 at the end.
FROM_END = (
    "row_number() OVER (PARTITION BY e.chain_id "
    "ORDER BY e.token_index DESC NULLS LAST, e.step DESC NULLS LAST, e.row DESC)"
)
NO_COLUMN = re.compile(r'(?:Referenced column|does not have a column named) "(.*?)"')

Connection = duckdb.DuckDBPyConnection
Relation = duckdb.DuckDBPyRelation
T = TypeVar("T")


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def typed_columns(fields: Fields) -> str:
    """What follows `SELECT e.*` to give each field a column, where `e` is the table `examples`."""
    paths = {name: "/" + name.replace("~", "~0").replace("/", "~1") for name, kind in fields.items() if kind}
    return "".join(
        f", TRY_CAST(e.extra ->> {literal(path)} AS {fields[name]}) AS {quoted(name)}"
        for name, path in paths.items()
    )


def _build(storage: Storage, commit: Commit, scratch: Path, path: Path, earlier: Path | None) -> Path:
    """Write a commit's catalog to `path`. If `earlier` is missing, damaged or replaced, it goes without."""
    try:
        _write(storage, commit, scratch, earlier)
        os.replace(scratch, path)
        return path
    except (duckdb.Error, ValueError, FileNotFoundError):
        if earlier is None:
            raise
    finally:
        scratch.unlink(missing_ok=True)
        Path(f"{scratch}.wal").unlink(missing_ok=True)
    return _build(storage, commit, scratch, path, None)


def _write(storage: Storage, commit: Commit, path: Path, earlier: Path | None) -> None:
    """Rows that the catalog `earlier` holds are taken from it, which spares reading every dataset's files."""
    import pyarrow as pa

    from featurestore.storage.tables import CHAINS, EXAMPLES

    live = {item.metadata_id: item for item in datasets_of(commit)}
    with duckdb.connect(":memory:", config=OFFLINE) as connection:
        held: set[str] = set()
        if earlier:
            connection.execute(f"ATTACH {literal(earlier)} AS earlier (READ_ONLY, TYPE duckdb)")
            held = _entries(connection, "earlier", f"rows_hash = {_rows_hash('earlier')}")  # none, if edited
        only_adds = bool(held) and held <= live.keys()
        if earlier and only_adds:
            shutil.copyfile(earlier, path)
        connection.execute(f"ATTACH {literal(path)} AS catalog ({_SETTINGS}); USE catalog; BEGIN")
        if only_adds and _entries(connection, "catalog", "true") != held:
            raise ValueError("Another writer has replaced the earlier catalog.")
        connection.execute(f"CREATE OR REPLACE TABLE datasets ({_DATASET_COLUMNS})")
        if live:
            rows = [{**item.row(), "is_held": entry in held} for entry, item in live.items()]
            connection.register("live", pa.Table.from_pylist(rows))
            connection.execute("INSERT INTO datasets BY NAME SELECT * EXCLUDE (is_held) FROM live")
        for name, schema, columns in (
            ("examples", EXAMPLES, "* REPLACE (extra::JSON AS extra)"),
            ("chains", CHAINS, "*"),
        ):
            new = [item.table(storage, name) for entry, item in live.items() if entry not in held]
            connection.register("added", pa.concat_tables(new or [schema.empty_table()]))
            connection.execute(f"CREATE TABLE IF NOT EXISTS {name} AS SELECT {columns} FROM added LIMIT 0")
            if held & live.keys() and not only_adds:
                connection.execute(
                    f"INSERT INTO {name} FROM earlier.{name} "
                    "SEMI JOIN (FROM live WHERE is_held) USING (dataset, model)"
                )
            connection.execute(f"INSERT INTO {name} SELECT {columns} FROM added")
        connection.execute(
            "CREATE SCHEMA IF NOT EXISTS internal; CREATE OR REPLACE TABLE internal.commit AS SELECT "
            f"{literal(commit.checksum)} AS checksum, {literal(json.dumps(list(live)))} AS entries, "
            f"{_rows_hash('catalog')} AS rows_hash; COMMIT; USE memory; DETACH catalog"
        )
    flush(path)


def _rows_hash(database: str) -> str:
    sums = (f"(SELECT sum(hash(*COLUMNS(*))) FROM {database}.{name})" for name in ("examples", "chains"))
    return f"concat({', '.join(sums)})"


def _entries(connection: Connection, database: str, condition: str) -> set[str]:
    """The metadata entries whose rows a catalog holds. None, unless the condition holds."""
    row = connection.execute(f"SELECT entries FROM {database}.internal.commit WHERE {condition}").fetchone()
    return set(json.loads(row[0])) if row else set()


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
    connection = duckdb.connect(":memory:", config=OFFLINE)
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


def scratch_connection() -> Connection:
    """An empty database that can reach no file."""
    connection = duckdb.connect(":memory:", config={**OFFLINE, "threads": 1})
    confine(connection)
    return connection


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


def _require_one_select(sql: str, kinds: list[duckdb.StatementType]) -> None:
    kind = duckdb.StatementType
    if kinds == [kind.SELECT]:
        return
    if {kind.MULTI, kind.CREATE} & set(kinds[:1]) and re.match(r"(?is)(?!.*\bcreate\b).*\bpivot", sql):
        # DuckDB finds the columns by creating a type.
        raise InputError(
            "A PIVOT needs its columns listed here, as in: PIVOT examples ON label IN (0, 1) "
            "USING count(*) GROUP BY dataset"
        )
    given = " and ".join(item.name for item in kinds) or "an empty query"
    raise InputError(f"The catalog is read-only. Give one SELECT on {', '.join(TABLES)}, not {given}.")


def explained(error: Exception) -> str:
    """DuckDB's message, without the name of the stage that failed."""
    return "The SQL failed. " + re.sub(r"^[A-Za-z ]+ Error: ", "", str(error))


def _run(
    connection: Connection, sql: str, fetch: Callable[[Relation], T], watch: bool, columns: str = ""
) -> T:
    """`columns` are added to `examples`, for this statement alone."""
    with connection.cursor() as cursor:
        _require_one_select(sql, [statement.type for statement in cursor.extract_statements(sql)])
        if columns:
            cursor.execute(f"CREATE TEMP VIEW examples AS SELECT e.*{columns} FROM catalog.main.examples e")
        cursor.execute("USE catalog; BEGIN TRANSACTION READ ONLY")
        return _watched(cursor, lambda: fetch(cursor.sql(sql))) if watch else fetch(cursor.sql(sql))


def run(
    connection: Connection,
    sql: str,
    fetch: Callable[[Relation], T],
    fields: Callable[[], Fields] = dict,
    watch: bool = False,
) -> T:
    """Run one statement that cannot write. Its type is only a first check: a SELECT can hold a DELETE.

    `examples` has the `fields` as columns only if the statement needs one. So they never change what `*` or an
    alias means in a statement that does not.
    """
    known: Fields = {}
    try:
        with suppress(duckdb.BinderException):
            return _run(connection, sql, fetch, watch)
        known = fields()
        return _run(connection, sql, fetch, watch, typed_columns(known))
    except (duckdb.IOException, duckdb.FatalException, duckdb.OutOfMemoryException):
        raise
    except (duckdb.Error, TypeError, UnicodeError) as error:
        missing = NO_COLUMN.search(str(error))
        for name, kind in known.items():
            if missing and name.lower() == missing[1].lower() and kind is None:
                value = f"extra ->> {literal(name)}"
                raise InputError(
                    f"The field {name!r} differs in type or spelling between datasets, so it is no column. Write "
                    f"({value}) for its text, or TRY_CAST({value} AS DOUBLE) for a number."
                ) from None
        raise InputError(explained(error)) from None


class Catalog:
    """The catalog of one commit: in the store where that can be written, else in the user's cache."""

    def __init__(self, storage: Storage, commit: Commit) -> None:
        self._storage, self._commit = storage, commit
        self._lock = threading.RLock()
        self._connection: Connection | None = None

    def fields(self) -> Fields:
        return fields_of(datasets_of(self._commit))

    @_interruptible()
    def query(self, sql: str, fetch: Callable[[Relation], T]) -> T:
        watch = threading.current_thread() is threading.main_thread()  # the only one that gets signals
        try:
            try:
                return run(self._connect(), sql, fetch, self.fields, watch)
            except (duckdb.IOException, duckdb.FatalException):  # a damaged block, found only when read
                return run(self._connect(rebuild=True), sql, fetch, self.fields, watch)
        except duckdb.Error as error:
            raise InputError(explained(error)) from None

    def _connect(self, rebuild: bool = False) -> Connection:
        with self._lock:
            while self._connection is None or rebuild:
                self._connection = attach(self.path(rebuild), self._commit.checksum)
                rebuild = False
                if self._connection is not None:
                    confine(self._connection)
            return self._connection

    @_interruptible()
    def path(self, rebuild: bool = False) -> Path:
        """A file that held this commit's catalog just now. A writer may replace it at any time."""
        with self._lock:
            storage = self._storage
            if isinstance(storage, Folder):
                path = storage.root / commits.CATALOG
                if not rebuild and self._matches(path):
                    return path
                if self._is_latest():
                    with suppress(OSError, duckdb.Error):  # read-only or full: use the cache
                        _build(storage, self._commit, storage.scratch(), path, None if rebuild else path)
                        if self._is_latest():
                            return path
                        # This may have overwritten the catalog of a commit made meanwhile.
                        Catalog(storage, commits.latest(storage)).path()
            folder = cache_dir(f"catalogs/{digest(storage.url)}")
            path = folder / f"{self._commit.number:08d}-{self._commit.checksum}.duckdb"
            if not rebuild and self._matches(path):
                return path
            cached = sorted(folder.glob("*.duckdb"))
            for old in cached[:-2]:
                old.unlink(missing_ok=True)
            try:
                return _build(
                    storage,
                    self._commit,
                    folder / f"{uuid.uuid4().hex}.tmp",
                    path,
                    cached[-1] if cached and not rebuild else None,
                )
            except duckdb.Error as error:  # a full disk is an IO, a transaction or a fatal error
                raise OSError("The catalog cannot be written to the store or the cache folder") from error

    def _is_latest(self) -> bool:
        return commits.newest_number(self._storage) == self._commit.number

    def _matches(self, path: Path) -> bool:
        connection = attach(path, self._commit.checksum) if path.is_file() else None
        if connection is not None:
            connection.close()
        return connection is not None
