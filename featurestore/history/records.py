"""The files under `results/`: one for each result, create-only and outside the commit log.

A file's name holds its time and its id, which is a hash of its content. Its first line holds all that a listing
needs, so a listing never parses a large result.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cache, cached_property
from itertools import islice
from typing import TYPE_CHECKING, Any

from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, FeatureStoreError, InputError, NotFoundError, emit
from featurestore.history.answer import Answer, Holdings, Row, listed
from featurestore.options import HistoryOptions
from featurestore.storage.objects import Folder, Storage
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say

FOLDER = "results"
SWITCH = "FEATURESTORE_HISTORY"
_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{12}\.json")
_IN_SUMMARY = ("operation", "query", "options", "datasets", "inputs")
_SLICE_OPTIONS = {"train", "test", "slice", "control", "erase_on", "fit_on"}
_SHORTEST_ID = 4

_is_paused: ContextVar[bool] = ContextVar("is_paused", default=False)
_told: set[str] = set()


class Summary(Answer):
    """A file's first line."""

    time: str
    options: dict[str, Any]
    headline: str
    test: list[str]

    @cached_property
    def identity(self) -> str:
        """The same for a query that is run again, in any spelling of its slices' datasets and model."""
        options = {name: value for name, value in self.options.items() if name not in ("dataset", "model")}
        for name in options.keys() & _SLICE_OPTIONS:
            options[name] = [re.sub(r"(^|,)[^,:]*:", r"\1", names) for names in listed(options[name])]
        read = [(item.dataset, item.model) for item in self.datasets]
        return digest(self.operation, options, read, self.test)

    def repeats(self, other: Summary) -> bool:
        """Whether both are one query's result on the same data."""
        return all(
            getattr(self, key) == getattr(other, key)
            for key in ("headline", "identity", "datasets", "inputs")
        )


def is_recording() -> bool:
    return not _is_paused.get() and os.environ.get(SWITCH, "").strip().lower() not in (
        "off",
        "0",
        "false",
        "no",
    )


@contextmanager
def paused() -> Iterator[None]:
    """Record nothing that this thread runs."""
    before = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(before)


@contextmanager
def never_failing(storage: Storage) -> Iterator[None]:
    """A query is answered whether or not it can be recorded. A folder that is read-only is no news."""
    try:
        yield
    except Exception as error:
        is_read_only = isinstance(storage, Folder) and not os.access(storage.root, os.W_OK)
        if not is_read_only and storage.url not in _told:
            _told.add(storage.url)
            say(f"This result is not in the store's history ({error}). {SWITCH}=off stops the attempts.")


def _id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def id_of(name: str) -> str:
    return name[-17:-5]


def day_of(name: str) -> str:
    """Such as 2026-03-01."""
    return f"{name[:4]}-{name[4:6]}-{name[6:8]}"


def key_of(name: str) -> str:
    return f"{FOLDER}/{name}"


def write(
    storage: Storage, result: Row, headline: str, test: list[str], unless_in: History | None = None
) -> None:
    """Record a result. With `unless_in`, one that this history already has is left out."""
    now = datetime.now(UTC)
    about = {"time": now.isoformat(), "headline": headline, "test": test}
    first, second = (
        json.dumps(part, separators=(",", ":"), allow_nan=False)
        for part in ({**about, **{key: result[key] for key in _IN_SUMMARY}}, result)
    )
    data = f'{first[:-1]},\n"result":{second}}}\n'.encode()
    if unless_in and any(map(_summary(data).repeats, unless_in.summaries()[0].values())):
        return
    storage.create(key_of(f"{now:%Y%m%dT%H%M%S.%f}Z-{_id(data)}.json"), data)


def names(storage: Storage) -> list[str]:
    """Newest first."""
    return sorted(filter(_NAME.fullmatch, storage.children(FOLDER)), reverse=True)


