"""The `hidden.zarr` array, a chunk at a time.

zarr writes the metadata, so any Zarr reader opens the array. Chunks are encoded here with the same codecs,
because zarr reads a missing chunk as fill values and does not flush what it writes.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from featurestore.disk.entries import damage, entry_key
from featurestore.disk.storage import Storage
from featurestore.errors import NotFiniteError

BLOCK_ROWS = 256
GROUP = "hidden.zarr"
_LEVEL = 5

Floats = NDArray[np.float32]
Rows = NDArray[np.int64]

# Blosc's own threads share one global context; chunks are handled in parallel by the callers instead.
blosc.use_threads = False


@dataclass(frozen=True)
class StatesArray:
    storage: Storage
    entry: str
    owner: str  # for messages
    n_rows: int
    layers: tuple[int, ...]
    width: int
    block_rows: int

    @property
    def n_blocks(self) -> int:
        return -(-self.n_rows // self.block_rows)

    def rows_of(self, block: int) -> range:
        return range(block * self.block_rows, min((block + 1) * self.block_rows, self.n_rows))

    def chunk_key(self, block: int, index: int) -> str:
        return entry_key(self.entry, f"{GROUP}/hidden/c/{block}/{index}/0")

    def chunk_keys(self) -> list[str]:
        return [self.chunk_key(b, i) for b in range(self.n_blocks) for i in range(len(self.layers))]

    def metadata_files(self, attributes: dict[str, Any]) -> dict[str, bytes]:
        """Every file of the group except the chunks of `hidden`."""
        import zarr
        from zarr.codecs import BloscCodec, Crc32cCodec

        files: dict[str, Any] = {}
        group = zarr.create_group(zarr.storage.MemoryStore(files), attributes=attributes)
        group.create_array(
            "hidden",
            shape=(self.n_rows, len(self.layers), self.width),
            chunks=(self.block_rows, 1, self.width),
            dtype="float32",
            fill_value=np.nan,
            compressors=[BloscCodec(cname="lz4", clevel=_LEVEL, shuffle="shuffle"), Crc32cCodec()],
            dimension_names=("example", "layer", "width"),
        )
        layers = np.array(self.layers, dtype="int32")
        group.create_array(
            "layer", data=layers, fill_value=-1, compressors=[Crc32cCodec()], dimension_names=("layer",)
        )
        return {f"{GROUP}/{name}": content.to_bytes() for name, content in files.items()}

    def write_block(self, block: int, states: Floats, overwrite: bool = False) -> None:
        """Write (rows, layers, width). Without `overwrite`, a chunk that another writer finished stays."""
        for index, layer in enumerate(self.layers):
            chunk = np.ascontiguousarray(states[:, index], dtype="<f4")
            if not np.isfinite(chunk).all():
                row = self.rows_of(block)[int(np.argmin(np.isfinite(chunk).all(axis=1)))]
                raise NotFiniteError(
                    f"Row {row} has NaN or infinite states at layer {layer}, so nothing was stored. float16 "
                    "overflows in many models: use bfloat16 or float32, and check the weights."
                )
            if len(chunk) < self.block_rows:
                fill = np.full((self.block_rows - len(chunk), self.width), np.nan, dtype="<f4")
                chunk = np.concatenate([chunk, fill])
            packed = blosc.compress(chunk, b"lz4", _LEVEL, blosc.SHUFFLE)
            data = packed + google_crc32c.value(packed).to_bytes(4, "little")
            (self.storage.put if overwrite else self.storage.create)(self.chunk_key(block, index), data)

    def chunk_fault(self, data: bytes | None) -> str | None:
        if not data:
            return "missing" if data is None else "empty"
        # The CRC of any bytes followed by their own CRC is this constant, which saves a copy.
        if len(data) < 20 or google_crc32c.value(data) != 0x48674BC7:
            return "truncated or corrupt (its checksum does not match)"
        if int.from_bytes(data[4:8], "little") != self.block_rows * self.width * 4:
            return "a chunk of another array"
        return None

    def faults(self, blocks: Iterable[int] | None = None) -> list[tuple[int, str, str]]:
        """Block, key and fault of each bad chunk."""
        return [
            (block, key, fault)
            for block in (range(self.n_blocks) if blocks is None else blocks)
            for key in (self.chunk_key(block, index) for index in range(len(self.layers)))
            if (fault := self.chunk_fault(self.storage.get(key)))
        ]

    def unwritten_blocks(self) -> list[int]:
        sizes = self.storage.sizes(entry_key(self.entry))
        indexes = range(len(self.layers))
        return [b for b in range(self.n_blocks) if not all(sizes.get(self.chunk_key(b, i)) for i in indexes)]

    def read(self, rows: Rows, layer: int, out: Floats) -> None:
        """Fill `out`, (len(rows), width), from one layer."""
        if not len(rows):
            return
        index = self.layers.index(layer)
        blocks = rows // self.block_rows
        order = np.argsort(blocks, kind="stable")
        buffer = np.empty((self.block_rows, self.width), dtype="<f4")
        for places in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            key = self.chunk_key(int(blocks[places[0]]), index)
            data = self.storage.get(key)
            if fault := self.chunk_fault(data):
                raise damage(self.storage, self.entry, self.owner, key, fault)
            packed = memoryview(data or b"")[:-4]
            within = rows[places] % self.block_rows
            run = out[places[0] : places[-1] + 1]
            whole = len(run) == self.block_rows and np.array_equal(within, np.arange(self.block_rows))
            if whole and run.flags.c_contiguous:
                blosc.decompress(packed, run)
            else:
                blosc.decompress(packed, buffer)
                out[places] = buffer[within]
