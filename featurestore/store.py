"""A store in a folder or on S3. Methods import their machinery on use, so that `featurestore ls` starts quickly."""

from __future__ import annotations

import datetime
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot, SqlRunner
from featurestore.errors import DamageError, InputError, NotFoundError, emit
from featurestore.history.answer import Source, answers_of
from featurestore.history.records import History, as_table
from featurestore.options import HistoryOptions, RelabelOptions, SelectOptions, takes
from featurestore.storage import commits
from featurestore.storage.objects import Folder, connect
from featurestore.storage.records import LensRecord
from featurestore.utils.column_names import Names
from featurestore.utils.layer_lists import Layers

if TYPE_CHECKING:
    import pyarrow as pa

    from featurestore.probes import Probes
    from featurestore.selection import Selection
    from featurestore.writing.maintenance import Damage, Garbage
    from featurestore.writing.relabelling import RelabelResult

_SHOWN_COLUMNS = ["row", "chain_id", "step", "position", "label", "token"]


class Store:
    """A store in a folder or on S3, from `open`. Each call sees the newest commit, so it never needs reopening."""

    def __init__(
        self, location: str | os.PathLike[str], *, create: bool = False, sql_runner: SqlRunner | None = None
    ) -> None:
        """`sql_runner` runs its SQL, where that comes from callers who cannot be trusted."""
        self.storage = connect(location)
        self.location = self.storage.url
        commits.prepare(self.storage, create)
        self._sql_runner = sql_runner
        self._last: Snapshot | None = None
        self._history = History(self.storage)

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

    def __repr__(self) -> str:
        names = ", ".join(sorted({item.name for item in self.snapshot().datasets}))
        return f"<Store {self.location}: {names or 'empty'}>"

    def datasets(self) -> list[dict[str, Any]]:
        """List the datasets.

        Returns:
            Each one's row of the `datasets` table, with its `slices`, whether it has a logit `lens`, and in `fields`
            the SQL type of each field of `extra`. `target` and `task` are None where labels are binary.
        """
        snapshot = self.snapshot()
        with_lens = {lens.of for lens in snapshot.commit.records(LensRecord).values()}
        return [
            {**item.summary(), "lens": item.states_id in with_lens, "fields": item.metadata.extra_types}
            for item in snapshot.datasets
        ]

    def show(self, name: str, *, model: str | None = None) -> dict[str, Any]:
        """Describe one dataset.

        Args:
            name: The dataset.
            model: Its model, where the store has several.

        Returns:
            Its row of `datasets`, with `origin`, `versions`, `slices`, first `examples`, `skipped` rows and `notes`.
            `grader` graded its responses, if it has any, and `relabelled` is whether labels were changed afterwards.
            Where a model made labels, `labels` says so, and `judges` has each one's `model`, `rubric` and `n_rows`.
        """
        snapshot = self.snapshot()
        dataset = slices.one_dataset(snapshot.datasets, name, model)
        return {
            **dataset.summary(),
            "versions": dataset.states.versions,
            "origin": dataset.metadata.made_by,
            "grader": (dataset.metadata.generation or {}).get("grader"),
            "relabelled": dataset.metadata.relabelled is not None,
            "labels": dataset.metadata.model_labelled,
            "judges": [
                {"labelled_by": key, **judge.stored()} for key, judge in dataset.metadata.judges.items()
            ],
            "examples": snapshot.examples(dataset).select(_SHOWN_COLUMNS).slice(0, 5).to_pylist(),
            "skipped": dataset.metadata.skipped,
            "notes": dataset.metadata.notes,
        }

    def history_rows(self, options: HistoryOptions) -> list[dict[str, Any]]:
        return self._history.rows(self.snapshot(), options)

    @takes(HistoryOptions)
    def history(self, **options: Any) -> pa.Table:
        """List past results, newest first, and whether their data has changed since."""
        return as_table(self.history_rows(HistoryOptions.of(options)))

    def answer(self, id: str) -> dict[str, Any]:
        """Return one row of `history`, with its `result` as it was.

        Args:
            id: The row's id, or at least its first four characters.
        """
        return self._history.answer(self.snapshot(), id)

    def sql(self, query: str) -> pa.Table:
        """Run one SELECT on the tables `examples`, `chains` and `datasets`.

        Raises:
            InputError: If the SQL is invalid, or is not one SELECT.
        """
        return self.snapshot().sql(query)

    @takes(SelectOptions)
    def select(self, slice: Names = None, **options: Any) -> Selection:
        """Select rows. No states are read until they are asked for.

        Args:
            slice: A slice such as `final` or `cot_chains:step2`, or a list of them. Default: every dataset.

        Raises:
            NotFoundError: If there is no such slice, dataset, model or layer.
            InputError: If the slice fits several datasets or models.
        """
        from featurestore.selection import select

        return select(self.snapshot(), **dict(SelectOptions.of({"slice": slice, **options})))

    def add(
        self,
        name: str,
        hidden: Any,
        meta: Any,
        *,
        model: str,
        layers: Layers = None,
        label_means: str = "unknown",
        task: str = "binary",
        target: Names = None,
        group: Names = None,
        weights_id: str | None = None,
        site: str = "residual",
        replace: bool = False,
    ) -> None:
        """Store states made elsewhere. Adding the same data again changes nothing.

        Args:
            name: The new dataset's name.
            hidden: Shape (examples, layers, width) or (examples, width): an array, memory map, tensor or sparse
                matrix, or a pandas or Arrow table whose columns are all numbers or all vectors.
            meta: A dict of columns, a list of dicts, or a pandas or Arrow table, in the same order. Columns are
                found by the names that `ingest` reads, and the others go to `extra`.
            model: The model's name.
            layers: The layers' numbers. Default: from 0.
            label_means: What label 1 means: `error`, `true` or your own words.
            task: `binary`, `classes` or `number`.
            target: The column of labels, or for `number` several. Default: `label`, or another usual name.
            group: The columns whose rows stay on one side of a split. Default: `group` or `group_id`.
            weights_id: Which weights made the states. Default: `model`.
            site: Where in a layer they were read. Datasets are used together only if this and `weights_id` match.
            replace: Replace a dataset of this name and model that differs.

        Raises:
            InputError: If the states are not finite, or a column is missing, invalid or ambiguous.
            ConflictError: If the name is taken.
        """
        from featurestore.writing.adding import add

        add(
            self.storage,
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
        self.refresh()

    @takes(RelabelOptions)
    def relabel(self, name: str, table: Any, *, model: str | None = None, **options: Any) -> RelabelResult:
        """Give a dataset new labels by chain id, in one commit. Its states and its lens stay as they are.

        Args:
            name: The dataset.
            table: A dict of columns, a list of dicts, or a pandas or Arrow table, with `chain_id` and a column of
                labels. An empty label makes a chain unlabelled, and a chain that is left out keeps its labels.
            model: The dataset's model, where the store has several.

        Raises:
            InputError: If the table does not fit the dataset, or it is not clear what its 1 means.
        """
        from featurestore.writing.relabelling import relabel

        snapshot = self.snapshot()
        dataset = slices.one_dataset(snapshot.datasets, name, model)
        result = relabel(snapshot, dataset, table, RelabelOptions.of(options))
        self.refresh()
        emit(result.warnings)
        return result

    def remove(self, name: str, *, model: str | None = None) -> None:
        """Remove a dataset. Its files stay for readers in mid-query, until `gc`."""
        old = slices.one_dataset(self.snapshot().datasets, name, model)
        commits.append(
            self.storage,
            f"remove {name!r}",
            lambda commit: commit.drop_dataset(old.name, old.model),
            frees=True,
        )
        self.refresh()

    def verify(self, *, repair: bool = False) -> list[Damage]:
        """Check every file against its checksum.

        Args:
            repair: First restore damaged commits.

        Returns:
            The `owner`, `file` and `problem` of each damaged file.
        """
        from featurestore.writing.maintenance import Damage, verify

        damage = verify(self.storage, repair)
        if not damage:
            self.refresh()
        return damage + [
            Damage("the history", key, "truncated or corrupt") for key in History(self.storage).damaged()
        ]

    def gc(
        self,
        *,
        dry_run: bool = False,
        unfinished: bool = False,
        history_before: str | datetime.date | None = None,
    ) -> list[Garbage]:
        """Delete the files that no live dataset uses, and damaged records of the history.

        Args:
            dry_run: Only list them.
            unfinished: Also delete the blocks of running and resumable ingests.
            history_before: Also delete the history from before this day, in UTC.

        Returns:
            The `path`, `bytes` and `reason` of each.
        """
        from featurestore.writing.maintenance import collect, find_garbage, unwanted_history

        garbage = find_garbage(self.storage, unfinished) + unwanted_history(self.storage, history_before)
        if garbage and not dry_run:
            garbage = collect(self.storage, garbage)
            self.refresh()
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
        """Copy datasets and their history to another store. Files that are damaged there are written again.

        Args:
            destination: A folder or `s3://…`. A store is made there if need be.
            dataset: Only these datasets. Default: all, and the saved probes.
            model: Only this model's datasets.
            replace: Replace datasets and probes that differ.
            result: Only the datasets, layers and probes behind this: anything that `analyses.replay` takes.

        Returns:
            The names of what was copied or mended.
        """
        from featurestore.writing.copying import Contents, copy, copy_history

        snapshot, answers = self.snapshot(), None
        if result is None:
            contents = Contents.of(
                snapshot, slices.narrow(snapshot.datasets, dataset, model), dataset is None
            )
        elif dataset or model:
            raise InputError("A result names its own datasets and model. Give it without those.")
        else:
            contents = Contents.behind(snapshot, answers := answers_of(result, self.answer))
        target = Store(destination, create=True)
        copied = copy(snapshot, contents, target.storage, replace)
        target.refresh()
        chosen = list(contents.layers) if dataset or model else None
        copy_history(snapshot.storage, target.storage, chosen, answers)
        return copied

    @property
    def probes(self) -> Probes:
        """The saved probes, by name."""
        from featurestore.probes import Probes

        return Probes(self.storage, self.snapshot, self.refresh)
