"""Answers on disk, outside the store. A key names the query, the data and the code, so none goes stale."""

import hashlib
import os
import threading
import uuid
from collections import deque
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import analyses
import featurestore
from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import FeatureStoreError
from featurestore.history.answer import listed
from featurestore.options import inner_types
from featurestore.query import AnyTarget, CompareQuery, NamedApplyQuery, ProjectQuery
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import DerivedRecord, ProbeRecord
from featurestore.utils.hashing import digest
from featurestore.utils.version import versions

_SLICES = ("train", "test", "control")


@cache
def code_version() -> str:
    """Of the source itself, since a checkout changes without a new version number."""
    source = hashlib.sha256()
    for package in (featurestore, analyses):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            source.update(path.read_bytes())
    libraries = versions("numpy", "scipy", "scikit-learn", "duckdb", "altair", "vl-convert-python")
    return digest(source.hexdigest(), libraries)


def _readable(snapshot: Snapshot, query: Any) -> list[Dataset]:
    """The datasets that the slices name. With any other text, all of them: SQL can read the whole catalog."""
    if isinstance(query, CompareQuery):
        return [item for side in query.sides() for item in _readable(snapshot, side)]
    options = dict(query)
    free_text = [
        name
        for name, field in type(query).model_fields.items()
        if str in inner_types(field.annotation) and options[name] != field.default
    ]
    if not set(free_text) <= {*_SLICES, "dataset", "model"}:
        return list(snapshot.datasets)
    try:
        return [
            term.dataset
            for model in listed(query.model) or [None]
            for role in _SLICES
            for name in listed(options.get(role))
            for term in slices.resolve(slices.narrow(snapshot.datasets, query.dataset, model), name)
        ]
    except FeatureStoreError:
        return list(snapshot.datasets)


def _beyond_options(query: Any, snapshot: Snapshot, datasets: list[Dataset]) -> Any:
    """The saved probe that it reads; or whether C was given, where the target may be a number."""
    if isinstance(query, ProjectQuery | NamedApplyQuery):
        probes = snapshot.commit.records(ProbeRecord)
        return [entry for entry, record in probes.items() if record.name == query.probe]
    if isinstance(query, CompareQuery):
        return [_beyond_options(side, snapshot, datasets) for side in query.sides()]
    if isinstance(query, AnyTarget):
        is_plain = query.task == "auto" and query.target == "label"
        return query.sets_C and (not is_plain or any(item.target for item in datasets))
    return None


def answer_key(operation: str, query: Any, snapshot: Snapshot) -> str:
    datasets = _readable(snapshot, query)
    read = [(item.name, item.model, item.states_id, item.metadata_id) for item in datasets]
    sources = {entry for item in read for entry in item[2:]}
    derived = sorted(
        entry for entry, record in snapshot.commit.records(DerivedRecord).items() if record.of in sources
    )
    beyond = _beyond_options(query, snapshot, datasets)
    return digest(operation, dict(query), beyond, read, derived, code_version())


_UNWRITTEN = 64  # answers kept in memory because the disk could not take them


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


class Cache:
    """Servers may share the folder. A damaged or missing file is a miss, and the least used go first."""

    def __init__(self, folder: Path, most_bytes: int) -> None:
        self._folder, self._most_bytes = folder, most_bytes
        self._lock = threading.Lock()
        self._bytes = most_bytes  # unknown until the first write counts them
        self._unwritten: deque[tuple[str, bytes]] = deque(maxlen=_UNWRITTEN)

    def get(self, key: str) -> bytes | None:
        path, data = self._folder / key, b""
        with suppress(OSError):
            data = path.read_bytes()
            os.utime(path)
        return data[32:] if data[:32] == _seal(key, data[32:]) else dict(self._unwritten.copy()).get(key)

    def put(self, key: str, body: bytes) -> None:
        scratch = self._folder / f"{uuid.uuid4().hex}.tmp"
        with suppress(OSError):
            if len(body) <= self._most_bytes // 2:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._make_room(len(body) + 32)
                scratch.write_bytes(_seal(key, body) + body)
                return os.replace(scratch, self._folder / key)
        self._unwritten.append((key, body))
        with suppress(OSError):
            scratch.unlink()

    def _make_room(self, size: int) -> None:
        with self._lock:
            self._bytes += size
            if self._bytes <= self._most_bytes:
                return
            files = []
            for path in self._folder.iterdir():
                with suppress(FileNotFoundError):
                    status = path.stat()
                    files.append((status.st_mtime_ns, status.st_size, path))
            self._bytes = size + sum(file[1] for file in files)
            for _, freed, path in sorted(files):
                if self._bytes <= 0.8 * self._most_bytes:
                    break
                path.unlink(missing_ok=True)
                self._bytes -= freed
