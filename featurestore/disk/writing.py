"""Writing a dataset: states by block, then metadata, then the one commit that makes both visible."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from featurestore.dataset import datasets_of
from featurestore.disk import commits
from featurestore.disk.commits import Commit, Record
from featurestore.disk.entries import Claim, entry_key, file_fault, to_parquet
from featurestore.disk.states import BLOCK_ROWS, StatesArray
from featurestore.disk.storage import Storage
from featurestore.disk.tables import summarise
from featurestore.errors import ConflictError
from featurestore.util import digest, now


def states_array(storage: Storage, entry: str, record: Record, owner: str) -> StatesArray:
    shape = record["n_rows"], tuple(record["layers"]), record["width"], record["block_rows"]
    return StatesArray(storage, entry, owner, *shape)


def states_record(*, n_rows: int, layers: Sequence[int], width: int, content: str, **made_by: Any) -> Record:
    """The record of a states entry. `content` is a hash of whatever decides the rows."""
    record = {
        "type": "states",
        "n_rows": n_rows,
        "layers": list(layers),
        "width": width,
        "block_rows": min(BLOCK_ROWS, n_rows),
        **made_by,
    }
    identity = {key: value for key, value in record.items() if key not in ("source", "versions")}
    return {**record, "fingerprint": digest(identity, content)}


def content_hash(*tables: pa.Table) -> str:
    """A hash of the values alone, which Parquet's bytes are not: they name the writer's version."""
    hasher = hashlib.sha256()
    for table in tables:
        for start in range(0, len(table), 4096):
            hasher.update(json.dumps(table.slice(start, 4096).to_pydict()).encode())
    return hasher.hexdigest()


@dataclass(frozen=True)
class NewDataset:
    """Everything about a dataset except its states."""

    name: str
    model: str
    states: Record
    examples: pa.Table
    chains: pa.Table
    label_means: str
    notes: Record  # kept in the metadata entry's record

    def fingerprint(self) -> str:
        tables = (table.drop_columns(["dataset", "model"]) for table in (self.examples, self.chains))
        return digest(self.states["fingerprint"], content_hash(*tables), self.label_means)


class DatasetWriter:
    """One attempt to store a dataset. It takes over the finished blocks of any equal attempt or entry."""

    def __init__(self, storage: Storage, new: NewDataset, replace: bool) -> None:
        self.storage, self.new, self.replace = storage, new, replace
        self.fingerprint = new.fingerprint()
        base = commits.latest(storage)
        self._is_stored(base)
        wanted = new.states["fingerprint"]
        live = [entry for entry, record in base.entries.items() if record.get("fingerprint") == wanted]
        self.is_new = not live
        self._about = f"dataset {new.name!r} of {new.model}"
        self._claim = Claim.make(storage, self._about, wanted, entry=live[0] if live else "")
        self.array = states_array(storage, self._claim.entry, new.states, f"Dataset {new.name!r}")

    def _is_stored(self, commit: Commit) -> bool:
        """Whether the commit has this very dataset. Raises if it has another under the name."""
        new = self.new
        for old in datasets_of(commit):
            if (old.name, old.model) != (new.name, new.model):
                continue
            if old.metadata["fingerprint"] == self.fingerprint:
                return True
            if not self.replace:
                keys = ("weights_id", "dtype", "site", "layers", "prompt", "n_rows")
                changed = [key for key in keys if old.states[key] != new.states[key]]
                what = ", ".join(changed).replace("n_rows", "number of rows") or "text, labels or metadata"
                raise ConflictError(
                    f"{old.title} is already stored with other content or settings ({what}). "
                    "Pass --replace (replace=True) to replace it, or choose another --name."
                )
        return False

    def pending_blocks(self) -> tuple[list[int], list[int]]:
        """Blocks that are not written, and written blocks that are damaged."""
        unwritten = self.array.unwritten_blocks()
        sizes = self.storage.sizes(entry_key(self.array.entry))
        indexes = range(len(self.array.layers))
        begun = [
            block
            for block in range(self.array.n_blocks)
            if any(self.array.chunk_key(block, index) in sizes for index in indexes)
        ]
        damaged = sorted({block for block, _, fault in self.array.faults(begun) if fault != "missing"})
        return sorted(set(unwritten) - set(damaged)), damaged

    def discard(self) -> None:
        """Give up for good. After an interruption, do not call this: the blocks are wanted for a resume."""
        self._claim.release()

    def commit(self) -> bool:
        """Make the dataset visible. False if it already was, perhaps through another writer."""
        new = self.new
        described = {key: new.states[key] for key in ("weights_id", "dtype", "site", "prompt")}
        base = commits.latest(self.storage)
        states = self._claim.write(
            base.entries.get(self.array.entry, new.states), self.array.metadata_files(described)
        )
        claim = Claim.make(self.storage, self._about)
        record = {
            "type": "metadata",
            "fingerprint": self.fingerprint,
            "label_means": new.label_means,
            "n_chains": len(new.chains),
            "created": now(),
            **summarise(new.examples),
            **new.notes,
        }
        files = {"examples.parquet": to_parquet(new.examples), "chains.parquet": to_parquet(new.chains)}
        metadata = claim.write(record, files)
        landed = False

        def change(commit: Commit) -> None:
            nonlocal landed
            landed = not self._is_stored(commit)
            if not landed and self._is_whole(commit):
                commit.entries.update(
                    {self.array.entry: states} if self.array.entry in commit.entries else {}
                )
                return
            written = self.storage.sizes(entry_key(claim.entry))
            if self.array.unwritten_blocks() or len(written) < len(files):
                raise ConflictError(
                    f"Blocks of {new.name!r} were deleted while it was written, probably by "
                    "`gc --unfinished`. Run the same command again."
                )
            commit.entries.update({self.array.entry: states, claim.entry: metadata})
            put_dataset(commit, new.name, new.model, self.array.entry, claim.entry)

        try:
            commits.append(self.storage, f"write {self._about}", change)
        except ConflictError:
            claim.release()  # the states stay claimed, so that --replace need not compute them again
            raise
        claim.release()
        self._claim.release()
        return landed

    def _is_whole(self, commit: Commit) -> bool:
        old = next(d for d in datasets_of(commit) if (d.name, d.model) == (self.new.name, self.new.model))
        return not any(
            file_fault(self.storage.get(entry_key(old.metadata_id, name)), checksum)
            for name, checksum in old.metadata["files"].items()
        )


def drop_dataset(commit: Commit, name: str, model: str) -> None:
    commit.datasets = [item for item in commit.datasets if (item["dataset"], item["model"]) != (name, model)]


def put_dataset(commit: Commit, name: str, model: str, states: str, metadata: str) -> None:
    drop_dataset(commit, name, model)
    commit.datasets.append({"dataset": name, "model": model, "states": states, "metadata": metadata})


def write_entry(
    storage: Storage, about: str, record: Record, files: dict[str, bytes], make_room: Callable[[Commit], None]
) -> None:
    """Commit a small entry. `make_room` removes what it replaces, or raises to refuse."""
    claim = Claim.make(storage, about)
    try:
        record = claim.write({**record, "created": now()}, files)

        def change(commit: Commit) -> None:
            make_room(commit)
            commit.entries[claim.entry] = record

        commits.append(storage, f"write {about}", change)
    finally:
        claim.release()


def write_derived(
    storage: Storage, about: str, kind: str, of: str, record: Record, files: dict[str, bytes]
) -> None:
    """Commit a measurement on the entry `of`, in place of any earlier one. It lives as long as `of` does."""

    def make_room(commit: Commit) -> None:
        if of not in commit.entries:
            raise ConflictError(f"What {about} belongs to was removed or replaced meanwhile. Run it again.")
        for entry, old in list(commit.entries.items()):
            if (old["type"], old.get("kind"), old.get("of")) == ("derived", kind, of):
                del commit.entries[entry]

    write_entry(storage, about, {"type": "derived", "kind": kind, "of": of, **record}, files, make_room)
