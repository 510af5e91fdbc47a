"""The unit of work: filling a few neighbouring blocks. One process and a cluster run the same task."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from featurestore.disk.commits import Record
from featurestore.disk.states import Floats, StatesArray
from featurestore.disk.storage import connect
from featurestore.disk.writing import states_array
from featurestore.errors import DamageError, NotFoundError
from ingest.forward import Extractor
from ingest.identity import ModelRef
from ingest.loading import load_model
from ingest.packing import Item
from ingest.plan import Plan
from ingest.reuse import Held

# More blocks in a task share more prefixes; fewer lose less to an interruption, and need less memory.
_TASK_ROWS = 768
_TASK_BYTES = 2**29


@dataclass(frozen=True)
class Job:
    """What all tasks of one ingest share."""

    location: str
    entry: str
    states: Record
    model: ModelRef
    device: str | None
    batch_tokens: int | None
    longest: Item


@dataclass(frozen=True)
class Task:
    blocks: range
    damaged: frozenset[int]  # blocks to write over
    items: list[Item]  # with rows numbered from the first block's
    held: list[Held]


def tasks(
    plan: Plan,
    array: StatesArray,
    pending: Sequence[int],
    damaged: Sequence[int],
    held: list[Held],
    workers: int = 1,
) -> Iterator[Task]:
    block_bytes = array.block_rows * len(array.layers) * array.width * 4
    most = max(1, _TASK_BYTES // block_bytes)
    usual = max(1, min(most, _TASK_ROWS // array.block_rows, len(pending) // (2 * workers - 1)))
    waiting = sorted(pending, reverse=True)
    while waiting:
        first = last = waiting.pop()
        while waiting and waiting[-1] == last + 1 and last - first + 1 < most:
            # A chain that two tasks share is run by both, so a long one extends its task.
            edge = array.rows_of(last).stop
            is_long = plan.chain_of[edge] == plan.chain_of[edge - array.block_rows // 2]
            if last - first + 1 >= usual and not is_long:
                break
            last = waiting.pop()
        start, stop = array.rows_of(first).start, array.rows_of(last).stop
        blocks = range(first, last + 1)
        here = [part for part in (item.within(start, stop) for item in held) if len(part.rows)]
        yield Task(blocks, frozenset(damaged) & set(blocks), plan.items(np.arange(start, stop), start), here)


class Worker:
    """Fills tasks for one job. It loads the model when a row first needs it."""

    def __init__(self, job: Job, say: Callable[[str], None], model: Any = None) -> None:
        self.job, self.say = job, say
        self.array = states_array(connect(job.location), job.entry, job.states, "The new dataset")
        self._model = model
        self._extractor: Extractor | None = None

    def compute(self, task: Task, advance: Callable[[int], None]) -> tuple[Floats, list[int]]:
        """The task's (rows, layers, width) states, and the first row of each chain that had to be run."""
        array = self.array
        start, stop = array.rows_of(task.blocks[0]).start, array.rows_of(task.blocks[-1]).stop
        # Laid out by layer, as the chunks are.
        states = np.empty((len(array.layers), stop - start, array.width), dtype=np.float32).transpose(1, 0, 2)
        missing = np.ones(stop - start, dtype=bool)
        for held in task.held:
            donor = states_array(
                array.storage, held.dataset.states_id, held.dataset.states, held.dataset.title
            )
            part = np.empty((len(held.rows), array.width), dtype=np.float32)
            with suppress(DamageError, NotFoundError):  # then its rows are computed
                for index, layer in enumerate(array.layers):
                    donor.read(held.old_rows, layer, part)
                    states[held.rows - start, index] = part
                missing[held.rows - start] = False
        advance(int((~missing).sum()))
        items = [
            Item(item.ids, item.starts[wanted], item.ends[wanted], item.rows[wanted])
            for item in task.items
            if (wanted := missing[item.rows]).any()
        ]
        if items:
            extractor = self._load()
            if all(len(item.ids) < len(self.job.longest.ids) for item in items):
                extractor.check(self.job.longest)
            extractor.run(items, states, advance)
        return states, [start + int(item.rows[0]) for item in items]

    def write(self, task: Task, states: Floats, block: int) -> None:
        offset = (block - task.blocks[0]) * self.array.block_rows
        self.array.write_block(block, states[offset : offset + self.array.block_rows], block in task.damaged)

    def _load(self) -> Extractor:
        if self._extractor is None:
            job = self.job
            model = (
                self._model
                if self._model is not None
                else load_model(job.model, job.device, job.states["dtype"])
            )
            self._extractor = Extractor(
                model, job.states["layers"], job.states["site"], job.batch_tokens, self.say
            )
        return self._extractor


def run_here(worker: Worker, work: Iterator[Task], advance: Callable[[int], None]) -> list[int]:
    """Run tasks in this process, compressing and writing each while the next is computed."""
    computed: list[int] = []
    with ThreadPoolExecutor(3) as pool:
        writing: list[Future[None]] = []
        for task in work:
            states, rows = worker.compute(task, advance)
            computed += rows
            for future in writing:
                future.result()
            writing = [pool.submit(worker.write, task, states, block) for block in task.blocks]
            del states
        for future in writing:
            future.result()
    return computed
