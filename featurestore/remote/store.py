"""A store behind `featurestore serve`, with its selections and saved probes."""

import io
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.errors import FeatureStoreError, InputError, LimitError
from featurestore.history import records
from featurestore.history.records import as_table
from featurestore.options import HistoryOptions, SelectOptions, takes
from featurestore.probes.collection import Probes
from featurestore.probes.saved_probe import SavedProbe, from_bytes
from featurestore.remote.connection import BATCH_BYTES, Connection, exception_of
from featurestore.selection import TEXT_COLUMNS, Selection
from featurestore.storage.states import BLOCK_ROWS, Floats, Rows
from featurestore.utils.column_names import Names
from featurestore.utils.layer_lists import format_layers
from featurestore.utils.progress import progress

_MOST_ROWS = 8 * BLOCK_ROWS  # scattered, they still fit in a URL
_POLL_SECONDS = 1
_QUIET_SECONDS = 5  # a shorter job shows no progress


def _needs_files(*_: Any, **__: Any) -> NoReturn:
    raise InputError("The store is a server, and this needs the store's files. Open its folder or s3://….")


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
        """As `Store.datasets`."""
        response = self.connection.request("GET", "datasets")
        with suppress(ValueError):
            if isinstance(listed := response.json(), list):
                return listed
        raise self.connection.not_a_server("no list of datasets")

    def show(self, name: str, *, model: str | None = None) -> dict[str, Any]:
        """As `Store.show`."""
        return self.connection.request("GET", "show", name=name, model=model).json()

    def history_rows(self, options: HistoryOptions) -> list[dict[str, Any]]:
        return self.connection.request("GET", "history", **options.model_dump(mode="json")).json()

    @takes(HistoryOptions)
    def history(self, **options: Any) -> pa.Table:
        """As `Store.history`."""
        return as_table(self.history_rows(HistoryOptions.of(options)))

    def answer(self, id: str) -> dict[str, Any]:
        """As `Store.answer`."""
        return self.connection.request("GET", f"history/{records.checked_id(id)}").json()

    def sql(self, query: str) -> pa.Table:
        """As `Store.sql`, within the server's limits."""
        return self.connection.table("sql", q=query)

    @takes(SelectOptions)
    def select(self, slice: Names = None, **options: Any) -> Selection:
        """As `Store.select`. States are fetched when they are read."""
        parameters = dict(SelectOptions.of({"slice": slice, **options}))
        parameters["layers"] = parameters["layers"] and format_layers(parameters["layers"])
        return RemoteSelection(self.connection, self.connection.table("examples", **parameters))

    @property
    def probes(self) -> Probes:
        """As `Store.probes`, without `add` and `remove`."""
        return RemoteProbes(self.connection)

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


class RemoteSelection(Selection):
    """States are fetched by row number and dataset version, so they match `meta` or the read is refused."""

    def __init__(self, connection: Connection, examples: pa.Table) -> None:
        about = json.loads(examples.schema.metadata[b"selection"])
        self.meta = examples.replace_schema_metadata(None)
        self.layers, self.width = about["layers"], about["width"]
        self._connection = connection
        self._datasets: list[list[str]] = about["datasets"]
        self._rows = self.meta["row"].to_numpy()
        self._part = np.zeros(len(self.meta), dtype=np.int64)
        for part, (name, model, _) in enumerate(self._datasets):
            is_in_part = pc.and_(pc.equal(self.meta["dataset"], name), pc.equal(self.meta["model"], model))
            self._part[is_in_part.to_numpy()] = part

    def read_layers(self, places: Rows, layers: list[int]) -> Floats:
        out = np.empty((len(places), len(layers), self.width), dtype=np.float32)
        if not out.size:
            return out
        distinct = list(dict.fromkeys(layers))
        if len(distinct) < len(layers):
            return self.read_layers(places, distinct)[:, [distinct.index(layer) for layer in layers]]
        # Each request is one of the server's batches, so any fault is told before its answer begins.
        vectors = max(1, BATCH_BYTES // (4 * self.width))
        n_rows = min(len(places), _MOST_ROWS, vectors)
        n_layers = vectors // n_rows
        for part in np.unique(self._part[places]):
            in_part = np.flatnonzero(self._part[places] == part)
            in_part = in_part[np.argsort(self._rows[places[in_part]], kind="stable")]
            for start in range(0, len(in_part), n_rows):
                targets = in_part[start : start + n_rows]
                rows, order = np.unique(self._rows[places[targets]], return_inverse=True)
                for first in range(0, len(layers), n_layers):
                    states = self._fetch(part, rows, layers[first : first + n_layers])
                    out[targets, first : first + n_layers] = (
                        states if len(rows) == len(order) else states[order]
                    )
        return out

    def texts(self, places: Rows) -> pa.Table:
        part = self._part[places]
        if len(places) <= _MOST_ROWS and (part == part[0]).all():
            try:
                rows = self._naming(part[0], self._rows[places])
                return (
                    self._connection.table("examples", text=True, **rows)
                    .select(TEXT_COLUMNS)
                    .replace_schema_metadata()
                )
            except LimitError:  # more text than the server sends at once
                if len(places) == 1:
                    raise
        return pa.concat_tables(map(self.texts, np.array_split(places, 2)))

    def _naming(self, part: int, rows: Rows) -> dict[str, str]:
        dataset, model, version = self._datasets[part]
        return {"dataset": dataset, "model": model, "version": version, "rows": format_layers(rows.tolist())}

    def _fetch(self, part: int, rows: Rows, layers: list[int]) -> Floats:
        parameters = self._naming(part, rows) | {"layers": format_layers(layers)}
        return np.load(io.BytesIO(self._connection.request("GET", "activations", **parameters).content))


class RemoteProbes(Probes):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __iter__(self) -> Iterator[str]:
        return iter([item["name"] for item in self._connection.request("GET", "probes").json()])

    def __getitem__(self, name: str) -> SavedProbe:
        return from_bytes(self._connection.request("GET", "probe", name=name, format="safetensors").content)

    add = remove = _needs_files
