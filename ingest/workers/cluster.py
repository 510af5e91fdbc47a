"""Running an ingest's tasks on Dask workers, which write straight to the store."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from featurestore.errors import FeatureStoreError, InputError
from featurestore.storage.objects import connect
from featurestore.utils.clusters import dask_client
from featurestore.utils.hashing import digest
from ingest.models.devices import worker_environments
from ingest.models.identity import ModelRef
from ingest.options import RunOptions
from ingest.workers.tasks import Filled, Job, Task, Worker, run_here

T = TypeVar("T")
Say = Callable[[str], None]

_lock = threading.Lock()  # a worker may have several threads, but it has one model
_current: dict[str, tuple[Any, list[str]]] = {}


@contextmanager
def kept(job: tuple[Any, ...], make: Callable[[Say], T]) -> Iterator[tuple[T, list[str]]]:
    """On a worker: what holds the job's model from one task to the next, and all that it has said."""
    with _lock:
        if (key := digest(job)) not in _current:
            _current.clear()
            heard: list[str] = []
            _current[key] = make(heard.append), heard
        yield _current[key]


def _fill(job: Job, task: Task) -> tuple[tuple[int, Filled], list[str]]:
    """Runs on a worker. A second run of a task, after a worker died, keeps the chunks of the first."""
    # A copy of a store has the same entries, and a cluster outlives an ingest.
    key = (job.location, job.entry, job.device, job.attention, job.batch_tokens, job.checkpoints)
    with kept(key, partial(Worker, job)) as (worker, messages):
        check_visible(job.location)
        n_rows = sum(len(worker.array.rows_of(block)) for block in task.blocks)
        return (n_rows, run_here(worker, [task], lambda _: None)), messages


def check_visible(location: str) -> None:
    if connect(location).get("store.json") is None:
        raise FeatureStoreError(f"A worker cannot see {location}. Use a shared folder or s3://.")


def connected(options: RunOptions, model: ModelRef) -> AbstractContextManager[Any]:
    """A client of the scheduler or the workers that the options ask for."""
    if model.loaded or (options.workers and options.scheduler):
        raise InputError(
            "Give --workers or --scheduler, not both, and a model that workers can load by name."
        )
    return dask_client(options.scheduler, worker_environments(options.workers or 0, options.device))


def run_on_cluster(
    client: Any, job: Job, work: Iterator[Task], advance: Callable[[int], None], say: Say
) -> Filled:
    filled = Filled([], {})
    for n_rows, part in results(client, partial(_fill, job), work, say):
        filled.computed.extend(part.computed)
        filled.confidence.update(part.confidence)
        advance(n_rows)
    return filled


def results(
    client: Any, function: Callable[[Any], tuple[T, list[str]]], work: Iterator[Any], say: Say
) -> Iterator[T]:
    """What the workers make of each task, in any order. `function` also returns messages, each said once."""
    from distributed import KilledWorker, as_completed

    running = as_completed(loop=client.loop)
    said: set[str] = set()

    def top_up() -> None:
        """Tasks are made as they are needed, and workers may still be joining."""
        room = 2 * max(2, len(client.nthreads())) - running.count()
        running.update([client.submit(function, task, pure=False) for task in islice(work, max(room, 0))])

    if not client.nthreads():
        say("Waiting for a worker to join the scheduler.")
    top_up()
    for future in running:
        try:
            result, messages = future.result()
        except KilledWorker as error:
            raise FeatureStoreError(
                "Workers kept dying on one task, most likely for lack of memory. Lower --batch-tokens or "
                "--workers, and run the command again: finished blocks are kept."
            ) from error
        for message in set(messages) - said:
            say(message)
        said.update(messages)
        top_up()
        yield result
