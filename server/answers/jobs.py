"""Probe queries in progress. Equal queries share one computation, which stops when nobody wants it.

Only the event loop's thread changes the tables here, so they need no lock.
"""

from __future__ import annotations

import asyncio
import json
import threading
import uuid
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from starlette.concurrency import run_in_threadpool

from analyses.operations import OPERATIONS
from analyses.operations.recording import record
from analyses.utils.execution import Execution
from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import NotFoundError
from featurestore.history.records import History, paused
from featurestore.store import Store
from server.answers.cache import Cache, answer_key
from server.limits import Limits
from server.web import schemas
from server.web.guards import Problems, busy
from server.web.pool import Pool

_REMEMBERED = 5000
_SHORT = ("auc", "compare")  # these have their own pool, so that a click never waits behind a matrix


@dataclass(eq=False)
class Computation:
    key: str
    state: schemas.State = "queued"
    progress: tuple[int, int] = (0, 0)
    jobs: list[Job] = field(default_factory=list)  # those that still want it
    problem: schemas.Problem | None = None
    future: Future[None] | None = None
    abandoned: threading.Event = field(default_factory=threading.Event)

    def report(self, done: int, total: int) -> None:
        if self.abandoned.is_set():
            raise CancelledError
        self.progress = (done, total)


@dataclass(eq=False)
class Job:
    """One caller's claim on a computation."""

    operation: str
    computation: Computation
    source: str  # hit, shared or miss
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    cancelled: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)

    @property
    def state(self) -> schemas.State:
        return "cancelled" if self.cancelled else self.computation.state

    def describe(self) -> schemas.Job:
        state, (done, total) = self.state, self.computation.progress
        problem = self.computation.problem if state == "failed" else None
        return schemas.Job(
            id=self.id, operation=self.operation, state=state, done=done, total=total, problem=problem
        )

    async def wait(self, seconds: float) -> None:
        if self.state in ("queued", "running") and seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), seconds)


class Jobs:
    def __init__(self, store: Store, cache: Cache, limits: Limits, problems: Problems) -> None:
        self._store, self._cache, self._limits, self._problems = store, cache, limits, problems
        self._short = Pool("single queries", limits.workers, limits.waiting)
        self._long = Pool("long queries", limits.workers, limits.waiting)
        self._computing: dict[str, Computation] = {}
        self._remembered: dict[str, Job] = {}
        self._recorded: dict[str, object] = {}
        self._history = History(store.storage)  # a result that it has is not recorded again

    def _is_new(self, key: str) -> bool:
        """True once for an answer, from any thread. So the history is not searched at each reload."""
        if len(self._recorded) > 20 * _REMEMBERED:
            self._recorded.clear()
        return self._recorded.setdefault(key, mine := object()) is mine

    async def start(self, operation: str, query: Any) -> tuple[Job, bytes | None]:
        """A job, with its answer if that is cached."""

        def look_up() -> tuple[Snapshot, str, bytes | None]:
            snapshot = self._store.snapshot()
            key = answer_key(operation, query, snapshot)
            if (answer := self._cache.get(key)) is not None and self._is_new(key):
                record(snapshot, OPERATIONS[operation].read(answer), self._history)
            return snapshot, key, answer

        snapshot, key, answer = await run_in_threadpool(look_up)
        if answer is not None:
            return Job(operation, Computation(key, "done"), "hit"), answer
        if len(self.unfinished()) >= _REMEMBERED:
            raise busy("jobs")
        source = "shared" if key in self._computing else "miss"
        computation = self._computing.get(key) or self._submit(operation, query, snapshot, key)
        computation.jobs.append(job := Job(operation, computation, source))
        self.remember(job)
        return job, None

    def _submit(self, operation: str, query: Any, snapshot: Snapshot, key: str) -> Computation:
        computation, loop = Computation(key), asyncio.get_running_loop()

        def compute() -> None:
            computation.state = "running"
            try:
                if self._cache.get(key) is None:  # an equal query may have finished since the look-up
                    execution = Execution(report=computation.report, max_rows=self._limits.slice_rows)
                    with paused():
                        result = OPERATIONS[operation].run(snapshot, query, execution)
                    if self._is_new(key):
                        record(snapshot, result, self._history)
                    answer = json.dumps(result.to_dict(), separators=(",", ":"), allow_nan=False).encode()
                    self._cache.put(key, answer)
                computation.state = "done"
            except CancelledError:
                computation.state = "cancelled"
            except Exception as error:  # kept as text: its traceback holds the states
                computation.problem, computation.state = self._problems.of(error), "failed"
            with suppress(RuntimeError):  # the server has stopped
                loop.call_soon_threadsafe(self._finish, computation)

        pool = self._short if operation in _SHORT else self._long
        computation.future = pool.submit(compute, computation.abandoned)
        self._computing[key] = computation
        return computation

    def _finish(self, computation: Computation) -> None:
        if self._computing.get(computation.key) is computation:
            del self._computing[computation.key]
        for job in computation.jobs:
            job.ended.set()
        computation.jobs, computation.future = [], None

    def cancel(self, job: Job) -> None:
        if job.state not in ("queued", "running"):
            return
        job.cancelled, computation = True, job.computation
        job.ended.set()
        computation.jobs.remove(job)
        if not computation.jobs and computation.future:
            computation.abandoned.set()
            computation.future.cancel()
            self._finish(computation)

    def remember(self, job: Job) -> None:
        """Let `find` know it, until thousands of newer ones have come."""
        self._remembered[job.id] = job
        if len(self._remembered) > 2 * _REMEMBERED:
            for old in list(self._remembered.values())[:_REMEMBERED]:
                if old.state not in ("queued", "running"):
                    del self._remembered[old.id]

    def find(self, id: str) -> Job:
        if job := self._remembered.get(id):
            return job
        raise NotFoundError("There is no such job: a restart or newer jobs may have ended it. Ask again.")

    def unfinished(self) -> list[Job]:
        return [job for computation in self._computing.values() for job in computation.jobs]

    def answer(self, job: Job) -> bytes:
        """The JSON of a job that is done."""
        if answer := self._cache.get(job.computation.key):
            return answer
        raise NotFoundError("The job's answer has left the cache. Ask again.")

    def close(self) -> None:
        for job in self.unfinished():
            self.cancel(job)
        self._short.close()
        self._long.close()
