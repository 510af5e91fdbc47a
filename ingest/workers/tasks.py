"""The unit of work: filling a few neighbouring blocks, from states that the store holds or else from the model."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, NotFoundError
from featurestore.storage import datasets, objects, records
from featurestore.storage.states import Floats, StatesArray, states_array
from featurestore.writing.dataset_writer import BlockWriter
from ingest.forward.confidence import FIELDS, Confidence
from ingest.forward.extractor import Extractor
from ingest.forward.recording import Recordings
from ingest.models.loading import Model
from ingest.prompts.plan import Plan
from ingest.prompts.tokens import Ints, TokenChain
from ingest.workers.jobs import Advance, Checkpoints, Say

# More blocks in a task share more prefixes; fewer lose less to an interruption, and need less memory.
_TASK_ROWS = 768
_TASK_TOKENS = 8192  # so that a task fills several batches even where every token is a row
_TASK_BYTES = 2**29


@dataclass(frozen=True)
class Held:
    """Rising rows of the new dataset, and the rows of `dataset` that have their states."""

    dataset: datasets.Dataset
    rows: Ints
    old_rows: Ints

    def within(self, start: int, stop: int) -> Held:
        part = slice(*np.searchsorted(self.rows, [start, stop]))
        return Held(self.dataset, self.rows[part], self.old_rows[part])


def _keys(examples: pa.Table, chains: pa.Table) -> pa.Array:
    """A state is decided by the token ids and the tokens read, so a new text or template never matches."""
    hashes = chains["tokens_hash"].take(
        pc.index_in(examples["chain_id"], chains["chain_id"].combine_chunks())
    )
    places = (examples[column].cast(pa.string()) for column in ("token_start", "token_index"))
    return pc.binary_join_element_wise(hashes, *places, ":").combine_chunks()


def find_held(snapshot: Snapshot, plan: Plan, states: records.StatesRecord) -> list[Held]:
    donors = [
        item
        for item in snapshot.datasets
        if all(getattr(item.states, key) == getattr(states, key) for key in ("weights_id", "site", "dtype"))
        and set(states.layers) <= set(item.layers)
        and not (states.hooks or item.states.hooks)
    ]
    if not donors:
        return []
    wanted, held = _keys(plan.examples, plan.chains), []
    missing = np.ones(len(wanted), dtype=bool)
    for donor in donors:
        with suppress(DamageError, NotFoundError):  # then its rows are computed
            keys = _keys(snapshot.examples(donor), snapshot.chains(donor))
            matches = pc.index_in(wanted, keys).fill_null(-1).to_numpy().astype(np.int64)
            if len(rows := np.flatnonzero(missing & (matches >= 0))):
                held.append(Held(donor, rows, matches[rows]))
                missing[rows] = False
    return held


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
    written: frozenset[int],
    workers: int,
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


@dataclass
class Filler:
    """Fills the tasks of one ingest. It loads the model when a row first needs it."""

    location: str
    entry: str
    states: records.StatesRecord
    model: Model
    longest: TokenChain
    checkpoints: Checkpoints | None  # for each block's confidence, if that is to be computed
    recordings: Recordings | None = None  # of responses that this process has just written
    _extractor: Extractor | None = None

    def __call__(
        self, work: Iterable[Task], advance: Advance, say: Say
    ) -> tuple[list[int], dict[int, Confidence]]:
        """Each task is written while the next is computed. Run again, it keeps the chunks that it had written.

        Returns the first row of each chain that had to be run, and each block's confidence if that is wanted.
        """
        array = states_array(objects.connect(self.location), self.entry, self.states, "The new dataset")
        first_rows, by_block = [], {}
        with BlockWriter(array) as writer:
            for task in work:
                states, confidence, computed = self.compute(task, array, advance, say)
                first_rows += computed
                for number, block in enumerate(task.blocks):
                    rows = slice(number * array.block_rows, (number + 1) * array.block_rows)
                    if self.checkpoints and confidence is not None:
                        by_block[block] = confidence[rows]
                        self.checkpoints.put(str(block), confidence[rows].astype("<f8").tobytes())
                    if block not in task.written:
                        writer.write(block, states[rows], block in task.damaged)
                del states
        return first_rows, by_block

    def compute(
        self, task: Task, array: StatesArray, advance: Advance, say: Say
    ) -> tuple[Floats, Confidence | None, list[int]]:
        """The task's (rows, layers, width) states, its confidence, and the first row of each chain that was run."""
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
        confidence = np.empty((stop - start, len(FIELDS))) if self.checkpoints else None
        if chains and self._extractor is None:
            layers, site, model = self.states.layers, self.states.site, self.model
            self._extractor = Extractor(
                model.weights, layers, site, model.batch_tokens, say, confidence=bool(self.checkpoints)
            )
            if all(len(chain.ids) < len(self.longest.ids) for chain in chains):
                self._extractor.try_alone(self.longest)
        if self._extractor and self.recordings:
            self.recordings.run(self._extractor, chains, states, advance, confidence)
        elif self._extractor:
            self._extractor.run(chains, states, advance, confidence)
        return states, confidence, [start + int(chain.rows[0]) for chain in chains]
