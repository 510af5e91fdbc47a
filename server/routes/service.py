"""The parts that the routes share."""

from __future__ import annotations

import os
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from featurestore.errors import InputError
from featurestore.store import Store
from featurestore.utils.machine import cache_dir
from featurestore.utils.progress import say
from server.answers.cache import Cache
from server.answers.jobs import Jobs
from server.answers.keys import code_version
from server.limits import Limits
from server.sandbox.runner import Sandbox
from server.web.pool import Pool
from server.web.problems import Problems


class Service:
    def __init__(self, location: str, limits: Limits) -> None:
        self.limits = limits
        self.sandbox = Sandbox(limits)
        self.store = Store(location, sql_runner=self.sandbox.table)
        self.downloads = threading.Semaphore(limits.downloads)
        self._temporary: tempfile.TemporaryDirectory[str] | None = None
        folder = self._cache_folder()
        self.cache = Cache(folder, limits.cache_bytes)
        self.problems = Problems([self.store.location, str(folder.parent)])
        self.jobs = Jobs(self.store, self.cache, limits, self.problems)
        self.sql = Pool("SQL", limits.workers, limits.waiting)
        self.reads = Pool("reads", 2 * limits.workers, 4 * limits.waiting)
        self.model = Pool("texts to score", 1, limits.waiting)  # a monitor is not thread-safe
        code_version()  # of the code that is loaded, whatever happens to the files later

    def _cache_folder(self) -> Path:
        with suppress(InputError):
            if os.access(folder := cache_dir("answers"), os.W_OK):
                return folder
        say("Warning: answers will not outlast this server. Set FEATURESTORE_CACHE to a writable folder.")
        self._temporary = tempfile.TemporaryDirectory(prefix="featurestore-")
        return Path(self._temporary.name) / "answers"

    def close(self) -> None:
        for part in (self.jobs, self.sql, self.reads, self.model, self.sandbox):
            part.close()
        if self._temporary is not None:
            self._temporary.cleanup()
