"""Probe questions in progress. Equal questions share one computation, which stops when nobody wants it.

Only the event loop's thread touches the tables here, so they need no lock.
"""

from __future__ import annotations

import asyncio
import json
import threading
import uuid
from collections import deque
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
from featurestore.writing.repository import Repository
from server.answers.cache import Cache
from server.answers.keys import answer_key
from server.limits import Limits
from server.web import schemas
from server.web.pool import Pool
from server.web.problems import Problems, busy

_REMEMBERED = 5000
_UNCACHED = 64  # answers kept in memory while the cache cannot be written
_SHORT = ("auc", "compare")  # these have their own pool, so that a click never waits behind a matrix


@dataclass(eq=False)
class Computation:
    key: str
    state: schemas.State = "queued"
    progress: tuple[int, int] = (0, 0)
    wanted_by: int = 0
    problem: schemas.Problem | None = None
    uncached: bytes | None = None  # the answer, only if the cache could not keep it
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
    ended: asyncio.Event | None = None  # None once it has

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
        if self.ended is not None and seconds:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), seconds)


class Jobs:
    def __init__(self, repository: Repository, cache: Cache, limits: Limits, problems: Problems) -> None:
        self._repository, self._cache, self._limits, self._problems = repository, cache, limits, problems
        self._short = Pool("single questions", limits.workers, limits.waiting)
        self._long = Pool("long questions", limits.workers, limits.waiting)
        self._computing: dict[str, Computation] = {}
        self._unfinished: dict[str, Job] = {}
        self._remembered: dict[str, Job] = {}
        self._uncached: deque[Computation] = deque()
        self._recorded: dict[str, object] = {}

    def _is_new(self, key: str) -> bool:
        """True once for an answer, from any thread. So one from the cache is recorded, but not at each reload."""
        if len(self._recorded) > 20 * _REMEMBERED:
            self._recorded.clear()
        return self._recorded.setdefault(key, mine := object()) is mine

    async def start(self, operation: str, question: Any) -> tuple[Job, bytes | None]:
        """A job, with its answer if that is cached."""

        def look_up() -> tuple[Snapshot, str, bytes | None]:
            snapshot = self._repository.snapshot()
            key = answer_key(operation, question, snapshot)
            if (answer := self._cache.get(key)) is not None and self._is_new(key):
                record(snapshot, OPERATIONS[operation].result.model_validate_json(answer))
            return snapshot, key, answer

        snapshot, key, answer = await run_in_threadpool(look_up)
        if answer is not None:
            return Job(operation, Computation(key, "done"), "hit"), answer
        if len(self._unfinished) >= _REMEMBERED:
            raise busy("jobs")
        source = "shared" if key in self._computing else "miss"
        computation = self._computing.get(key) or self._submit(operation, question, snapshot, key)
        computation.wanted_by += 1
        job = Job(operation, computation, source, ended=asyncio.Event())
        self._unfinished[job.id] = job
        return job, None

    def _submit(self, operation: str, question: Any, snapshot: Snapshot, key: str) -> Computation:
        computation, loop = Computation(key), asyncio.get_running_loop()

        def compute() -> None:
            computation.state = "running"
            try:
                if self._cache.get(key) is None:  # an equal question may have finished since the look-up
                    execution = Execution(report=computation.report, max_rows=self._limits.slice_rows)
                    result = OPERATIONS[operation].run(snapshot, question, execution)
                    self._is_new(key)  # the run has recorded it
                    answer = json.dumps(result.to_dict(), separators=(",", ":"), allow_nan=False).encode()
                    computation.uncached = None if self._cache.put(key, answer) else answer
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
        computation.future = None
        if computation.uncached is not None:
            self._uncached.append(computation)
            if len(self._uncached) > _UNCACHED:
                self._uncached.popleft().uncached = None
        if self._computing.get(computation.key) is computation:
            del self._computing[computation.key]
        for job in [job for job in self._unfinished.values() if job.computation is computation]:
            self._end(job)

    def _end(self, job: Job) -> None:
        del self._unfinished[job.id]
        if job.ended is not None:
            job.ended.set()
        job.ended = None

    def cancel(self, job: Job) -> None:
        if job.state not in ("queued", "running"):
            return
        job.cancelled = True
        self._end(job)
        computation = job.computation
        computation.wanted_by -= 1
        if not computation.wanted_by:
            computation.abandoned.set()
            if computation.future is not None:
                computation.future.cancel()
            self._finish(computation)

    def remember(self, job: Job) -> None:
        """Let `find` know it, until thousands of newer ones have come."""
        self._remembered[job.id] = job
        if len(self._remembered) > 2 * _REMEMBERED:
            for old in list(self._remembered)[:_REMEMBERED]:
                if old not in self._unfinished:
                    del self._remembered[old]

    def find(self, id: str) -> Job:
        if job := self._remembered.get(id) or self._unfinished.get(id):
            return job
        raise NotFoundError("There is no such job: a restart or newer jobs may have ended it. Ask again.")

    def unfinished(self) -> list[Job]:
        return list(self._unfinished.values())

    async def answer(self, job: Job) -> bytes:
        """The JSON of a job that is done."""
        computation = job.computation
        if answer := computation.uncached or await run_in_threadpool(self._cache.get, computation.key):
            return answer
        raise NotFoundError("The job's answer has left the cache. Ask again.")

    def close(self) -> None:
        for job in self.unfinished():
            self.cancel(job)
        self._short.close()
        self._long.close()
