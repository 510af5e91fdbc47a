"""Running a job's tasks in this process or on Dask workers, and keeping what they finish in the store."""

from __future__ import annotations

import hashlib
import json
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from featurestore.errors import FeatureStoreError, InputError
from featurestore.storage.entries import Claim, entry_key, file_fault
from featurestore.storage.objects import Storage, connect
from featurestore.utils.clusters import dask_client
from featurestore.utils.hashing import digest
from featurestore.utils.progress import progress, say
from ingest.models.devices import worker_environments
from ingest.models.identity import ModelRef
from ingest.prompts.request import Request

T = TypeVar("T")
Say = Callable[[str], None]
Advance = Callable[[int], None]
# Does some tasks. A worker keeps it, and so its model, between them.
Job = Callable[[Iterable[Any], Advance, Say], T]
# Is given items by their keys. Yields each key with its result, which JSON can hold, in any order.
Compute = Callable[[dict[str, Any], Say], Iterable[tuple[str, Any]]]

_TASK_ITEMS = 512
_SAVED_EVERY_SECONDS = 2

_lock = threading.Lock()  # a worker may have several threads, but it has one model
_current: dict[
    str, tuple[Job[Any], list[str]]
] = {}  # on a worker: the job by its id, and all that it has said


@dataclass(frozen=True)
class Checkpoints:
    """Finished work that has no place in the store until its dataset is committed.

    It lies in an entry that is claimed and never committed, which `gc` spares and `gc --unfinished` deletes.
    """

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

    def values(self) -> dict[str, Any]:
        """The results that `resumed` has saved, by key. A file whose name is a number is a block's, and not its."""
        parts = (json.loads(data) for name, data in self.read().items() if not name.isdigit())
        return {key: value for part in parts for key, value in part.items()}

    def release(self) -> None:
        storage = connect(self.location)
        storage.delete(entry_key(self.entry))  # no commit ever names it
        storage.delete(self.key)


class Work(NamedTuple):
    """Where a job runs, with which model, and for which store."""

    options: Any  # with `device`, `workers` and `scheduler`
    ref: ModelRef | None
    location: str

    @classmethod
    def of(cls, request: Request) -> Work:
        return cls(request.options, request.ref, request.before.storage.url)


@dataclass(frozen=True)
class _Saving:
    """A job whose results are saved every few seconds, and when it is interrupted."""

    compute: Compute
    checkpoints: Checkpoints

    def __call__(self, tasks: Iterable[dict[str, Any]], advance: Advance, say: Say) -> dict[str, Any]:
        items = {key: item for task in tasks for key, item in task.items()}
        values, unsaved, saved_at = dict[str, Any](), dict[str, Any](), time.monotonic()

        def save() -> None:
            if unsaved:
                self.checkpoints.put(f"from-{digest(min(unsaved))}", json.dumps(unsaved).encode())
                unsaved.clear()

        try:
            for key, value in self.compute(items, say):
                values[key] = unsaved[key] = value
                if time.monotonic() - saved_at >= _SAVED_EVERY_SECONDS:
                    save()
                    saved_at = time.monotonic()
                advance(1)
        finally:
            save()
        return values


def resumed(
    work: Work, compute: Compute, items: dict[str, Any], checkpoints: Checkpoints, title: str, unit: str
) -> dict[str, Any]:
    """Each item's result by its key, from an interrupted run or else from `compute`. Neighbours share a task."""
    saved = checkpoints.values()
    values = {key: saved[key] for key in items if key in saved}
    if values:
        say(f"Resuming: {len(values)} {unit} are already finished.")
    missing = [key for key in items if key not in values]

    def tasks(workers: int) -> Iterator[dict[str, Any]]:
        size = min(_TASK_ITEMS, -(-len(missing) // workers))
        for start in range(0, len(missing), size):
            yield {key: items[key] for key in missing[start : start + size]}

    try:
        job = _Saving(compute, checkpoints)
        for part in results(work, job, tasks, title, len(missing), unit) if missing else ():
            values |= part
    except FeatureStoreError:
        if not checkpoints.read():
            checkpoints.release()
        raise
    return values


def results(
    work: Work, job: Job[T], tasks: Callable[[int], Iterator[Any]], title: str, total: int, unit: str
) -> list[T]:
    """What the job makes of its tasks, in any order. `tasks` is given the number of workers."""
    options = work.options
    try:
        with progress(title, total, unit) as advance:
            if not (options.workers or options.scheduler):
                return [job(tasks(1), advance, say)]
            if (work.ref and work.ref.loaded) or (options.workers and options.scheduler):
                raise InputError(
                    "Give --workers or --scheduler, not both, and a model that workers can load by name."
                )
            with dask_client(
                options.scheduler, worker_environments(options.workers or 0, options.device)
            ) as client:
                function = partial(_on_worker, uuid.uuid4().hex, work.location, job)
                return list(_on_cluster(client, function, tasks(max(2, len(client.nthreads()))), advance))
    except KeyboardInterrupt:
        say("Interrupted. Finished work is kept, and the same command goes on from it.")
        raise


def _on_worker(job_id: str, location: str, job: Job[T], task: Any) -> tuple[T, int, list[str]]:
    if connect(location).get("store.json") is None:
        raise FeatureStoreError(f"A worker cannot see {location}. Use a shared folder or s3://.")
    with _lock:
        if job_id not in _current:
            _current.clear()
            _current[job_id] = job, []
        (job, messages), counts = _current[job_id], list[int]()
        return job([task], counts.append, messages.append), sum(counts), messages


def _on_cluster(
    client: Any, function: Callable[[Any], Any], tasks: Iterator[Any], advance: Advance
) -> Iterator[Any]:
    from distributed import KilledWorker, as_completed

    running, said = as_completed(loop=client.loop), set[str]()

    def top_up() -> None:
        """Tasks are made as they are needed, and workers may still be joining."""
        room = 2 * max(2, len(client.nthreads())) - running.count()
        running.update([client.submit(function, task, pure=False) for task in islice(tasks, max(room, 0))])

    if not client.nthreads():
        say("Waiting for a worker to join the scheduler.")
    top_up()
    for future in running:
        try:
            result, count, messages = future.result()
        except KilledWorker as error:
            raise FeatureStoreError(
                "Workers kept dying on one task, most likely for lack of memory. Lower --batch-tokens or "
                "--workers, and run the command again: finished blocks are kept."
            ) from error
        for message in set(messages) - said:
            say(message)
        said.update(messages)
        advance(count)
        top_up()
        yield result
