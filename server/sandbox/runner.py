"""Users' SQL runs in child processes, because only a process can be held to a time and a memory limit."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import CancelledError
from contextlib import suppress
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import FeatureStoreError, InputError, LimitError
from featurestore.storage.datasets import Fields, fields_of
from featurestore.utils.display import human_bytes
from server.limits import Limits
from server.web.pool import abandoned

Format = Literal["json", "text", "arrow"]
_LOAD_SECONDS = 300
_INHERITED = ("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "TZ")


class _Child:
    def __init__(self) -> None:
        self.checksum: str | None = None  # of the catalog that it holds
        self._pipe, theirs = Pipe()
        # No token or credential is passed on, and no folder in which a user's server.py could hide ours.
        folders = [folder for folder in sys.path if os.path.isabs(folder) and folder != os.getcwd()]
        package = str(Path(__file__).absolute().parents[2])  # the folder that holds `server`
        environment = {
            **{name: os.environ[name] for name in _INHERITED if name in os.environ},
            "PYTHONPATH": os.pathsep.join(folders if package in folders else [package, *folders]),
            "HOME": "/",
            "ARROW_DEFAULT_MEMORY_POOL": "system",  # the others reserve address space by the gigabyte
            "MALLOC_ARENA_MAX": "1",
            "OMP_NUM_THREADS": "1",
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "server.sandbox.child", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                start_new_session=True,
            )

    def alive(self) -> bool:
        return self._process.poll() is None

    def call(
        self, patience: float, unwanted: threading.Event | None = None, **request: Any
    ) -> tuple[dict[str, Any], bytes]:
        deadline = time.monotonic() + patience
        try:
            self._pipe.send_bytes(json.dumps(request).encode())
            while not self._pipe.poll(0.05):
                if time.monotonic() > deadline:
                    raise TimeoutError
                if unwanted and unwanted.is_set():
                    os.killpg(self._process.pid, signal.SIGUSR1)  # only the query's fork heeds it
            return json.loads(self._pipe.recv_bytes()), self._pipe.recv_bytes()
        except (EOFError, OSError) as error:
            self.kill()
            raise FeatureStoreError(
                "The server's SQL process stopped. Ask again to start a new one."
            ) from error

    def kill(self) -> None:
        if self.alive():
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # and its fork
        self._process.wait()


class Sandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._children: set[_Child] = set()
        # The child that was used last comes first, so more start only when queries overlap. There is one
        # more than /sql can occupy, for the conditions of probe queries.
        self._idle: queue.LifoQueue[_Child | None] = queue.LifoQueue()
        for _ in range(limits.workers + 1):
            self._idle.put(None)

    def table(self, snapshot: Snapshot, sql: str) -> pa.Table:
        """A whole result or an error: the store's `SqlRunner`."""
        body, cut = self.run(snapshot, sql, "arrow")
        if cut:
            raise LimitError(cut)
        return pa.ipc.open_stream(body).read_all()

    def run(self, snapshot: Snapshot, sql: str, format: Format) -> tuple[bytes, str | None]:
        """The result, and why it is not whole if a limit cut it."""
        child = self._idle.get()
        try:
            if child is None or not child.alive():
                self._children -= {child}
                child = _Child()
                self._children.add(child)
            if child.checksum != snapshot.checksum:
                self._load(child, snapshot)
            return self._query(child, sql, format, fields_of(snapshot.datasets))
        finally:
            self._idle.put(child)

    def _load(self, child: _Child, snapshot: Snapshot) -> None:
        child.checksum = None
        for rebuild in (False, False, True):  # a writer may replace the file, and it may be damaged
            reply, _ = child.call(
                _LOAD_SECONDS,
                catalog=str(snapshot.catalog.path(rebuild)),
                checksum=snapshot.checksum,
                memory=self._limits.sql_memory_bytes,
            )
            if reply["loaded"]:
                child.checksum = snapshot.checksum
                return
        raise FeatureStoreError("The catalog could not be read. Ask again, or run `featurestore verify`.")

    def _query(self, child: _Child, sql: str, format: Format, fields: Fields) -> tuple[bytes, str | None]:
        limits = self._limits
        rows, size = (
            (limits.sql_arrow_rows, limits.sql_arrow_bytes)
            if format == "arrow"
            else (limits.sql_json_rows, limits.sql_json_bytes)
        )
        seconds, memory = limits.sql_seconds, limits.sql_memory_bytes
        unwanted = abandoned.get(None)
        reply, body = child.call(
            seconds + 30,
            unwanted,
            sql=sql,
            fields=fields,
            format=format,
            rows=rows,
            size=size,
            seconds=seconds,
            memory=memory,
        )
        if unwanted and unwanted.is_set():
            raise CancelledError
        if limit := reply.get("limit"):
            most = f"{seconds:g} s" if limit == "time" else human_bytes(memory)
            raise LimitError(
                f"The SQL ran past the server's {limit} limit of {most}. Narrow it, or run it on the store's files."
            )
        if "error" in reply:
            raise InputError(reply["error"])
        return body, reply["cut"]

    def close(self) -> None:
        for child in list(self._children):
            child.kill()
