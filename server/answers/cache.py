"""Answers on disk, outside the store. A key names all that its answer depends on, so none goes stale."""

from __future__ import annotations

import hashlib
import os
import threading
import uuid
from collections import deque
from contextlib import suppress
from pathlib import Path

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
