"""Entries: immutable folders, written in place and invisible until a commit names them.

A writer first leaves a claim in `staging/`, which tells `gc` to spare the entry and tells a later run where
to resume. A claim is not a lock: equal runs share one and cooperate, so a dead writer blocks nobody.

Claims only save work. What keeps a commit from naming deleted files is that `delete_entries` first commits the
ids as collected, after which no commit can take them up.
"""

from __future__ import annotations

import hashlib
import json
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from featurestore.errors import DamageError, NotFoundError
from featurestore.storage import commits
from featurestore.storage.commits import R
from featurestore.storage.objects import STAGING, Storage
from featurestore.storage.records import Record

if TYPE_CHECKING:
    import pyarrow as pa

# Scratch files and small entries take seconds to write, so one this old has lost its writer.
ABANDONED_SECONDS = 3600


def entry_key(entry: str, name: str = "") -> str:
    if not re.fullmatch(r"[\w-]+", entry) or ".." in name.split("/"):
        raise DamageError(
            f"{entry}/{name} is not a path that an entry can have. Restore the store's commits."
        )
    return f"entries/{entry}/{name}".rstrip("/")


@dataclass(frozen=True)
class Claim:
    storage: Storage
    key: str
    entry: str
    about: str
    expires: float | None  # None if a later run can resume it

    @classmethod
    def make(cls, storage: Storage, about: str, fingerprint: str | None = None, entry: str = "") -> Claim:
        """Claim `entry`, or a new one. With a fingerprint, join the unfinished one that has it."""
        # No later run can find a claim without one, so it is worth keeping only while its writer lives.
        expires = None if fingerprint else time.time() + ABANDONED_SECONDS
        entry = entry or uuid.uuid4().hex[:20]
        key = f"{STAGING}/{fingerprint or uuid.uuid4().hex}.json"
        data = json.dumps({"entry": entry, "about": about, "expires": expires}).encode()
        while not storage.create(key, data):
            if held := cls.read(storage, key):
                if not commits.latest(storage).has_collected(held.entry):
                    return held
                storage.delete(key)
            elif storage.get(key) is not None and not cls.read(storage, key):  # damaged, not just released
                storage.delete(key)
        return cls(storage, key, entry, about, expires)

    @classmethod
    def read(cls, storage: Storage, key: str) -> Claim | None:
        """None if the file is missing or damaged."""
        try:
            fields = json.loads(storage.get(key) or b"")
            entry_key(fields["entry"])
            return cls(
                storage, key, fields["entry"], fields["about"], float(fields.get("expires") or 0) or None
            )
        except (ValueError, KeyError, TypeError, DamageError):
            return None

    def write(self, record: R, files: dict[str, bytes]) -> R:
        """Write the entry's files. Returns its record for the commit, with their checksums."""
        for name, data in files.items():
            self.storage.put(entry_key(self.entry, name), data)
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        return record.model_copy(update={"files": checksums})

    def release(self) -> None:
        self.storage.delete(self.key)


def delete_entries(storage: Storage, entries: set[str]) -> set[str]:
    """Delete those that are not live, and return them."""
    doomed: set[str] = set()

    def change(commit: commits.Commit) -> None:
        nonlocal doomed
        doomed = entries - commit.entries.keys()
        commit.collected |= doomed

    commits.append(storage, "gc", change, frees=True)
    for entry in sorted(doomed):
        storage.delete(f"entries/{entry}")
    return doomed


def mend_files(storage: Storage, entry: str, record: R, content: Callable[[str], bytes]) -> tuple[R, int]:
    """Write those of the record's files that are missing or damaged. Returns the record, and their number."""
    mended = {}
    for name, checksum in record.files.items():
        if file_fault(storage.get(entry_key(entry, name)), checksum):
            storage.put(entry_key(entry, name), data := content(name))
            mended[name] = hashlib.sha256(data).hexdigest()
    return record.model_copy(update={"files": record.files | mended}) if mended else record, len(mended)


def damage(storage: Storage, entry: str, owner: str, key: str, fault: str) -> Exception:
    """The error for a bad file, which may only mean that its entry was removed while it was read."""
    if fault == "missing" and entry not in commits.latest(storage).entries:
        return NotFoundError(f"{owner} was removed or replaced, and `gc` has deleted its files. Ask again.")
    return DamageError(
        f"{owner} is damaged: {key} is {fault}. `featurestore verify` lists all damage. Copy it from a "
        "backup, or let the command that wrote it recompute what is lost (`ingest run … --repair`)."
    )


def file_fault(data: bytes | None, checksum: str) -> str | None:
    if data is None:
        return "missing"
    if hashlib.sha256(data).hexdigest() == checksum:
        return None
    return "corrupt (its checksum does not match)" if data else "empty"


def read_file(storage: Storage, entry: str, record: Record, name: str, owner: str) -> bytes:
    key = entry_key(entry, name)
    data = storage.get(key)
    if fault := file_fault(data, record.files[name]):
        raise damage(storage, entry, owner, key, fault)
    return data or b""


def from_parquet(data: bytes) -> pa.Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
