"""The commit log. Each numbered file lists all that is live, so the newest one is the store's state.

Older commits are abridged to a line each. None is ever deleted, so no writer can create a number twice.
"""

from __future__ import annotations

import errno
import json
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any, TypeVar

from featurestore.errors import (
    ConflictError,
    DamageError,
    FeatureStoreError,
    InputError,
    NotFoundError,
    listing,
)
from featurestore.storage.objects import STAGING, Folder, Storage
from featurestore.storage.records import (
    DatasetRecord,
    DerivedRecord,
    MetadataRecord,
    Record,
    StatesRecord,
    parse_record,
)
from featurestore.utils.hashing import digest

FORMAT_VERSION = 1
MARKER = "store.json"
# A copy of the newest commit. Without it, losing that commit would look like an older, healthy store.
HEAD = "head.json"
CATALOG = "catalog.duckdb"
LOG = "commits"
KEPT = 6  # commits in full: for readers that have just listed the log, and to fall back on
_ABRIDGED_BYTES = 1024  # a commit no larger than this is not worth abridging

R = TypeVar("R", bound=Record)
_decoded: list[tuple[bytes, Commit]] = []  # the last few, since a writer reads the newest commit many times


class CollectedError(ConflictError):
    """`gc` took an entry from its writer."""

    def __init__(self, entry: str) -> None:
        super().__init__(
            f"entries/{entry} was deleted by `gc` while it was being written, so nothing was committed. "
            "Run the same command again."
        )


@dataclass
class Commit:
    number: int = 0
    checksum: str = "empty"
    datasets: list[DatasetRecord] = field(default_factory=list)
    entries: dict[str, Record] = field(default_factory=dict)
    collected: frozenset[str] = frozenset()  # ids that `gc` may be deleting, and that never become live again

    def copy(self) -> Commit:
        return replace(self, datasets=list(self.datasets), entries=dict(self.entries))

    def has_collected(self, entry: str) -> bool:
        return entry in self.collected and entry not in self.entries

    def records(self, kind: type[R]) -> dict[str, R]:
        """The live entries of one type."""
        return {entry: record for entry, record in self.entries.items() if isinstance(record, kind)}

    def record(self, entry: str, kind: type[R]) -> R:
        if not isinstance(record := self.entries.get(entry), kind):
            raise DamageError(f"Commit {self.number} lacks its entry {entry}. Restore the store's commits.")
        return record

    def drop_dataset(self, name: str, model: str) -> None:
        self.datasets = [item for item in self.datasets if (item.dataset, item.model) != (name, model)]

    def put_dataset(self, name: str, model: str, states: str, metadata: str) -> None:
        if (
            new := DatasetRecord(dataset=name, model=model, states=states, metadata=metadata)
        ) not in self.datasets:
            self.drop_dataset(name, model)
            self.datasets.append(new)

    def put_entry(self, entry: str, record: Record) -> None:
        """A derived entry takes the place of any other of its kind that has the same origin."""
        if self.has_collected(entry):
            raise CollectedError(entry)
        if isinstance(record, DerivedRecord):
            for other, old in self.records(DerivedRecord).items():
                if (old.kind, old.of) == (record.kind, record.of):
                    del self.entries[other]
        self.entries[entry] = record


def commit_key(number: int) -> str:
    return f"{LOG}/{number:08d}.json"


