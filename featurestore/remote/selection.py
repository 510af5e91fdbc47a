"""A selection whose states are on a server."""

from __future__ import annotations

import io
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.errors import LimitError
from featurestore.remote.connection import Connection
from featurestore.remote.protocol import BATCH_BYTES, format_places
from featurestore.selection import TEXT_COLUMNS, Selection
from featurestore.storage.states import BLOCK_ROWS, Floats, Rows
from featurestore.utils.layer_lists import format_layers

_MOST_ROWS = 8 * BLOCK_ROWS  # scattered, they still fit in a URL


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
        return {"dataset": dataset, "model": model, "version": version, "rows": format_places(rows)}

    def _fetch(self, part: int, rows: Rows, layers: list[int]) -> Floats:
        asked = self._naming(part, rows) | {"layers": format_layers(layers)}
        return np.load(io.BytesIO(self._connection.request("GET", "activations", **asked).content))
