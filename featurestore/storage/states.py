"""The `hidden.zarr` array, a chunk at a time.

zarr writes the metadata, so any Zarr reader opens the array. Chunks are encoded here with the same codecs,
because zarr reads a missing chunk as fill values and does not flush what it writes.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import blosc
from numpy.typing import NDArray

from featurestore.errors import NotFiniteError
from featurestore.storage.entries import damage, entry_key
from featurestore.storage.objects import Storage
from featurestore.storage.records import StatesRecord

BLOCK_ROWS = 256
GROUP = "hidden.zarr"
_LEVEL = 5
_SEAL_BYTES = 8
_HEADER = struct.Struct("<BBBBIII")  # Blosc's: two versions, flags, item size, and raw, block and frame bytes
_COPIED, _UNSPLIT = 0x02, 0x10  # flags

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
    sealed_with: str | None = None  # the states' fingerprint, if each chunk is tied to its place

    @property
    def n_blocks(self) -> int:
        return -(-self.n_rows // self.block_rows)

    def rows_of(self, block: int) -> range:
        return range(block * self.block_rows, min((block + 1) * self.block_rows, self.n_rows))

    def chunk_key(self, block: int, index: int) -> str:
        return entry_key(self.entry, f"{GROUP}/hidden/c/{block}/{index}/0")

    def places(self) -> list[tuple[int, int]]:
        """The block and the layer's index of every chunk."""
        return [(block, index) for block in range(self.n_blocks) for index in range(len(self.layers))]

    def _seal(self, block: int, index: int) -> bytes:
        return hashlib.sha256(f"{self.sealed_with}/{block}/{index}".encode()).digest()[:_SEAL_BYTES]

    def metadata_files(self, record: StatesRecord) -> dict[str, bytes]:
        """Every file of the group except the chunks of `hidden`."""
        import zarr
        from zarr.codecs import BloscCodec, Crc32cCodec

        files: dict[str, Any] = {}
        attributes = record.model_dump(include={"weights_id", "dtype", "site", "prompt"})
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

    def write_chunk(self, block: int, index: int, states: Floats, overwrite: bool = False) -> None:
        """Write (rows, width). Without `overwrite`, a chunk that another writer finished stays."""
        chunk = np.ascontiguousarray(states, dtype="<f4")
        require_finite(chunk[:, None], block * self.block_rows, [self.layers[index]])
        if len(chunk) < self.block_rows:
            chunk = np.pad(chunk, [(0, self.block_rows - len(chunk)), (0, 0)], constant_values=np.nan)
        packed = blosc.compress(chunk, b"lz4", _LEVEL, blosc.SHUFFLE)
        if self.sealed_with:
            packed = _ending_in(packed, self._seal(block, index))
        data = packed + google_crc32c.value(packed).to_bytes(4, "little")
        (self.storage.put if overwrite else self.storage.create)(self.chunk_key(block, index), data)

    def copy_chunk(self, source: StatesArray, block: int, index: int) -> None:
        """From an array that has the same rows, and this layer among its own."""
        if (source.sealed_with, source.layers) == (self.sealed_with, self.layers):
            self.storage.put(self.chunk_key(block, index), source.whole_chunk(block, index))
        else:
            self.write_chunk(block, index, source.read_block(block, self.layers[index]), overwrite=True)

    def whole_chunk(self, block: int, index: int) -> bytes:
        data = self.storage.get(key := self.chunk_key(block, index))
        if fault := self.chunk_fault(data, block, index):
            raise damage(self.storage, self.entry, self.owner, key, fault)
        return data or b""

    def chunk_fault(self, data: bytes | None, block: int, index: int) -> str | None:
        if not data:
            return "missing" if data is None else "empty"
        # The CRC of any bytes followed by their own CRC is this constant, which saves a copy.
        if len(data) < 20 or google_crc32c.value(data) != 0x48674BC7:
            return "truncated or corrupt (its checksum does not match)"
        if int.from_bytes(data[4:8], "little") != self.block_rows * self.width * 4:
            return "a chunk of another array"
        if self.sealed_with and data[-4 - _SEAL_BYTES : -4] != self._seal(block, index):
            return "a chunk that belongs in another place"
        return None

    def faults(self, blocks: Iterable[int]) -> list[tuple[int, str, str]]:
        """Block, key and fault of each bad chunk."""
        return [
            (block, self.chunk_key(block, index), fault)
            for block in blocks
            for index in range(len(self.layers))
            if (fault := self.chunk_fault(self.storage.get(self.chunk_key(block, index)), block, index))
        ]

    def unwritten_blocks(self) -> list[int]:
        sizes = self.storage.sizes(entry_key(self.entry))
        indexes = range(len(self.layers))
        return [b for b in range(self.n_blocks) if not all(sizes.get(self.chunk_key(b, i)) for i in indexes)]

    def read_block(self, block: int, layer: int) -> Floats:
        """(rows, width)."""
        rows = np.array(self.rows_of(block))
        self.read(rows, layer, states := np.empty((len(rows), self.width), dtype=np.float32))
        return states

    def read(self, rows: Rows, layer: int, out: Floats) -> None:
        """Fill `out`, (len(rows), width), from one layer."""
        if not len(rows):
            return
        index = self.layers.index(layer)
        blocks = rows // self.block_rows
        order = np.argsort(blocks, kind="stable")
        buffer = np.empty((self.block_rows, self.width), dtype="<f4")
        for places in np.split(order, np.flatnonzero(np.diff(blocks[order])) + 1):
            packed = memoryview(self.whole_chunk(int(blocks[places[0]]), index))[:-4]
            within = rows[places] % self.block_rows
            run = out[places[0] : places[-1] + 1]
            whole = len(run) == self.block_rows and np.array_equal(within, np.arange(self.block_rows))
            if whole and run.flags.c_contiguous:
                blosc.decompress(packed, run)
            else:
                blosc.decompress(packed, buffer)
                out[places] = buffer[within]


def require_finite(states: Floats, first_row: int, layers: Sequence[int]) -> None:
    """`states` is (rows, layers, width)."""
    if not (is_finite := np.isfinite(states)).all():
        row, index = np.argwhere(~is_finite.all(axis=2))[0]
        raise NotFiniteError(
            f"Row {first_row + row} has NaN or infinite states at layer {layers[index]}, so nothing was stored. "
            "float16 overflows in many models: use bfloat16 or float32, and check the weights."
        )


def _ending_in(frame: bytes, seal: bytes) -> bytes:
    """A valid Blosc frame with the same content, and `seal` after its last block, where no decoder looks."""
    version, codec_version, flags, item, n_raw, n_block, _ = _HEADER.unpack_from(frame)
    start = b""
    if flags & _COPIED:  # such a frame has a fixed length, so it becomes one block that is stored as it is
        flags, n_block, start = flags & 0xE0 | _UNSPLIT, n_raw, struct.pack("<II", _HEADER.size + 4, n_raw)
    n_frame = len(frame) + len(start) + len(seal)
    header = _HEADER.pack(version, codec_version, flags, item, n_raw, n_block, n_frame)
    return b"".join([header, start, memoryview(frame)[_HEADER.size :], seal])


def states_array(storage: Storage, entry: str, record: StatesRecord, owner: str) -> StatesArray:
    shape = record.n_rows, tuple(record.layers), record.width, record.block_rows
    return StatesArray(storage, entry, owner, *shape, record.fingerprint if record.sealed else None)
