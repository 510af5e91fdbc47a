"""The unit of work: filling a few neighbouring blocks. One process and a cluster run the same task."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from featurestore.errors import DamageError, NotFoundError
from featurestore.storage.objects import connect
from featurestore.storage.records import StatesRecord
from featurestore.storage.states import Floats, StatesArray, states_array
from featurestore.writing.dataset_writer import BlockWriter
from ingest.forward.extractor import Extractor
from ingest.models.identity import ModelRef
from ingest.models.loading import load_model
from ingest.prompts.confidence_fields import FIELDS, Confidence
from ingest.prompts.plan import Plan
from ingest.prompts.reuse import Held
from ingest.prompts.token_chains import TokenChain
from ingest.workers.checkpoints import Checkpoints

# More blocks in a task share more prefixes; fewer lose less to an interruption, and need less memory.
_TASK_ROWS = 768
_TASK_TOKENS = 8192  # so that a task fills several batches even where every token is a row
_TASK_BYTES = 2**29


@dataclass(frozen=True)
class Job:
    """What all tasks of one ingest share."""

    location: str
    entry: str
    states: StatesRecord
    model: ModelRef
    device: str | None
    attention: str | None
    batch_tokens: int | None
    longest: TokenChain
    checkpoints: Checkpoints | None = None  # for each block's confidence, if that is to be computed


class Filled(NamedTuple):
    computed: list[int]  # the first row of each chain that had to be run
    confidence: dict[int, Confidence]  # by block


@dataclass(frozen=True)
class Task:
    blocks: range
    damaged: frozenset[int]  # blocks to write over
    chains: list[TokenChain]  # with rows numbered from the first block's
    held: list[Held]
    written: frozenset[int] = frozenset()  # blocks that have their states, and lack only confidence


def tasks(
    plan: Plan,
    array: StatesArray,
    pending: Sequence[int],
    damaged: Sequence[int],
    held: list[Held],
    workers: int = 1,
    written: frozenset[int] = frozenset(),
) -> Iterator[Task]:
    block_bytes = array.block_rows * len(array.layers) * array.width * 4
    most = max(1, _TASK_BYTES // block_bytes)
    rows = max(_TASK_ROWS, _TASK_TOKENS * array.n_rows // len(plan.ids.flat))
    usual = max(1, min(most, rows // array.block_rows, len(pending) // (2 * workers - 1)))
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
        here = [part for part in (each.within(start, stop) for each in held) if len(part.rows)]
        chains = plan.items(np.arange(start, stop), start)
        yield Task(blocks, frozenset(damaged) & set(blocks), chains, here, written & set(blocks))


class Worker:
    """Fills tasks for one job. It loads the model when a row first needs it."""

    def __init__(self, job: Job, say: Callable[[str], None], model: Any = None) -> None:
        self.job, self.say = job, say
        self.array = states_array(connect(job.location), job.entry, job.states, "The new dataset")
        self._model = model
        self._extractor: Extractor | None = None
        self._has_run = False

    def compute(self, task: Task, advance: Callable[[int], None]) -> tuple[Floats, Filled]:
        """The task's (rows, layers, width) states, and what else is known once they are computed."""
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
        chains = [chain.at(wanted) for chain in task.chains if (wanted := missing[chain.rows]).any()]
        values = np.empty((stop - start, len(FIELDS))) if self.job.checkpoints else None
        if chains:
            extractor = self._load()
            if not self._has_run and all(len(chain.ids) < len(self.job.longest.ids) for chain in chains):
                extractor.try_alone(self.job.longest)
            self._has_run = True
            extractor.run(chains, states, advance, values)
        parts = (
            [] if values is None else np.split(values, range(array.block_rows, len(values), array.block_rows))
        )
        confidence = dict(zip(task.blocks, parts, strict=False))
        return states, Filled([start + int(chain.rows[0]) for chain in chains], confidence)

    def _load(self) -> Extractor:
        if self._extractor is None:
            job = self.job
            model = (
                self._model
                if self._model is not None
                else load_model(job.model, job.device, job.states.dtype, job.attention)
            )
            self._extractor = Extractor(
                model,
                job.states.layers,
                job.states.site,
                job.batch_tokens,
                self.say,
                confidence=bool(job.checkpoints),
            )
        return self._extractor


def run_here(worker: Worker, work: Iterable[Task], advance: Callable[[int], None]) -> Filled:
    """Run tasks in this process, writing each while the next is computed."""
    filled, size, checkpoints = Filled([], {}), worker.array.block_rows, worker.job.checkpoints
    with BlockWriter(worker.array) as writer:
        for task in work:
            states, part = worker.compute(task, advance)
            filled.computed.extend(part.computed)
            filled.confidence.update(part.confidence)
            for number, block in enumerate(task.blocks):
                if checkpoints:
                    checkpoints.put(str(block), part.confidence[block].astype("<f8").tobytes())
                if block not in task.written:
                    writer.write(block, states[number * size : (number + 1) * size], block in task.damaged)
            del states
    return filled
