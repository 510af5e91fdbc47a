"""The parts that the routes share."""

import threading

from featurestore.store import Store
from featurestore.utils.machine import cache_root
from server.answers.cache import Cache, code_version
from server.answers.jobs import Jobs
from server.limits import Limits
from server.sandbox.runner import Sandbox
from server.web.guards import Problems
from server.web.pool import Pool


class Service:
    def __init__(self, location: str, limits: Limits) -> None:
        self.limits = limits
        self.sandbox = Sandbox(limits)
        self.store = Store(location, sql_runner=self.sandbox.table)
        self.downloads = threading.Semaphore(limits.downloads)
        self.cache = Cache(cache_root() / "answers", limits.cache_bytes)
        self.problems = Problems([self.store.location, str(cache_root())])
        self.jobs = Jobs(self.store, self.cache, limits, self.problems)
        self.sql = Pool("SQL", limits.workers, limits.waiting)
        self.reads = Pool("reads", 2 * limits.workers, 4 * limits.waiting)
        self.model = Pool("texts to score", 1, limits.waiting)  # a monitor is not thread-safe
        self.prompts = Pool("completions", limits.workers, limits.completions)
        code_version()  # of the code that is loaded, whatever happens to the files later

    def close(self) -> None:
        for part in (self.jobs, self.sql, self.reads, self.prompts, self.model, self.sandbox):
            part.close()