def checked_id(id: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{_SHORTEST_ID},12}}", wanted := str(id).strip().lower()):
        raise NotFoundError(
            f"{id!r:.200} is neither a file nor an id. Give at least the first {_SHORTEST_ID} characters of an id "
            "from `featurestore history`."
        )
    return wanted


def find(storage: Storage, id: str) -> str:
    """The name of the file whose id starts so."""
    wanted = checked_id(id)
    fitting = [name for name in names(storage) if id_of(name).startswith(wanted)]
    if not fitting:
        raise NotFoundError(f"The history has no result {wanted}. `featurestore history` lists the ids.")
    if len(fitting) > 1:
        raise InputError(f"{len(fitting)} ids start with {wanted}. Give more of the id.")
    return fitting[0]


def read(storage: Storage, name: str) -> bytes:
    data = storage.get(key_of(name))
    if data is None:
        raise NotFoundError(f"Result {id_of(name)} was deleted from the history meanwhile.")
    if _id(data) != id_of(name):
        raise DamageError(
            f"{key_of(name)} does not match its checksum. Copy it from a backup, or delete it with `featurestore gc`."
        )
    return data


def _summary(data: bytes) -> Summary:
    return Summary.model_validate_json(data[: data.index(b",\n")] + b"}")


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


def _is_wanted(name: str, summary: Summary, options: HistoryOptions) -> bool:
    reads = [
        item
        for item in summary.datasets
        if options.dataset in (None, item.dataset)
        and (options.model in (None, item.model) or item.model.endswith(f"/{options.model}"))
    ]
    is_tested = options.test is None or any(
        _overlap(options.test, test) or options.test == test.partition(":")[2] for test in summary.test
    )
    is_recent = options.since is None or day_of(name) >= options.since.isoformat()
    return bool(reads) and is_tested and is_recent and options.operation in (None, summary.operation)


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
                self._read[name] = _summary(read(self._storage, name))
            except DamageError:
                damaged.append(name)
            except (NotFoundError, ValueError):  # deleted meanwhile, or not in a form that this release knows
                pass

        present = names(self._storage)
        new = [name for name in present if name not in self._read]
        with ThreadPoolExecutor(32) as pool:
            list(map(load, new) if isinstance(self._storage, Folder) else pool.map(load, new))
        return {name: self._read[name] for name in present if name in self._read}, damaged

    def damaged(self) -> list[str]:
        """The keys of the files that do not match their ids."""
        return sorted(map(key_of, self.summaries()[1]))

    def rows(self, snapshot: Snapshot, options: HistoryOptions, only: str | None = None) -> list[Row]:
        summaries, damaged = self.summaries()
        if damaged and not only:
            emit(
                [f"Left out {len(damaged)} damaged results of the history. `featurestore gc` deletes them."],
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
            if only in (None, name) and _is_wanted(name, summary, options)
        )
        chosen = (item for item in wanted if item[2] or not options.changed)
        first = min(options.offset, len(summaries))
        return [
            {
                "id": id_of(name),
                "time": summary.time[:19] + "+00:00",
                **summary.model_dump(include={"operation", "query", "options", "headline", "test"}),
                "probe": summary.probe,
                "datasets": [item.model_dump(exclude_unset=True) for item in summary.datasets],
                "n_on_test": n_on(*summary.test) or None,
                "changed": bool(changes),
                "changes": changes,
            }
            for name, summary, changes in islice(
                chosen, first, first + min(options.limit or len(summaries), len(summaries))
            )
        ]

    def answer(self, snapshot: Snapshot, id: str) -> Row:
        """One row, with its `result`."""
        name = find(self._storage, id)
        result = json.loads(read(self._storage, name))["result"]
        for row in self.rows(snapshot, HistoryOptions(), only=name):
            return {**row, "result": result}
        raise NotFoundError(f"Result {id} is not in a form that this release reads. Upgrade featurestore.")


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
        "probe": text,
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
