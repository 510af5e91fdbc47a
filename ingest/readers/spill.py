"""The long values of a large table that is being sampled, kept in a temporary file until they are asked for."""

from __future__ import annotations

import pickle
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from featurestore.errors import LimitError
from ingest.readers.limits import memory_of

_LONG = 200  # bytes in memory; labels, ids and groups are shorter, and are read many times
_PLACE = 72  # bytes that a value on disk still takes in memory


@dataclass(frozen=True, slots=True)
class _Place:
    offset: int


class Spill:
    """The file has no name, and goes when the last row that uses it does."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # without a flush, which a full disk would fail again
        self.size = 0

    def move(self, cells: dict[str, Any]) -> int:
        """Replace long values by their places in the file. Returns the memory that the values still take."""
        held = 0
        for key, value in cells.items():
            if (size := memory_of(value)) > _LONG:
                cells[key], size = _Place(self.size), _PLACE
                self._write(pickle.dumps(value))
            held += size
        return held

    def _write(self, data: bytes) -> None:
        try:
            self.size += self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise no_room(error) from None

    def read(self, place: _Place) -> Any:
        self._file.seek(place.offset)
        return pickle.load(self._file)


@dataclass(frozen=True, slots=True, eq=False)
class SpilledCells(Mapping[str, Any]):
    """A row's cells, wherever they are."""

    _cells: Mapping[str, Any]
    _spill: Spill

    def __getitem__(self, key: str) -> Any:
        value = self._cells[key]
        return self._spill.read(value) if type(value) is _Place else value

    def __iter__(self) -> Iterator[str]:
        return iter(self._cells)

    def __len__(self) -> int:
        return len(self._cells)


def no_room(error: OSError) -> LimitError:
    return LimitError(
        f"A temporary copy of the data cannot be written in {tempfile.gettempdir()} ({error.strerror}). "
        "Set TMPDIR to a folder with room for it."
    )
