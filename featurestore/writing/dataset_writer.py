"""Writing a dataset: states by block, then metadata, then the one commit that makes both visible."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, Self

import pyarrow as pa

from featurestore.errors import ConflictError
from featurestore.storage import commits
from featurestore.storage.commits import Commit, now
from featurestore.storage.datasets import Dataset, find_dataset
from featurestore.storage.entries import Claim, delete_entries, entry_key, file_fault, mend_files
from featurestore.storage.objects import Storage
from featurestore.storage.records import MetadataRecord, Record, StatesRecord
from featurestore.storage.states import BLOCK_ROWS, Floats, StatesArray, states_array
from featurestore.storage.tables import summarise
from featurestore.utils.hashing import digest
from featurestore.utils.machine import cpu_count
from featurestore.writing.baseline_scores import Scores, metadata_entry, say_dropped
from featurestore.writing.small_entries import admit, publish


def states_record(
    *, n_rows: int, layers: Sequence[int], width: int, content: str, **made_by: Any
) -> StatesRecord:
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
    return StatesRecord.model_validate({**record, "fingerprint": digest(identity, content), "sealed": True})


def content_hash(*tables: pa.Table) -> str:
    """A hash of the values alone, which Parquet's bytes are not: they name the writer's version."""
    hasher = hashlib.sha256()
    for table in tables:
        for start in range(0, len(table), 4096):
            for piece in _json_pieces(table.slice(start, 4096)):
                hasher.update(piece.encode())
    return hasher.hexdigest()


def _json_pieces(table: pa.Table) -> Iterator[str]:
    """`json.dumps(table.to_pydict())`, without ever holding all of a column of long texts."""
    for number, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        yield ("], " if number else "{") + f"{json.dumps(name)}: ["
        step = max(1, len(column) * 2**22 // max(column.nbytes, 1))
        for start in range(0, len(column), step):
            yield (", " if start else "") + json.dumps(column.slice(start, step).to_pylist())[1:-1]
    yield "]}"


@dataclass(frozen=True)
class NewDataset:
    """Everything about a dataset except its states."""

    name: str
    model: str
    states: StatesRecord
    examples: pa.Table
    chains: pa.Table
    label_means: str
    notes: dict[str, Any]  # more fields of the metadata entry's record
    confidence: str | None = None  # a hash of what decides the fields of confidence that `examples` will get

    def fingerprint(self, with_confidence: bool = True) -> str:
        """Rounding moves the values of confidence, so what decides them stands for them."""
        tables = (table.drop_columns(["dataset", "model"]) for table in (self.examples, self.chains))
        target = [self.notes["target"].stored()] if "target" in self.notes else []
        content = digest(self.states.fingerprint, content_hash(*tables), self.label_means, *target)
        return digest(content, self.confidence) if self.confidence and with_confidence else content


class DatasetWriter:
    """One attempt to store a dataset. It takes over the finished blocks of any equal attempt or entry."""

    def __init__(self, storage: Storage, new: NewDataset, replace: bool) -> None:
        self.storage, self.new, self.replace = storage, new, replace
        self.fingerprint = new.fingerprint()
        base = commits.latest(storage)
        self._stored(base)
        wanted, old = new.states.fingerprint, find_dataset(base, new.name, new.model)
        equal = [
            entry for entry, record in base.records(StatesRecord).items() if record.fingerprint == wanted
        ]
        # After a copy, several entries can have these states. A repair must go to the dataset's own.
        live = old.states_id if old and old.states_id in equal else next(iter(equal), "")
        self.is_new = not live
        self._about = f"dataset {new.name!r} of {new.model}"
        self._claim = Claim.make(storage, self._about, None if live else wanted, entry=live)
        self._states = base.record(live, StatesRecord) if live else new.states
        self.array = states_array(storage, self._claim.entry, self._states, f"Dataset {new.name!r}")

    def matches(self, old: Dataset) -> bool:
        """Whether `old` is this dataset, but for any new labels that are to stay."""
        return self.fingerprint in (
            old.metadata.origin.fingerprint,
            old.metadata.as_written(self.replace).fingerprint,
        )

    def _stored(self, commit: Commit) -> Dataset | None:
        """This very dataset, if the commit has it. Raises if it has another under the name."""
        new, old = self.new, find_dataset(commit, self.new.name, self.new.model)
        if old is None or self.matches(old):
            return old
        if self.replace or old.metadata.origin.fingerprint == new.fingerprint(with_confidence=False):
            return None
        keys = ("weights_id", "dtype", "site", "layers", "prompt", "n_rows")
        changed = [key for key in keys if getattr(old.states, key) != getattr(new.states, key)]
        if old.metadata.label_means != new.label_means:
            changed.append("meaning of label 1")
        what = ", ".join(changed).replace("n_rows", "number of rows") or "text, labels or metadata"
        raise ConflictError(
            f"{old.title} is already stored with other content or settings ({what}). "
            "Pass --replace (replace=True) to replace it, or choose another --name."
        )

    def pending_blocks(self) -> tuple[list[int], list[int]]:
        """Blocks that are not written, and written blocks that are damaged."""
        unwritten = self.array.unwritten_blocks()
        sizes = self.storage.sizes(entry_key(self.array.entry))
        begun = {block for block, index in self.array.places() if self.array.chunk_key(block, index) in sizes}
        damaged = sorted({block for block, _, fault in self.array.faults(begun) if fault != "missing"})
        return sorted(set(unwritten) - set(damaged)), damaged

    def discard(self) -> None:
        """Give up for good. After an interruption, do not call this: the blocks are wanted for a resume."""
        self._claim.release()
        if self.is_new and self.storage.children(entry_key(self.array.entry)):
            delete_entries(self.storage, {self.array.entry})

    def commit(
        self,
        examples: pa.Table | None = None,
        beside_states: Mapping[str, bytes] | None = None,
        scores: Mapping[str, Scores] | None = None,
    ) -> bool:
        """Make the dataset visible. False if it already was, perhaps through another writer.

        `examples` are the rows with their confidence. `beside_states` are more files of the states' entry.
        """
        new, entry = self.new if examples is None else replace(self.new, examples=examples), self.array.entry
        files = {**self.array.metadata_files(new.states), **(beside_states or {})}
        held = commits.latest(self.storage).entries.get(entry, None if self.is_new else self._states)
        if held is None:
            states: Record = self._claim.write(self._states, files)
        else:
            states, _ = mend_files(self.storage, entry, held, files.__getitem__)
        metadata = MetadataRecord(
            fingerprint=self.fingerprint,
            label_means=new.label_means,
            n_chains=len(new.chains),
            created=now(),
            **summarise(new.examples),
            **({"confidence": new.confidence} if new.confidence else {}),
            **new.notes,
        )
        metadata, tables = metadata_entry(metadata, new.examples, new.chains, scores or {})
        landed, replaced = False, None

        def place(commit: Commit, metadata_id: str) -> bool:
            nonlocal landed, replaced
            stored, replaced = self._stored(commit), find_dataset(commit, new.name, new.model)
            landed = stored is None
            is_wanted = stored is None or not self._has_its_tables(stored)
            if entry in commit.entries:
                if states != held:  # it has written files, perhaps with other libraries than before
                    commit.put_entry(entry, commit.entries[entry].model_copy(update={"files": states.files}))
            elif is_wanted:
                admit(self.storage, commit, entry, states)
            if is_wanted:
                commit.put_dataset(new.name, new.model, entry, metadata_id)
            return is_wanted

        # If this is refused, the states stay claimed, so that --replace need not compute them again.
        publish(self.storage, self._about, metadata, tables, place)
        self._claim.release()
        if landed and replaced:
            say_dropped(replaced, metadata)
        return landed

    def _has_its_tables(self, old: Dataset) -> bool:
        is_whole = not any(
            file_fault(self.storage.get(entry_key(old.metadata_id, name)), checksum)
            for name, checksum in old.metadata.files.items()
        )
        if not is_whole and old.metadata.origin.fingerprint != self.fingerprint:
            raise ConflictError(
                f"{old.title} was relabelled, and its tables are damaged. Copy it from a backup, or pass "
                "--replace to bring back the source's labels and then relabel it again."
            )
        return is_whole


_WAITING_BYTES = 2**29
_SPARE_THREADS = 2  # for those that wait on the disk


class BlockWriter:
    """Leaving the `with` waits for every chunk, so that work done before an interruption is kept."""

    def __init__(self, array: StatesArray) -> None:
        self._array = array
        self._pool = ThreadPoolExecutor(cpu_count() + _SPARE_THREADS)
        self._waiting: deque[Future[None]] = deque()
        self._most = max(1, _WAITING_BYTES // (4 * array.block_rows * array.width))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._pool.shutdown()
        if failure is None:
            for future in self._waiting:
                future.result()

    def write(self, block: int, states: Floats, overwrite: bool = False) -> None:
        """`states`, (rows, layers, width), must not change afterwards. Raises what an earlier write raised."""
        for index in range(len(self._array.layers)):
            self._waiting.append(
                self._pool.submit(self._array.write_chunk, block, index, states[:, index], overwrite)
            )
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > self._most):
            self._waiting.popleft().result()
