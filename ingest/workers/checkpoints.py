"""Finished work that has no place in the store until its dataset is committed."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

from featurestore.storage.entries import Claim, entry_key, file_fault
from featurestore.storage.objects import Storage, connect
from featurestore.utils.hashing import digest


@dataclass(frozen=True)
class Checkpoints:
    """Files in an entry that is claimed and never committed. `gc` spares it, and `gc --unfinished` deletes it."""

    location: str
    key: str
    entry: str

    @classmethod
    def claim(cls, storage: Storage, about: str, fingerprint: str) -> Checkpoints:
        """With the files of any earlier run that had this fingerprint."""
        claim = Claim.make(storage, about, digest("checkpoints", fingerprint))
        return cls(storage.url, claim.key, claim.entry)

    def put(self, name: str, data: bytes) -> None:
        key = entry_key(self.entry, f"{name}.{hashlib.sha256(data).hexdigest()}")
        connect(self.location).put(key, data)

    def read(self) -> dict[str, bytes]:
        """Every file that is whole, by name."""
        storage, files = connect(self.location), {}
        for file in storage.children(entry_key(self.entry)):
            name, _, checksum = file.rpartition(".")
            data = storage.get(entry_key(self.entry, file))
            if data and not file_fault(data, checksum):
                files[name] = data
        return files

    def release(self) -> None:
        storage = connect(self.location)
        storage.delete(entry_key(self.entry))  # no commit ever names it
        storage.delete(self.key)
