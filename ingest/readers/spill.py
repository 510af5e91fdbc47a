"""The long values of a large table that is being sampled, kept on disk until they are asked for."""

from __future__ import annotations

import pickle
import sqlite3
from dataclasses import dataclass
from typing import Any

from featurestore.errors import LimitError
from ingest.readers.limits import memory_of

_LONG = 200  # bytes in memory; labels, ids and groups are shorter, and are read many times


@dataclass(frozen=True, slots=True)
class Spilled:
    """Stands in a row for a value that is on disk."""

    database: sqlite3.Connection
    key: int | None

    def load(self) -> Any:
        return pickle.loads(
            self.database.execute("SELECT * FROM cells WHERE rowid = ?", [self.key]).fetchone()[0]
        )


class Spill:
    """A temporary SQLite database, which goes when the last row that uses it does."""

    def __init__(self) -> None:
        self._database = sqlite3.connect("")
        self._database.execute("CREATE TABLE cells (value)")
        self.n_bytes = 0

    def keep(self, value: Any) -> Any:
        """Return the value if it is short, and else what stands for it."""
        if memory_of(value) <= _LONG:
            return value
        data = pickle.dumps(value)
        self.n_bytes += len(data)
        try:
            return Spilled(
                self._database, self._database.execute("INSERT INTO cells VALUES (?)", [data]).lastrowid
            )
        except sqlite3.OperationalError as error:
            raise LimitError(
                f"A temporary copy of the data cannot be written ({error}). Set TMPDIR to a folder with room for it."
            ) from None