def exists(storage: Storage) -> bool:
    """Whether there is a store here. False only where one may be created."""
    if isinstance(storage, Folder) and storage.root.is_file():
        raise InputError(f"{storage.url} is a file, not a store. Give the store's folder.")
    # Listed first: a store that is being created gets its marker before anything else.
    present = [name for name in storage.children("") if name not in (STAGING, "lost+found", ".DS_Store")]
    marker = storage.get(MARKER)
    if marker is None and not present:
        return False
    try:
        version = int(json.loads(marker or b"")["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        if "commits" in present and "entries" in present:
            raise DamageError(
                f"{MARKER} of {storage.url} is missing or damaged. If this release wrote the store, "
                f'restore the file with the content {{"format_version": {FORMAT_VERSION}}}.'
            ) from error
        raise InputError(
            f"{storage.url} is not a feature store: it has no valid {MARKER}, and holds "
            f"{listing(present, 3)}. Give the folder of a store, or a new or empty one."
        ) from error
    if version > FORMAT_VERSION:
        raise InputError(
            f"The store has format version {version}, newer than the {FORMAT_VERSION} that this release "
            "reads. Upgrade featurestore."
        )
    return True


def prepare(storage: Storage, create: bool) -> None:
    if exists(storage):
        return
    if not create:
        raise NotFoundError(
            f"There is no store at {storage.url}. Make one with `ingest run --dataset capitals`, or name "
            "yours with --store or $FEATURESTORE. In Python, create=True makes an empty one."
        )
    storage.create(MARKER, json.dumps({"format_version": FORMAT_VERSION}).encode())
    if isinstance(storage, Folder):  # now, as `gc` may have to make the first commit on a full disk
        (storage.root / LOG).mkdir(exist_ok=True)


def encode(commit: Commit, action: str, base: Commit | None = None) -> bytes:
    """The records that it shares with `base` need not be parsed when it is read back."""
    known = {
        entry: record
        for entry, record in commit.entries.items()
        if base and base.entries.get(entry) is record
    }
    body = {
        "number": commit.number,
        "id": uuid.uuid4().hex,
        "time": now(),
        "action": action,
        "datasets": [item.stored() for item in commit.datasets],
        "entries": {entry: record.stored() for entry, record in commit.entries.items()},
        **({"collected": sorted(commit.collected)} if commit.collected else {}),
    }
    data, plain = _with_checksum(body)
    _decoded[:] = [(data, _parsed(plain, known)), *_decoded[:2]]
    return data


def abridged(number: int, body: dict[str, Any]) -> bytes:
    """What stays of an old commit. With nulls, not empty lists, it cannot pass for an empty store."""
    kept = {key: body.get(key) for key in ("id", "time", "action")}
    return _with_checksum({"number": number, **kept, "datasets": None, "entries": None})[0]


def _with_checksum(body: dict[str, Any]) -> tuple[bytes, dict[str, Any]]:
    """The file, and its keys as a reader finds them."""
    plain = json.loads(text := json.dumps(body, separators=(",", ":")))
    plain["checksum"] = digest(plain)
    return f'{text[:-1]},"checksum":"{plain["checksum"]}"}}'.encode(), plain


def checked(data: bytes | None) -> dict[str, Any] | None:
    """The keys of a commit, whole or abridged, or None if it is damaged."""
    try:
        body = json.loads(data or b"")
        checksum = body.pop("checksum")
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    return {**body, "checksum": checksum} if checksum == digest(body) else None


def decode(data: bytes | None) -> Commit | None:
    """The commit in these bytes, or None if they are damaged or abridged."""
    commit = next((commit for encoded, commit in _decoded if encoded == data), None)
    if commit is None and data:
        try:
            commit = _parsed(checked(data) or {}, {})
        except (ValueError, KeyError, TypeError, AttributeError):
            return None
        _decoded[:] = [(data, commit), *_decoded[:2]]
    return commit and commit.copy()


def _parsed(body: dict[str, Any], known: dict[str, Record]) -> Commit:
    datasets = [DatasetRecord.model_validate(item) for item in body["datasets"]]
    entries = {entry: known.get(entry) or parse_record(fields) for entry, fields in body["entries"].items()}
    return Commit(body["number"], body["checksum"], datasets, entries, frozenset(body.get("collected", ())))


def read(storage: Storage, number: int) -> Commit | None:
    commit = decode(storage.get(commit_key(number)))
    return commit if commit and commit.number == number else None


def newest_number(storage: Storage) -> int:
    head = decode(storage.get(HEAD))  # read first: it is written after the commit that it copies
    names = (name for name in reversed(storage.children(LOG)) if re.fullmatch(r"\d{8}\.json", name))
    return max(head.number if head else 0, int(next(names, "0")[:8]))


def latest(storage: Storage) -> Commit:
    number, tried = newest_number(storage), None
    while number != tried:  # other writers may have abridged it since it was listed
        if commit := read(storage, number) if number else Commit():
            return commit
        number, tried = newest_number(storage), number
    known = decode(storage.get(HEAD)) or read(storage, number - 1) or Commit()
    raise DamageError(
        f"{commit_key(number)}, the newest commit, is missing or damaged. It names the store's datasets "
        f"({listing(item.dataset for item in known.datasets)}). Run `featurestore verify --repair`."
    )


def append(storage: Storage, action: str, change: Callable[[Commit], None], *, frees: bool = False) -> Commit:
    """Apply `change` to the newest state and commit that, again if another writer gets in first.

    A commit that `frees` space may take the room that it needs on a full disk from copies and from old commits.
    """
    room = _make_room(storage)
    while True:
        base = latest(storage)
        draft = base.copy()
        change(draft)
        _prune(draft)
        if draft == base:
            return base
        draft.number += 1
        try:
            if not storage.create(commit_key(draft.number), encode(draft, action, base)):
                continue
        except OSError as error:
            if frees and error.errno in (errno.ENOSPC, errno.EDQUOT) and next(room, False):
                continue
            raise
        with suppress(OSError, FeatureStoreError):  # the commit has landed, however full the disk now is
            abridge(storage, draft.number - KEPT)
            update_head(storage)
        return latest(storage)


def _make_room(storage: Storage) -> Iterator[bool]:
    """Each step gives up something more that the store can do without."""
    storage.delete(CATALOG)
    yield True
    storage.delete(HEAD)
    yield True
    if isinstance(storage, Folder):
        paths = [storage.root / commit_key(number) for number in range(1, latest(storage).number)]
        stats = {path: path.stat() for path in paths if path.is_file()}
        for path in sorted(stats, key=lambda path: -stats[path].st_size)[: 2 * KEPT]:
            if stats[path].st_nlink == 1:  # not shared with a backup
                os.truncate(path, 0)  # which needs no room, and keeps its number taken
                yield True


def unabridged(storage: Storage) -> dict[int, int]:
    """The sizes, by number, of old commits that are still whole or that were emptied to make room."""
    newest, stored = newest_number(storage), storage.sizes(LOG)
    sizes = {
        number: stored[commit_key(number)] for number in range(1, newest) if commit_key(number) in stored
    }
    return {
        number: size
        for number, size in sizes.items()
        if size == 0 or (size > _ABRIDGED_BYTES and number <= newest - KEPT)
    }


def abridge(storage: Storage, number: int) -> None:
    data = storage.get(commit_key(number)) if number > 0 else None
    if data is not None and not 0 < len(data) <= _ABRIDGED_BYTES:
        about = {}
        with suppress(ValueError):  # the keys that stay come first
            about = json.loads(data[: data.index(b',"datasets":')] + b"}")
        storage.put(commit_key(number), abridged(number, about))


def update_head(storage: Storage) -> None:
    """Copy the newest commit to the head, again if a slower copy could have overwritten a later writer's."""
    while True:
        data = storage.get(commit_key(newest_number(storage)))
        if data is None or decode(data) is None or data == storage.get(HEAD):
            return
        storage.put(HEAD, data)


def _prune(commit: Commit) -> None:
    """Drop entries that nothing live points to. Types that this release does not know are kept."""
    used = {entry for item in commit.datasets for entry in (item.states, item.metadata)}
    for name, entry in list(commit.entries.items()):
        if isinstance(entry, StatesRecord | MetadataRecord) and name not in used:
            del commit.entries[name]
    for name, derived in commit.records(DerivedRecord).items():
        if derived.of not in commit.entries:
            del commit.entries[name]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
