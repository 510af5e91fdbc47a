"""The commit log. Each numbered file lists all that is live, so the newest one is the store's state."""

from __future__ import annotations

import copy
import json
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from featurestore.disk.storage import STAGING, Folder, Storage
from featurestore.errors import DamageError, InputError, NotFoundError, listing
from featurestore.util import digest, now

FORMAT_VERSION = 1
MARKER = "store.json"
# A copy of the newest commit. Without it, losing that commit would look like an older, healthy store.
HEAD = "head.json"

Record = dict[str, Any]


@dataclass
class Commit:
    number: int = 0
    checksum: str = "empty"
    datasets: list[Record] = field(default_factory=list)  # dataset, model, states, metadata
    entries: dict[str, Record] = field(default_factory=dict)


def commit_key(number: int) -> str:
    return f"commits/{number:08d}.json"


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


def encode(commit: Commit, action: str) -> bytes:
    body = {
        "number": commit.number,
        "id": uuid.uuid4().hex,
        "time": now(),
        "action": action,
        "datasets": commit.datasets,
        "entries": commit.entries,
    }
    body = json.loads(json.dumps(body))
    return json.dumps({**body, "checksum": digest(body)}, separators=(",", ":")).encode()


def decode(data: bytes | None) -> Commit | None:
    """The commit in these bytes, or None if they are damaged."""
    try:
        body = json.loads(data or b"")
        checksum = body.pop("checksum")
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    if checksum != digest(body):
        return None
    return Commit(body["number"], checksum, body["datasets"], body["entries"])


def read(storage: Storage, number: int) -> Commit | None:
    commit = decode(storage.get(commit_key(number)))
    return commit if commit and commit.number == number else None


def newest_number(storage: Storage) -> int:
    head = decode(storage.get(HEAD))  # read first: it is written after the commit that it copies
    names = (name for name in storage.children("commits") if re.fullmatch(r"\d{8}\.json", name))
    return max([head.number if head else 0, *(int(name[:8]) for name in names)])


def latest(storage: Storage) -> Commit:
    number = newest_number(storage)
    commit = read(storage, number) if number else Commit()
    if commit is None:
        known = decode(storage.get(HEAD)) or read(storage, number - 1) or Commit()
        raise DamageError(
            f"{commit_key(number)}, the newest commit, is missing or damaged. It names the store's datasets "
            f"({listing(item['dataset'] for item in known.datasets)}). Run `featurestore verify --repair`."
        )
    return commit


def append(storage: Storage, action: str, change: Callable[[Commit], None]) -> Commit:
    """Apply `change` to the newest state and commit that, again if another writer gets in first."""
    while True:
        base = latest(storage)
        draft = copy.deepcopy(base)
        change(draft)
        _prune(draft)
        if draft == base:
            return base
        draft.number += 1
        data = encode(draft, action)
        if storage.create(commit_key(draft.number), data):
            with suppress(OSError):  # the commit has landed, however full the disk now is
                update_head(storage)
            return latest(storage)


def update_head(storage: Storage) -> None:
    """Copy the newest commit to the head, again if a slower copy could have overwritten a later writer's."""
    while True:
        data = storage.get(commit_key(newest_number(storage)))
        if data is None or decode(data) is None or data == storage.get(HEAD):
            return
        storage.put(HEAD, data)


def _prune(commit: Commit) -> None:
    """Drop entries that nothing live points to. Types that this release does not know are kept."""
    used = {item[role] for item in commit.datasets for role in ("states", "metadata")}
    for name, entry in list(commit.entries.items()):
        if entry["type"] in ("states", "metadata") and name not in used:
            del commit.entries[name]
    for name, entry in list(commit.entries.items()):
        if entry["type"] == "derived" and entry["of"] not in commit.entries:
            del commit.entries[name]
