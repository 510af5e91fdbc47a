"""`/examples` and `/activations`."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import Field

from featurestore.catalog.slices import choose_layers
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError
from featurestore.options import SelectOptions
from featurestore.remote.connection import ARROW, parse_places
from featurestore.selection import LocalSelection, select
from featurestore.storage.datasets import Dataset
from featurestore.storage.states import Rows
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers
from server.routes import streams
from server.routes.service import Service
from server.web.routing import route
from server.web.schemas import ExamplesPage, Problem

routes = APIRouter(tags=["rows"])
_PAGE_ROWS, _MOST_PAGE_ROWS, _ARROW_ROWS = 100, 10_000, 8192
_CHANGED = {409: {"model": Problem, "description": "The rows are no longer those of `version`."}}


class RowsQuery(SelectOptions):
    rows: str | None = Field(None, description="Only these places in the selection, such as 0-255,300.")
    version: str | None = Field(None, description="From an earlier answer: refuse if the rows have changed.")


class ExamplesQuery(RowsQuery):
    offset: int = Field(0, ge=0, lt=2**62, description="Rows to skip.")
    limit: int | None = Field(
        None, ge=1, le=_MOST_PAGE_ROWS, description=f"Rows to give. Default: {_PAGE_ROWS}; in Arrow, all."
    )
    text: bool = Field(False, description="Add the text and prompt of each row's chain.")
    format: Literal["json", "arrow"] = Field("json", description="A page of JSON, or an Arrow stream.")


class ActivationsQuery(RowsQuery):
    layer: int | None = Field(None, ge=0, description="One layer, for the shape (n, width).", examples=[27])
    format: Literal["npy", "arrow"] = Field(
        "npy", description="A NumPy file, or an Arrow stream of the examples with a tensor column `hidden`."
    )


def _version(datasets: Sequence[Dataset], rows: Iterable[Rows] = ()) -> str:
    entries = [(item.states_id, item.metadata_id) for item in datasets]
    return digest(entries, [hashlib.sha256(part.tobytes()).hexdigest() for part in rows])


def _versioned(snapshot: Snapshot, name: str | None, **options: Any) -> tuple[LocalSelection, str]:
    selection = select(snapshot, name, **options)
    narrowed = any(value is not None for value in (name, options["label"], options["where"]))
    return selection, _version(selection.datasets, (rows for _, rows in selection.parts if narrowed))


# Pages and batches ask for one selection many times, and making it takes time in proportion to its datasets.
_recent = lru_cache(maxsize=4)(_versioned)


def _select(snapshot: Snapshot, asked: RowsQuery) -> tuple[LocalSelection, Rows, str]:
    """The selection, the places in it that were asked for, and its version."""
    options = asked.model_dump(include={"dataset", "model", "label", "where"})
    layers = None if asked.layers is None else tuple(asked.layers)
    make = _recent if asked.where is None else _versioned
    selection, version = make(snapshot, asked.slice, layers=layers, **options)
    if asked.version not in (None, version):
        raise ConflictError("These rows have been replaced since they were selected. Select them again.")
    places = np.arange(len(selection)) if asked.rows is None else parse_places(asked.rows, len(selection))
    return selection, places, version


@route(routes, "/examples", {200: {"content": {ARROW: {}}}, **_CHANGED}, response_model=ExamplesPage)
def examples(service: Service, asked: ExamplesQuery) -> Response:
    """The metadata of a slice, a page at a time."""
    selection, places, version = _select(service.store.snapshot(), asked)
    limit = asked.limit or (_PAGE_ROWS if asked.format == "json" else len(places))
    shown = places[asked.offset : asked.offset + limit]
    rows = selection.meta.take(shown)
    if asked.text:
        texts = selection.texts(shown, service.limits.sql_arrow_bytes)
        rows = rows.append_column("text", texts["text"]).append_column("prompt", texts["prompt"])
    about = {"version": version, "layers": selection.layers, "width": selection.width}
    if asked.format == "arrow":
        wholes = [[item.name, item.model, _version([item])] for item in selection.datasets]
        schema = rows.schema.with_metadata({"selection": json.dumps({**about, "datasets": wholes})})
        parts = (rows.slice(start, _ARROW_ROWS) for start in range(0, len(rows), _ARROW_ROWS))
        return streams.Download(
            streams.arrow(schema, parts), service.downloads, streams.attachment("examples.arrow"), ARROW
        )
    end = asked.offset + len(rows)
    page = {
        **about,
        "total": len(places),
        "offset": asked.offset,
        "next_offset": end if end < len(places) else None,
        "fingerprints": {item.name: item.metadata.fingerprint for item in selection.datasets},
        "rows": rows.to_pylist(),
    }
    return Response(json.dumps(page), media_type=streams.JSON)


@route(
    routes,
    "/activations",
    {200: {"content": {streams.BYTES: {}, ARROW: {}}}, **_CHANGED},
    response_class=Response,
)
def activations(service: Service, asked: ActivationsQuery) -> Response:
    """A slice's float32 states, streamed: (n, width) for `layer`, else (n, layers, width)."""
    selection, places, version = _select(service.store.snapshot(), asked)
    layers = choose_layers(selection.layers, asked.layer, asked.layers)
    shape = (len(layers), selection.width) if asked.layer is None else (selection.width,)
    headers = {
        "X-Version": version,
        "X-Layers": format_layers(layers),
        **streams.attachment(f"activations.{asked.format}"),
    }
    if asked.format == "arrow":
        about = {"selection": json.dumps({"version": version, "layers": layers, "width": selection.width})}
        content = streams.arrow_states(selection, places, layers, shape, about)
        return streams.Download(content, service.downloads, headers, ARROW)
    size, content = streams.npy(selection, places, layers, shape)
    return streams.Download(
        content, service.downloads, {**headers, "Content-Length": str(size)}, streams.BYTES
    )
