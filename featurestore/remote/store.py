"""A store behind `featurestore serve`."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn

import featurestore
from featurestore.errors import FeatureStoreError
from featurestore.history import records
from featurestore.history.listing import as_table
from featurestore.options import takes
from featurestore.remote.connection import Connection, exception_of
from featurestore.store_options import HistoryOptions, SelectOptions
from featurestore.utils.column_names import Names
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import progress

if TYPE_CHECKING:
    import pyarrow as pa

_POLL_SECONDS = 1
_QUIET_SECONDS = 5  # a shorter job shows no progress


class RemoteStore:
    """A store on a server, from `open`. It has the calls of `Store` that only read, and queries run on the server."""

    def __init__(self, location: str, token: str | None = None) -> None:
        self.location = location.rstrip("/")
        self.connection = Connection(self.location, token)
        self.datasets()  # a wrong address or token is told now

    def __repr__(self) -> str:
        names = ", ".join(sorted({item["dataset"] for item in self.datasets()}))
        return f"<RemoteStore {self.location}: {names or 'empty'}>"

    def datasets(self) -> list[dict[str, Any]]:
        response = self.connection.request("GET", "datasets")
        with suppress(ValueError):
            if isinstance(listed := response.json(), list):
                return listed
        raise self.connection.not_a_server("no list of datasets")

    def show(self, name: str, *, model: str | None = None) -> dict[str, Any]:
        return self.connection.request("GET", "show", name=name, model=model).json()

    def history_rows(self, asked: HistoryOptions) -> list[dict[str, Any]]:
        return self.connection.request("GET", "history", **asked.model_dump(mode="json")).json()

    @takes(HistoryOptions)
    def history(self, **options: Any) -> pa.Table:
        return as_table(self.history_rows(HistoryOptions.of(options)))

    def answer(self, id: str) -> dict[str, Any]:
        return self.connection.request("GET", f"history/{records.checked_id(id)}").json()

    def sql(self, query: str) -> pa.Table:
        return self.connection.table("sql", q=query)

    @takes(SelectOptions)
    def select(self, slice: Names = None, **options: Any) -> featurestore.Selection:
        from featurestore.remote.selection import RemoteSelection

        asked = dict(SelectOptions.of({"slice": slice, **options}))
        asked["layers"] = asked["layers"] and format_layers(asked["layers"])
        return RemoteSelection(self.connection, self.connection.table("examples", **asked))

    @property
    def probes(self) -> featurestore.Probes:
        from featurestore.remote.probes import RemoteProbes

        return RemoteProbes(self.connection)

    def _needs_files(self, *_: Any, **__: Any) -> NoReturn:
        self.connection.needs_files()

    add = relabel = remove = gc = verify = copy_to = _needs_files

    def run_job(self, operation: str, query: dict[str, Any]) -> dict[str, Any]:
        """An operation's result as JSON. An interrupt cancels it on the server."""
        body = {"operation": operation, "query": query}
        job = self.connection.request("POST", "jobs", body, wait=_POLL_SECONDS).json()
        try:
            job = self._follow(job)
        except KeyboardInterrupt:
            with suppress(FeatureStoreError):
                self.connection.request("DELETE", f"jobs/{job['id']}")
            raise
        if job["state"] == "cancelled":
            raise FeatureStoreError("The query was cancelled on the server. Ask again.")
        if job["state"] == "failed":
            raise exception_of(job["problem"])
        return job["result"]

    def _follow(self, job: dict[str, Any]) -> dict[str, Any]:
        began, advance, shown = time.monotonic(), None, 0
        with ExitStack() as stack:
            while job["state"] in ("queued", "running"):
                job = self.connection.request("GET", f"jobs/{job['id']}", wait=_POLL_SECONDS).json()
                if advance is None and job["total"] and time.monotonic() - began > _QUIET_SECONDS:
                    advance = stack.enter_context(progress(job["operation"], 100, "%"))
                if advance is not None and (percent := 100 * job["done"] // job["total"]) > shown:
                    advance(percent - shown)
                    shown = percent
        return job


def connection_of(store: RemoteStore) -> Connection:
    return store.connection
