"""A store's files, as the other packages use them. A `Store` is one, with the calls that users make."""

from __future__ import annotations

import os
from contextlib import suppress

from featurestore.catalog.snapshot import Snapshot, SqlRunner
from featurestore.errors import DamageError, NotFoundError, emit
from featurestore.storage import commits
from featurestore.storage.objects import Folder, connect


class Repository:
    """`sql_runner` runs its snapshots' SQL, where that comes from callers who cannot be trusted."""

    def __init__(
        self, location: str | os.PathLike[str], *, create: bool = False, sql_runner: SqlRunner | None = None
    ) -> None:
        self.storage = connect(location)
        self.location = self.storage.url
        self._repository = self
        commits.prepare(self.storage, create)
        self._sql_runner = sql_runner
        self._last: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        """The store as of its newest commit."""
        commits.prepare(self.storage, create=False)  # a newer release may have migrated it since
        commit, last = commits.latest(self.storage), self._last
        if last is None or last.checksum != commit.checksum:
            last = self._last = Snapshot(self.storage, commit, self._sql_runner)
        return last

    def refresh(self) -> None:
        """Bring the head and the catalog up to date after a commit, also one whose writer died."""
        with suppress(OSError):  # a read-only store
            commits.update_head(self.storage)
        if isinstance(self.storage, Folder):  # for readers that do not use this package
            try:
                self.snapshot().catalog.path()
            except NotFoundError:  # `gc` has made a later commit, and its catalog
                pass
            except (OSError, DamageError) as error:
                emit([f"Committed, but the catalog is stale. {error}"], stacklevel=4)
