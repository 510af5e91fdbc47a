"""Running an ingest's tasks on Dask workers, which write straight to the store."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from featurestore.errors import FeatureStoreError
from featurestore.util import digest
from ingest.blocks import Job, Task, Worker

_lock = threading.Lock()  # a worker may have several threads, but it has one model
_current: dict[str, tuple[Worker, list[str]]] = {}


def _fill(job: Job, task: Task) -> tuple[int, list[int], list[str]]:
    """Runs on a worker. A second run of a task, after a worker died, keeps the chunks of the first."""
    with _lock:
        # A copy of a store has the same entries, and a cluster outlives an ingest.
        key = digest(job.location, job.entry, job.device, job.batch_tokens)
        if key not in _current:
            _current.clear()
            heard: list[str] = []
            _current[key] = Worker(job, heard.append), heard
        worker, heard = _current[key]
        if worker.array.storage.get("store.json") is None:
            raise FeatureStoreError(f"A worker cannot see {job.location}. Use a shared folder or s3://.")
        states, computed = worker.compute(task, lambda _: None)
        for block in task.blocks:
            worker.write(task, states, block)
        messages, heard[:] = list(heard), []
        return len(states), computed, messages


def gpu_environments(workers: int, device: str | None) -> list[dict[str, str]]:
    """Variables that give each local worker a card of its own, in turn."""
    import torch

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else [str(card) for card in range(torch.cuda.device_count())]
    if device not in (None, "cuda") or not torch.cuda.is_available():
        return [{} for _ in range(workers)]
    return [{"CUDA_VISIBLE_DEVICES": cards[index % len(cards)]} for index in range(workers)]


def run_on_cluster(
    client: Any, job: Job, work: Iterator[Task], advance: Callable[[int], None], say: Callable[[str], None]
) -> list[int]:
    from distributed import KilledWorker, as_completed

    running = as_completed(loop=client.loop)
    computed: list[int] = []
    said: set[str] = set()

    def top_up() -> None:
        """Tasks are made as they are needed, and workers may still be joining."""
        room = 2 * max(2, len(client.nthreads())) - running.count()
        running.update([client.submit(_fill, job, task, pure=False) for task in islice(work, max(room, 0))])

    if not client.nthreads():
        say("Waiting for a worker to join the scheduler.")
    top_up()
    for future in running:
        try:
            n_rows, rows, messages = future.result()
        except KilledWorker as error:
            raise FeatureStoreError(
                "Workers kept dying on one task, most likely for lack of memory. Lower --batch-tokens or "
                "--workers, and run the command again: finished blocks are kept."
            ) from error
        computed += rows
        advance(n_rows)
        for message in set(messages) - said:
            say(message)
        said.update(messages)
        top_up()
    return computed
