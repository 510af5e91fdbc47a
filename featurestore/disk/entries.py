"""Entries: immutable folders, written in place and invisible until a commit names them.

A writer first leaves a claim in `staging/`, which tells `gc` to spare the entry and tells a later run where
to resume. A claim is not a lock: equal runs share one and cooperate, so a dead writer blocks nobody.
"""

from __future__ import annotations

import hashlib
import json
import re
import time
import uuid
from dataclasses import dataclass
from typing import TYPE_CHECKING

from featurestore.disk import commits
from featurestore.disk.commits import Record
from featurestore.disk.storage import STAGING, Storage
from featurestore.errors import DamageError, NotFoundError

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

    @classmethod
    def make(cls, storage: Storage, about: str, fingerprint: str | None = None, entry: str = "") -> Claim:
        """Claim a new entry, or join the unfinished one that has this fingerprint."""
        # No later run can find a claim that has neither, so it is worth keeping only while its writer lives.
        expires = None if fingerprint or entry else time.time() + ABANDONED_SECONDS
        entry = entry or uuid.uuid4().hex[:20]
        key = f"{STAGING}/{fingerprint or entry}.json"
        data = json.dumps({"entry": entry, "about": about, "expires": expires}).encode()
        while not storage.create(key, data):
            if held := read_claim(storage, key):
                return cls(storage, key, held["entry"])
            if storage.get(key) is not None and not read_claim(storage, key):  # damaged, not just released
                storage.delete(key)
        return cls(storage, key, entry)

    def write(self, record: Record, files: dict[str, bytes]) -> Record:
        """Write the entry's files. Returns its record for the commit, with their checksums."""
        record = {**record, "files": {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}}
        for name, data in files.items():
            self.storage.put(entry_key(self.entry, name), data)
        return record

    def release(self) -> None:
        """End the claim. The entry is deleted unless it is live."""
        if self.entry not in commits.latest(self.storage).entries:
            self.storage.delete(entry_key(self.entry))
        self.storage.delete(self.key)


def read_claim(storage: Storage, key: str) -> Record | None:
    try:
        claim = json.loads(storage.get(key) or b"")
        entry_key(claim["entry"])
        return {
            "entry": claim["entry"],
            "about": claim["about"],
            "expires": float(claim.get("expires") or "inf"),
        }
    except (ValueError, KeyError, TypeError, DamageError):
        return None


def damage(storage: Storage, entry: str, owner: str, key: str, fault: str) -> Exception:
    """The error for a bad file, which may only mean that its entry was removed while it was read."""
    if fault == "missing" and entry not in commits.latest(storage).entries:
        return NotFoundError(f"{owner} was removed or replaced, and `gc` has deleted its files. Ask again.")
    return DamageError(
        f"{owner} is damaged: {key} is {fault}. `featurestore verify` lists all damage, and the command "
        "that wrote it recomputes what is lost (`ingest run … --repair`)."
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
    if fault := file_fault(data, record["files"][name]):
        raise damage(storage, entry, owner, key, fault)
    return data or b""


def to_parquet(table: pa.Table) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    sink = pa.BufferOutputStream()
    pq.write_table(table, sink, compression="zstd")
    return sink.getvalue().to_pybytes()


def from_parquet(data: bytes) -> pa.Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    return pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
