"""A store behind `featurestore serve`."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Any, NoReturn

from featurestore.errors import FeatureStoreError, InputError, LimitError
from featurestore.progress import progress
from featurestore.remote_http import Connection, exception_of
from featurestore.slices import check_label
from featurestore.util import format_layers, parse_layers

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.selection import Layers, Selection

_POLL_SECONDS = 1
_QUIET_SECONDS = 5  # a shorter job shows no progress


class RemoteStore:
    """Reads as a `Store` does, and `analyses` sends its questions to the server. Get one from `open`."""

    def __init__(self, location: str, token: str | None = None) -> None:
        self.location = location.rstrip("/")
        self._connection = Connection(self.location, token)
        self.datasets()  # a wrong address or token is told now

    def __repr__(self) -> str:
        names = ", ".join(sorted({item["dataset"] for item in self.datasets()}))
        return f"<RemoteStore {self.location}: {names or 'empty'}>"

    def datasets(self) -> list[dict[str, Any]]:
        """Each dataset's row of the `datasets` table, with its `slices` and whether it has a logit `lens`."""
        response = self._connection.request("GET", "datasets")
        with suppress(ValueError):
            if isinstance(found := response.json(), list):
                return found
        raise self._connection.not_a_server("no list of datasets")

    def sql(self, query: str) -> pa.Table:
        """Run one SELECT on the tables `examples`, `chains` and `datasets`. A cut result is an error."""
        return self._table("sql", q=query)

    def select(
        self,
        name: str | None = None,
        *,
        dataset: str | None = None,
        model: str | None = None,
        label: int | None = None,
        where: str | None = None,
        layers: Layers = None,
    ) -> Selection:
        """The rows of a slice such as `final` or `cot_chains:step2`, narrowed by the other arguments."""
        from featurestore.remote_selection import RemoteSelection

        check_label(label)
        examples = self._table(
            "examples",
            slice=name,
            dataset=dataset,
            model=model,
            label=None if label is None else int(label),
            where=where,
            layers=None if layers is None else format_layers(parse_layers(layers)),
        )
        return RemoteSelection(self._connection, examples)

    def _table(self, path: str, **parameters: Any) -> pa.Table:
        import pyarrow as pa

        from featurestore.remote_protocol import TRUNCATED

        response = self._connection.request("GET", path, format="arrow", **parameters)
        if TRUNCATED in response.headers:
            raise LimitError(response.headers[TRUNCATED])
        return pa.ipc.open_stream(response.content).read_all()

    def _ask(self, name: str, params: dict[str, Any]) -> dict[str, Any]:
        """An operation's result as JSON. It runs as a job, which an interrupt cancels."""
        body = {"operation": name, "query": params}
        job = self._connection.request("POST", "jobs", body, wait=_POLL_SECONDS).json()
        try:
            job = self._follow(job)
        except KeyboardInterrupt:
            with suppress(FeatureStoreError):
                self._connection.request("DELETE", f"jobs/{job['id']}")
            raise
        if job["state"] == "cancelled":
            raise FeatureStoreError("The question was cancelled on the server. Ask again.")
        if job["state"] == "failed":
            raise exception_of(job["problem"])
        return dict(job["result"])

    def _follow(self, job: dict[str, Any]) -> dict[str, Any]:
        began, advance, shown = time.monotonic(), None, 0
        with ExitStack() as stack:
            while job["state"] in ("queued", "running"):
                job = self._connection.request("GET", f"jobs/{job['id']}", wait=_POLL_SECONDS).json()
                if advance is None and job["total"] and time.monotonic() - began > _QUIET_SECONDS:
                    advance = stack.enter_context(progress(job["operation"], 100, "%"))
                if advance is not None and (percent := 100 * job["done"] // job["total"]) > shown:
                    advance(percent - shown)
                    shown = percent
        return job

    def _needs_files(self, what: str) -> NoReturn:
        raise InputError(
            f"{self.location} is a server, and `{what}` needs the store's files. Open its folder or s3://…."
        )

    def add(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("add")

    def remove(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("remove")

    def gc(self, *_: Any, **__: Any) -> NoReturn:
        """A server is read-only."""
        self._needs_files("gc")

    def verify(self, *_: Any, **__: Any) -> NoReturn:
        """Only where the files are."""
        self._needs_files("verify")

    def copy_to(self, *_: Any, **__: Any) -> NoReturn:
        """Only where the files are."""
        self._needs_files("copy_to")

    @property
    def probes(self) -> NoReturn:
        """Only where the files are."""
        self._needs_files("probes")
