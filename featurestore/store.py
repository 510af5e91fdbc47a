"""A store in a folder or on S3."""

from __future__ import annotations

import datetime
import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from featurestore.catalog import slices
from featurestore.catalog.description import describe
from featurestore.errors import InputError, emit
from featurestore.history.options import HistoryOptions
from featurestore.options import takes
from featurestore.storage import commits
from featurestore.storage.records import LensRecord
from featurestore.utils.column_names import Names
from featurestore.utils.layer_lists import Layers
from featurestore.utils.locations import local_location
from featurestore.writing.relabel.options import RelabelOptions
from featurestore.writing.repository import Repository

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.history.files import Source
    from featurestore.history.listing import History
    from featurestore.probes.collection import Probes
    from featurestore.selection import Selection
    from featurestore.writing.garbage import Garbage
    from featurestore.writing.relabel.relabelling import RelabelResult
    from featurestore.writing.verifying import Damage


class Store:
    """A store in a folder or on S3, from `open`. Each call sees the newest commit, so it never needs reopening."""

    def __init__(self, location: str | os.PathLike[str], *, create: bool = False) -> None:
        self._repository = Repository(location, create=create)
        self.location = self._repository.storage.url

    @cached_property
    def _history(self) -> History:
        from featurestore.history.listing import History

        return History(self._repository.storage)

    def __repr__(self) -> str:
        names = ", ".join(sorted({item.name for item in self._repository.snapshot().datasets}))
        return f"<Store {self.location}: {names or 'empty'}>"

    def datasets(self) -> list[dict[str, Any]]:
        """Each dataset's row of the `datasets` table, with its `slices` and whether it has a logit `lens`.

        `fields` gives the SQL type of each field of `extra`. `target` and `task` are null where labels are binary.
        """
        snapshot = self._repository.snapshot()
        with_lens = {lens.of for lens in snapshot.commit.records(LensRecord).values()}
        return [
            {
                **item.row(),
                "slices": item.slices(),
                "lens": item.states_id in with_lens,
                "fields": item.metadata.extra_types,
                "target": item.target and ",".join(item.target.fields),
                "task": item.target and item.target.task,
            }
            for item in snapshot.datasets
        ]

    def show(self, name: str, *, model: str | None = None) -> dict[str, Any]:
        """A dataset's row with its `origin`, `versions`, `slices`, first `examples`, `skipped` rows and `notes`."""
        return describe(self._repository.snapshot(), name, model)

    @takes(HistoryOptions)
    def history(self, **options: Any) -> pa.Table:
        """The questions that were asked of the store, newest first, and whether their data has changed since."""
        from featurestore.history.listing import as_table

        return as_table(self._history.rows(self._repository.snapshot(), HistoryOptions.of(options)))

    def answer(self, id: str) -> dict[str, Any]:
        """One past question by its id in `history`, with its `result` as it was."""
        return self._history.answer(self._repository.snapshot(), id)

    def sql(self, query: str) -> pa.Table:
        """Run one SELECT on the tables `examples`, `chains` and `datasets`."""
        return self._repository.snapshot().sql(query)

    def select(
        self,
        name: Names = None,
        *,
        dataset: Names = None,
        model: str | None = None,
        label: int | None = None,
        where: str | None = None,
        layers: Layers = None,
    ) -> Selection:
        """The rows of a slice such as `final` or `cot_chains:step2`, narrowed by the other arguments."""
        from featurestore.selection import select

        return select(
            self._repository.snapshot(),
            name,
            dataset=dataset,
            model=model,
            label=label,
            where=where,
            layers=layers,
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
        task: str = "binary",
        target: str | Sequence[str] | None = None,
        group: str | Sequence[str] | None = None,
        weights_id: str | None = None,
        site: str = "residual",
        replace: bool = False,
    ) -> None:
        """Store states made elsewhere.

        `hidden` is (examples, layers, width) or (examples, width): an array, memory map, tensor, sparse matrix,
        or pandas or Arrow table. `meta` is a dict of columns, a list of dicts, or such a table, in the same
        order. It needs `label`, should have `group_id`, and may have `text` and any column of `examples`; the
        rest goes to `extra`. `layers` numbers the layers, by default from 0. With `task` "classes" or
        "number", `label` holds those, or `target` names the column or the numeric columns that do.
        """
        from featurestore.writing.adding import add

        add(
            self._repository.storage,
            name,
            hidden,
            meta,
            model=model,
            layers=layers,
            label_means=label_means,
            task=task,
            target=target,
            group=group,
            weights_id=weights_id,
            site=site,
            replace=replace,
        )
        self._repository.refresh()

    @takes(RelabelOptions)
    def relabel(self, name: str, table: Any, *, model: str | None = None, **options: Any) -> RelabelResult:
        """Give a dataset new labels by chain id, in one commit. Its states and its lens stay as they are.

        `table` is a dict of columns, a list of dicts, or a pandas or Arrow table, with `chain_id` and a column
        of labels. An empty label makes a chain unlabelled, and a chain that is left out keeps its labels.
        """
        from featurestore.writing.relabel.relabelling import relabel

        snapshot = self._repository.snapshot()
        dataset = slices.one_dataset(snapshot.datasets, name, model)
        result = relabel(snapshot, dataset, table, RelabelOptions.of(options))
        self._repository.refresh()
        emit(result.warnings)
        return result

    def remove(self, name: str, *, model: str | None = None) -> None:
        """Remove a dataset. Its files stay for readers in mid-query, until `gc`."""
        old = slices.one_dataset(self._repository.snapshot().datasets, name, model)
        commits.append(
            self._repository.storage,
            f"remove {name!r}",
            lambda commit: commit.drop_dataset(old.name, old.model),
            frees=True,
        )
        self._repository.refresh()

    def verify(self, *, repair: bool = False) -> list[Damage]:
        """Check every file against its checksum. `repair` first restores damaged commits.

        Returns the `owner`, `file` and `problem` of each damaged file.
        """
        from featurestore.history.upkeep import damaged_answers
        from featurestore.writing.verifying import verify

        found = verify(self._repository.storage, repair)
        if not found:
            self._repository.refresh()
        return found + damaged_answers(self._repository.storage)

    def gc(
        self,
        *,
        dry_run: bool = False,
        unfinished: bool = False,
        history_before: str | datetime.date | None = None,
    ) -> list[Garbage]:
        """Delete files that no live dataset uses; with `unfinished`, running and resumable ingests too.

        Of the history it deletes damaged answers, and those from before the day `history_before`. Returns the
        `path`, `bytes` and `reason` of each. With `dry_run`, it only lists them.
        """
        from featurestore.history.upkeep import unwanted_answers
        from featurestore.writing.garbage import collect, find_garbage

        garbage = find_garbage(self._repository.storage, unfinished)
        garbage += unwanted_answers(self._repository.storage, history_before)
        if garbage and not dry_run:
            garbage = collect(self._repository.storage, garbage)
            self._repository.refresh()
        return garbage

    def copy_to(
        self,
        destination: str | os.PathLike[str],
        *,
        dataset: Names = None,
        model: str | None = None,
        replace: bool = False,
        result: Source | None = None,
    ) -> list[str]:
        """Copy datasets and their history to another store, made if need be; with no `dataset`, saved probes too.

        Files that are missing or damaged there are written again, so a backup mends a store. With `result`,
        which is anything that `analyses.replay` takes, it copies only the datasets, layers and probes behind that.
        """
        from featurestore.history import upkeep
        from featurestore.history.files import answers_of
        from featurestore.writing.copying import Cargo, copy

        snapshot, answers = self._repository.snapshot(), None
        if result is None:
            cargo = Cargo.of(snapshot, slices.narrow(snapshot.datasets, dataset, model), dataset is None)
        elif dataset or model:
            raise InputError("A result names its own datasets and model. Give it without those.")
        else:
            cargo = upkeep.behind(snapshot, answers := answers_of(result, self.answer))
        target = Repository(local_location(destination), create=True)
        copied = copy(snapshot, cargo, target.storage, replace)
        target.refresh()
        chosen = list(cargo.layers) if dataset or model else None
        upkeep.copy_answers(snapshot.storage, target.storage, chosen, answers)
        return copied

    @property
    def probes(self) -> Probes:
        """The saved probes, by name."""
        from featurestore.probes.collection import Probes

        return Probes(self._repository)


def history_of(store: Store) -> History:
    """For the other packages of this project. It is not part of the promised interface."""
    return store._history  # noqa: SLF001


def repository_of(store: Store) -> Repository:
    """For the other packages of this project. It is not part of the promised interface."""
    return store._repository  # noqa: SLF001
