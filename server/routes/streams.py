"""Selections as `.npy` and Arrow streams, a batch at a time."""

from __future__ import annotations

import io
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping

import anyio
import numpy as np
import pyarrow as pa
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from featurestore.remote.connection import BATCH_BYTES
from featurestore.selection import LocalSelection
from featurestore.storage.states import BLOCK_ROWS, Floats, Rows
from server.web.problems import busy

JSON, BYTES = "application/json", "application/octet-stream"
_PIECE_BYTES = 1 << 20
_STALLED_SECONDS = 60


def attachment(name: str) -> dict[str, str]:
    """The header that makes a browser, and /docs, save the bytes as they are."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _batches(selection: LocalSelection, places: Rows, layers: list[int]) -> Iterator[tuple[Rows, Floats]]:
    size = max(1, BATCH_BYTES // (4 * len(layers) * selection.width))
    if len(places) > size > BLOCK_ROWS:
        size -= size % BLOCK_ROWS
    for start in range(0, len(places), size):
        yield places[start : start + size], selection.read_layers(places[start : start + size], layers)


def _pieces(data: memoryview) -> Iterator[bytes]:
    return (bytes(data[at : at + _PIECE_BYTES]) for at in range(0, len(data), _PIECE_BYTES))


def npy(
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


def arrow(schema: pa.Schema, tables: Iterable[pa.Table]) -> Iterator[bytes]:
    pending = schema.serialize().to_pybytes()
    for table in tables:
        yield pending
        pending = b""
        for batch in table.to_batches():
            yield from _pieces(memoryview(batch.serialize()))
    yield pending + b"\xff\xff\xff\xff\0\0\0\0"  # the end of the stream


def arrow_states(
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

    return arrow(schema, tables())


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
