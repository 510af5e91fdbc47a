"""A store in a folder or on S3."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from featurestore import slices
from featurestore.disk import commits
from featurestore.disk.storage import Folder, connect
from featurestore.errors import FeatureStoreWarning
from featurestore.snapshot import Snapshot, SqlRunner

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.maintenance import Damage, Garbage
    from featurestore.probes import Probes
    from featurestore.selection import Layers, Selection


class Store:
    """Each call sees the newest commit, so an open store never needs reopening. Get one from `open`."""

    def __init__(self, location: str | os.PathLike[str], *, create: bool = False) -> None:
        self._storage = connect(location)
        commits.prepare(self._storage, create)
        self.location = self._storage.url
        self._sql_runner: SqlRunner | None = None
        self._last: Snapshot | None = None

    def __repr__(self) -> str:
        names = ", ".join(sorted({item.name for item in self._snapshot().datasets}))
        return f"<Store {self.location}: {names or 'empty'}>"

    def _snapshot(self) -> Snapshot:
        commits.prepare(self._storage, create=False)  # a newer release may have migrated it since
        commit, last = commits.latest(self._storage), self._last
        if last is None or last.checksum != commit.checksum:
            last = self._last = Snapshot(self._storage, commit, self._sql_runner)
        return last

    def _committed(self) -> None:
        """Bring what is derived from the newest commit up to date, also after a writer that died."""
        with suppress(OSError):  # a read-only store
            commits.update_head(self._storage)
        if isinstance(self._storage, Folder):  # for readers that do not use this package
            try:
                self._snapshot().catalog.path()
            except OSError as error:
                warnings.warn(
                    f"Committed, but the catalog is stale. {error}", FeatureStoreWarning, stacklevel=3
                )

    def datasets(self) -> list[dict[str, Any]]:
        """Each dataset's row of the `datasets` table, with its `slices` and whether it has a logit `lens`."""
        snapshot = self._snapshot()
        return [
            {
                **item.row(),
                "slices": item.slices(),
                "lens": bool(snapshot.entries(kind="lens", of=item.states_id)),
            }
            for item in snapshot.datasets
        ]

    def sql(self, query: str) -> pa.Table:
        """Run one SELECT on the tables `examples`, `chains` and `datasets`."""
        return self._snapshot().sql(query)

    def select(
        self,
        name: str | None = None,
        *,
        dataset: str | None = None,
        model: str | None = None,
        label: int | None = None,
        where: str | None = None,
        layers: Layers = None,
    ) -> Selection:
        """The rows of a slice such as `final` or `cot_chains:step2`, narrowed by the other arguments."""
        from featurestore.selection import select

        return select(
            self._snapshot(), name, dataset=dataset, model=model, label=label, where=where, layers=layers
        )

    def add(
        self,
        name: str,
        hidden: Any,
        meta: Any,
        *,
        model: str,
        layers: Sequence[int] | None = None,
        label_means: str = "unknown",
        weights_id: str | None = None,
        site: str = "residual",
        replace: bool = False,
    ) -> None:
        """Store states made elsewhere.

        `hidden` is (examples, layers, width) or (examples, width), and is read a block at a time. `meta` is a
        dict of columns, a list of dicts, or a pandas or Arrow table. It needs `label`, should have `group_id`,
        and may have `text` and any column of `examples`; the rest goes to `extra`. `layers` numbers the
        layers, by default from 0.
        """
        from featurestore.adding import add

        add(
            self._storage,
            name,
            hidden,
            meta,
            model=model,
            layers=layers,
            label_means=label_means,
            weights_id=weights_id,
            site=site,
            replace=replace,
        )
        self._committed()

    def remove(self, name: str, *, model: str | None = None) -> None:
        """Remove a dataset. Its files stay for readers in mid-query, until `gc`."""
        from featurestore.disk.writing import drop_dataset

        old = slices.one_dataset(self._snapshot().datasets, name, model)
        commits.append(
            self._storage, f"remove {name!r}", lambda commit: drop_dataset(commit, old.name, old.model)
        )
        self._committed()

    def verify(self, *, repair: bool = False) -> list[Damage]:
        """Check every file against its checksum. `repair` first restores damaged commits."""
        from featurestore.maintenance import verify

        found = verify(self._storage, repair)
        if not found:
            self._committed()
        return found

    def gc(self, *, dry_run: bool = False, unfinished: bool = False) -> list[Garbage]:
        """Delete files that no live dataset uses; with `unfinished`, running and resumable ingests too."""
        from featurestore.maintenance import collect, find_garbage

        garbage = find_garbage(self._storage, unfinished)
        if not dry_run:
            collect(self._storage, garbage)
        return garbage

    def copy_to(
        self,
        destination: str | os.PathLike[str],
        *,
        dataset: str | None = None,
        model: str | None = None,
        replace: bool = False,
    ) -> list[str]:
        """Copy datasets to another store, made if need be; with no `dataset`, saved probes too."""
        from featurestore.copying import copy
        from featurestore.opening import open_local

        snapshot = self._snapshot()
        chosen = slices.narrow(snapshot.datasets, dataset, model)
        target = open_local(destination, create=True)
        copied = copy(snapshot, chosen, target._storage, probes=dataset is None, replace=replace)
        target._committed()
        return copied

    @property
    def probes(self) -> Probes:
        """The saved probes, by name."""
        from featurestore.probes import Probes

        return Probes(self)
