"""`/examples` and `/activations`: selections as JSON, `.npy` and Arrow, a batch at a time."""

import hashlib
import io
import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import anyio
import numpy as np
import pyarrow as pa
from fastapi import APIRouter, Response
from pydantic import Field
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from featurestore.catalog.slices import choose_layers
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError
from featurestore.options import SelectOptions
from featurestore.remote.connection import ARROW, BATCH_BYTES, parse_places
from featurestore.selection import LocalSelection, select
from featurestore.storage.datasets import Dataset
from featurestore.storage.states import BLOCK_ROWS, Floats, Rows
from featurestore.utils.hashing import digest
from featurestore.utils.layer_lists import format_layers
from server.routes.service import Service
from server.web.guards import busy
from server.web.routing import BYTES, JSON, attachment, route
from server.web.schemas import ExamplesPage, Problem

_PIECE_BYTES = 1 << 20
_STALLED_SECONDS = 60


def _batches(selection: LocalSelection, places: Rows, layers: list[int]) -> Iterator[tuple[Rows, Floats]]:
    size = max(1, BATCH_BYTES // (4 * len(layers) * selection.width))
    if len(places) > size > BLOCK_ROWS:
        size -= size % BLOCK_ROWS
    for start in range(0, len(places), size):
        yield places[start : start + size], selection.read_layers(places[start : start + size], layers)


def _pieces(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES))


def _npy(
    selection: LocalSelection, places: Rows, layers: list[int], shape: tuple[int, ...]
) -> tuple[int, Iterator[bytes]]:
    """The file's size, and its content. Nothing is yielded until the first batch has been read."""
    head = io.BytesIO()
    fields = {"descr": "<f4", "fortran_order": False, "shape": (len(places), *shape)}
    np.lib.format.write_array_header_1_0(head, fields)

    def content(pending: bytes) -> Iterator[bytes]:
        for _, states in _batches(selection, places, layers):
            yield pending
            pending = b""
            yield from _pieces(states.astype("<f4", copy=False).reshape(-1).view(np.uint8).data)
        yield pending

    return head.tell() + 4 * len(places) * len(layers) * selection.width, content(head.getvalue())


def _arrow(schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[bytes]:
    pending = schema.serialize().to_pybytes()
    for table in tables:
        yield pending
        pending = b""
        for batch in table.to_batches():
            yield from _pieces(memoryview(batch.serialize()))
    yield pending + b"\xff\xff\xff\xff\0\0\0\0"  # the end of the stream


def _arrow_states(
    selection: LocalSelection,
    places: Rows,
    layers: list[int],
    shape: tuple[int, ...],
    about: Mapping[str, str],
) -> Iterator[bytes]:
    """`meta`'s columns, and `hidden`, a tensor of this shape for each row."""
    kind = pa.fixed_shape_tensor(pa.float32(), shape)
    schema = selection.meta.schema.append(pa.field("hidden", kind)).with_metadata(dict(about))

    def tables() -> Iterator[pa.Table]:
        for part, states in _batches(selection, places, layers):
            flat = pa.FixedSizeListArray.from_arrays(states.reshape(-1), states[0].size)
            yield selection.meta.take(part).append_column(
                "hidden", pa.ExtensionArray.from_storage(kind, flat)
            )

    return _arrow(schema, tables())


class Download(StreamingResponse):
    """Holds one of a few slots until it ends. Its first batch is read here, while an error can still be told."""

    def __init__(
        self, content: Iterator[bytes], slots: threading.Semaphore, headers: Mapping[str, str], kind: str
    ) -> None:
        if not slots.acquire(blocking=False):
            raise busy("downloads")
        try:
            first = next(content)
        except BaseException:
            slots.release()
            raise
        self._slots = slots
        super().__init__(itertools.chain([first], content), headers=headers, media_type=kind)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            with anyio.fail_after(_STALLED_SECONDS):
                await send(message)

        try:
            await super().__call__(scope, receive, send_in_time)
        finally:
            self._slots.release()
            del self.body_iterator  # and with it the batch, without waiting for the garbage collector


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


def _select(snapshot: Snapshot, options: RowsQuery) -> tuple[LocalSelection, Rows, str]:
    """The selection, the places in it that were asked for, and its version."""
    filters = options.model_dump(include={"dataset", "model", "label", "where"})
    layers = None if options.layers is None else tuple(options.layers)
    make = _recent if options.where is None else _versioned
    selection, version = make(snapshot, options.slice, layers=layers, **filters)
    if options.version not in (None, version):
        raise ConflictError("These rows have been replaced since they were selected. Select them again.")
    places = np.arange(len(selection)) if options.rows is None else parse_places(options.rows, len(selection))
    return selection, places, version


@route(routes, "/examples", {200: {"content": {ARROW: {}}}, **_CHANGED}, response_model=ExamplesPage)
def examples(service: Service, options: ExamplesQuery) -> Response:
    """The metadata of a slice, a page at a time."""
    selection, places, version = _select(service.store.snapshot(), options)
    limit = options.limit or (_PAGE_ROWS if options.format == "json" else len(places))
    shown = places[options.offset : options.offset + limit]
    rows = selection.meta.take(shown)
    if options.text:
        texts = selection.texts(shown, service.limits.sql_arrow_bytes)
        rows = rows.append_column("text", texts["text"]).append_column("prompt", texts["prompt"])
    about = {"version": version, "layers": selection.layers, "width": selection.width}
    if options.format == "arrow":
        wholes = [[item.name, item.model, _version([item])] for item in selection.datasets]
        schema = rows.schema.with_metadata({"selection": json.dumps({**about, "datasets": wholes})})
        parts = (rows.slice(start, _ARROW_ROWS) for start in range(0, len(rows), _ARROW_ROWS))
        return Download(_arrow(schema, parts), service.downloads, attachment("examples.arrow"), ARROW)
    end = options.offset + len(rows)
    page = {
        **about,
        "total": len(places),
        "offset": options.offset,
        "next_offset": end if end < len(places) else None,
        "fingerprints": {item.name: item.metadata.fingerprint for item in selection.datasets},
        "rows": rows.to_pylist(),
    }
    return Response(json.dumps(page), media_type=JSON)


@route(
    routes,
    "/activations",
    {200: {"content": {BYTES: {}, ARROW: {}}}, **_CHANGED},
    response_class=Response,
)
def activations(service: Service, options: ActivationsQuery) -> Response:
    """A slice's float32 states, streamed: (n, width) for `layer`, else (n, layers, width)."""
    selection, places, version = _select(service.store.snapshot(), options)
    layers = choose_layers(selection.layers, options.layer, options.layers)
    shape = (len(layers), selection.width) if options.layer is None else (selection.width,)
    headers = {
        "X-Version": version,
        "X-Layers": format_layers(layers),
        **attachment(f"activations.{options.format}"),
    }
    if options.format == "arrow":
        about = {"selection": json.dumps({"version": version, "layers": layers, "width": selection.width})}
        content = _arrow_states(selection, places, layers, shape, about)
        return Download(content, service.downloads, headers, ARROW)
    size, content = _npy(selection, places, layers, shape)
    return Download(content, service.downloads, {**headers, "Content-Length": str(size)}, BYTES)
