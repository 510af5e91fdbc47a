"""A store's past answers as rows: what was asked, what came out, and whether its data has changed."""

from __future__ import annotations

import json
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING

from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, FeatureStoreError, NotFoundError, emit
from featurestore.history import records
from featurestore.history.answer import Answer, Holdings, Row, listed
from featurestore.history.records import Summary
from featurestore.storage.objects import Folder, Storage
from featurestore.store_options import HistoryOptions

if TYPE_CHECKING:
    import pyarrow as pa


def tested_slices(snapshot: Snapshot, answer: Answer) -> list[str]:
    """Each as `dataset` or `dataset:part`, however the query spelt it."""
    names = listed(answer.query.get("test")) or listed(answer.query.get("train"))
    read = {(item.dataset, item.model) for item in answer.datasets}
    tested = set()
    for model in {model for _, model in read}:
        of_model = [item for item in snapshot.datasets if item.model == model and (item.name, model) in read]
        for name in names:
            with suppress(FeatureStoreError):  # the side of a comparison that is of another model
                for term in slices.resolve(of_model, name):
                    part = f"step{term.value}" if term.column == "step" else term.value
                    tested.add(f"{term.dataset.name}:{part}" if term.column else term.dataset.name)
    return sorted(tested)


def _overlap(one: str, other: str) -> bool:
    return one == other or one == other.partition(":")[0] or other == one.partition(":")[0]


def _is_wanted(name: str, summary: Summary, asked: HistoryOptions) -> bool:
    reads = [
        item
        for item in summary.datasets
        if asked.dataset in (None, item.dataset)
        and (asked.model in (None, item.model) or item.model.endswith(f"/{asked.model}"))
    ]
    is_tested = asked.test is None or any(
        _overlap(asked.test, test) or asked.test == test.partition(":")[2] for test in summary.test
    )
    is_recent = asked.since is None or records.day_of(name) >= asked.since.isoformat()
    return bool(reads) and is_tested and is_recent and asked.operation in (None, summary.operation)


class History:
    """It keeps what it has read, since a file never changes."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._read: dict[str, Summary] = {}

    def summaries(self) -> tuple[dict[str, Summary], list[str]]:
        """Each whole file's summary by its name, newest first; and the names of the damaged files."""
        damaged = []

        def load(name: str) -> None:
            try:
                self._read[name] = records.summary_of(records.read(self._storage, name))
            except DamageError:
                damaged.append(name)
            except (NotFoundError, ValueError):  # deleted meanwhile, or not in a form that this release knows
                pass

        names = records.names(self._storage)
        new = [name for name in names if name not in self._read]
        with ThreadPoolExecutor(32) as pool:
            list(map(load, new) if isinstance(self._storage, Folder) else pool.map(load, new))
        return {name: self._read[name] for name in names if name in self._read}, damaged

    def rows(self, snapshot: Snapshot, asked: HistoryOptions, only: str | None = None) -> list[Row]:
        summaries, damaged = self.summaries()
        if damaged and not only:
            emit(
                [f"Left out {len(damaged)} damaged answers of the history. `featurestore gc` deletes them."],
                5,
            )
        queries = defaultdict(set)
        for summary in summaries.values():
            for test in summary.test:
                queries[test].add(summary.identity)

        @cache
        def n_on(*tests: str) -> int:
            near = [ids for other, ids in queries.items() if any(_overlap(other, test) for test in tests)]
            return len(set().union(*near))

        holdings = Holdings(snapshot)
        wanted = (
            (name, summary, summary.changes_in(holdings))
            for name, summary in summaries.items()
            if only in (None, name) and _is_wanted(name, summary, asked)
        )
        chosen = (item for item in wanted if item[2] or not asked.changed)
        first = min(asked.offset, len(summaries))
        return [
            {
                "id": records.id_of(name),
                "time": summary.time[:19] + "+00:00",
                **summary.model_dump(include={"operation", "query", "options", "headline", "test"}),
                "datasets": [item.model_dump(exclude_unset=True) for item in summary.datasets],
                "n_on_test": n_on(*summary.test) or None,
                "changed": bool(changes),
                "changes": changes,
            }
            for name, summary, changes in islice(
                chosen, first, first + min(asked.limit or len(summaries), len(summaries))
            )
        ]

    def answer(self, snapshot: Snapshot, id: str) -> Row:
        """One row, with its `result`."""
        name = records.find(self._storage, id)
        result = json.loads(records.read(self._storage, name))["result"]
        for row in self.rows(snapshot, HistoryOptions(), only=name):
            return {**row, "result": result}
        raise NotFoundError(f"Answer {id} is not in a form that this release reads. Upgrade featurestore.")


def as_table(rows: list[Row]) -> pa.Table:
    """`query` and `options` become JSON text, since each operation has its own."""
    import pyarrow as pa

    text, texts = pa.string(), pa.list_(pa.string())
    columns = dict.fromkeys(("id", "time", "operation", "query", "headline", "options"), text)
    columns |= {
        "datasets": texts,
        "test": texts,
        "n_on_test": pa.int64(),
        "changed": pa.bool_(),
        "changes": texts,
    }
    flat = [
        {
            **row,
            **{key: json.dumps(row[key]) for key in ("query", "options")},
            "datasets": [item["dataset"] for item in row["datasets"]],
        }
        for row in rows
    ]
    return pa.Table.from_pylist(flat, pa.schema(columns))
