"""The process that runs users' SQL.

It holds a copy of the catalog in memory, so DuckDB knows no path to show. Each query runs in a fork, which the
kernel holds to its limits, and which takes with it whatever the query changed: some table functions do.
"""

import json
import math
import os
import resource
import signal
import sys
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from featurestore.catalog import database as catalog
from featurestore.errors import InputError
from featurestore.utils.column_names import distinct_names
from featurestore.utils.display import human_bytes

_BATCH_ROWS = 2048
_MESSAGE_CHARS = 4000


def _limit_memory(extra: int) -> None:
    """Allow this many more bytes of address space. Only Linux enforces it."""
    if sys.platform == "linux":
        most = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + extra
        with suppress(ValueError):  # a lower limit is already in force
            resource.setrlimit(resource.RLIMIT_AS, (most, most))


def _load(path: str, checksum: str, memory: int) -> catalog.Connection | None:
    connection = catalog.attach(Path(path), checksum)
    if connection is None:
        return None
    try:
        connection.execute("SET threads = 1")  # a fork would not have them
        if connection.execute("FROM duckdb_settings() WHERE name = 'async_threads'").fetchall():  # DuckDB 2
            connection.execute("SET async_threads = 0")
        connection.execute("SET temp_directory = ''; ATTACH ':memory:' AS copied")
        for table in catalog.TABLES:
            connection.execute(f"CREATE TABLE copied.{table} AS FROM catalog.main.{table}")
        connection.execute("DETACH catalog; ALTER DATABASE copied SET ALIAS TO catalog")
    except (duckdb.IOException, duckdb.FatalException):
        return None
    [(held,)] = connection.execute("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()
    connection.execute(f"SET memory_limit = '{held + memory * 3 // 4}B'; SET secret_directory = 'none'")
    catalog.confine(connection)
    catalog.run(
        connection, "FROM datasets", lambda relation: _as_json(relation, 1, 1)
    )  # imports, once for all forks
    return connection


def _cut(kept: int, rows: int, size: int) -> str:
    limit = f"{rows} rows" if kept == rows else human_bytes(size)
    return (
        f"The result was cut after {kept} rows, at the server's limit of {limit}. "
        "Aggregate it, or page through it with ORDER BY, LIMIT and OFFSET."
    )


def _as_arrow(relation: catalog.Relation, rows: int, size: int) -> tuple[bytes, str | None]:
    reader = relation.to_arrow_reader(_BATCH_ROWS)
    sink, kept, cut = pa.BufferOutputStream(), 0, None
    with pa.ipc.new_stream(sink, reader.schema) as writer:
        for batch in reader:
            part = batch.slice(0, rows - kept)
            while len(part) and sink.tell() + pa.ipc.get_record_batch_size(part) > size:
                part = part.slice(0, len(part) // 2)
            if len(part):
                writer.write_batch(part)
            kept += len(part)
            if len(part) < len(batch):
                cut = _cut(kept, rows, size)
                break
    return sink.getvalue().to_pybytes(), cut


def _finite(text: str) -> float | None:
    return number if math.isfinite(number := float(text)) else None


def _as_json(relation: catalog.Relation, rows: int, size: int, cast: str = "") -> tuple[bytes, str | None]:
    names = distinct_names(relation.columns)
    places = ", ".join(f"#{place + 1}{cast}" for place in range(len(names)))
    batches = relation.project(f"json_array({places})::VARCHAR").to_arrow_reader(_BATCH_ROWS)
    decode = json.JSONDecoder(parse_constant=lambda _: None, parse_float=_finite).decode
    lines: list[str] = []
    used, cut = 0, None
    for row in (row.as_py() for batch in batches for row in batch.column(0)):
        line = json.dumps(dict(zip(names, decode(row), strict=True)))
        used += len(line) + 1
        if len(lines) == rows or used > size:
            cut = _cut(len(lines), rows, size)
            break
        lines.append(line)
    head = {
        "columns": names,
        "types": [str(kind) for kind in relation.types],
        "truncated": cut is not None,
        "warnings": [cut] if cut else [],
    }
    return f'{json.dumps(head)[:-1]}, "rows": [{",".join(lines)}]}}'.encode(), cut


_ENCODERS: dict[str, Any] = {
    "json": _as_json,
    "text": partial(_as_json, cast="::VARCHAR"),
    "arrow": _as_arrow,
}


def _query(connection: catalog.Connection, request: dict[str, Any]) -> tuple[dict[str, Any], bytes]:
    encode = _ENCODERS[request["format"]]
    try:
        body, cut = catalog.run(
            connection,
            request["sql"],
            lambda relation: encode(relation, request["rows"], request["size"]),
            lambda: request["fields"],
        )
    except (MemoryError, duckdb.OutOfMemoryException):
        return {"limit": "memory"}, b""
    except Exception as error:
        message = str(error) if isinstance(error, InputError) else catalog.explained(error)
        if (
            "Out of Memory Error" in f"{error}{error.__context__}" or "bad_alloc" in message
        ):  # from Arrow's reader
            return {"limit": "memory"}, b""
        return {"error": message[:_MESSAGE_CHARS]}, b""
    return {"cut": cut}, body


def _query_in_fork(connection: catalog.Connection, request: dict[str, Any]) -> tuple[bytes, bytes]:
    reading, writing = Pipe(duplex=False)
    if not (fork := os.fork()):
        try:
            reading.close()
            signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # nobody wants the answer any more
            signal.setitimer(signal.ITIMER_REAL, request["seconds"])  # SIGALRM ends the process
            _limit_memory(request["memory"])
            reply, body = _query(connection, request)
            writing.send_bytes(json.dumps(reply).encode())
            writing.send_bytes(body)
        finally:
            os._exit(0)
    writing.close()
    try:
        with reading, suppress(EOFError, OSError):
            return reading.recv_bytes(), reading.recv_bytes()
    finally:
        ended_by = -os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    # Any other end is an allocation that failed where DuckDB could not recover.
    return json.dumps({"limit": "time" if ended_by == signal.SIGALRM else "memory"}).encode(), b""


def _serve(server: Connection) -> None:
    connection = None
    while True:
        request = json.loads(server.recv_bytes())
        if connection is not None and "sql" in request:
            reply = _query_in_fork(connection, request)
        else:
            connection = None  # frees the old copy first
            connection = _load(request["catalog"], request["checksum"], request["memory"])
            reply = json.dumps({"loaded": connection is not None}).encode(), b""
        for part in reply:
            server.send_bytes(part)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(int(sys.argv[1])))
