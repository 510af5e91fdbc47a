"""Filling whichever blocks a dataset still lacks, in this process or on a cluster."""

from __future__ import annotations

from typing import Any

import numpy as np

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, NotFiniteError, NotFoundError
from featurestore.utils.progress import progress, say
from featurestore.writing.dataset_writer import DatasetWriter
from ingest.models.identity import ModelRef
from ingest.options import RunOptions
from ingest.prompts.confidence_fields import FIELDS, Confidence
from ingest.prompts.plan import Plan
from ingest.prompts.reuse import find_held
from ingest.workers import cluster, tasks
from ingest.workers.checkpoints import Checkpoints


def fill(
    writer: DatasetWriter,
    plan: Plan,
    ref: ModelRef,
    before: Snapshot,
    options: RunOptions,
    model: Any,
    checkpoints: Checkpoints | None,
) -> tuple[int, Confidence | None]:
    """Returns how many chains went through the model and, given `checkpoints` to keep it in, the confidence."""
    array, states = writer.array, writer.new.states
    unwritten, damaged = writer.pending_blocks()
    saved = checkpoints.read() if checkpoints else {}
    measured = {
        int(name): np.frombuffer(data, "<f8").reshape(-1, len(FIELDS)) for name, data in saved.items()
    }
    unmeasured = set(range(array.n_blocks) if checkpoints else ()) - set(measured)
    pending, written = (
        sorted({*unwritten, *damaged, *unmeasured}),
        frozenset(unmeasured - {*unwritten, *damaged}),
    )
    if not pending:
        return 0, _in_order(measured)
    if len(pending) < array.n_blocks:
        verb = "Resuming" if writer.is_new or checkpoints else "Repairing"
        say(f"{verb}: {array.n_blocks - len(pending)} of {array.n_blocks} blocks are already finished.")
    # Confidence needs a pass, whatever states the store holds.
    donors = [] if checkpoints else find_held(before, plan, states)
    held = [item for item in donors if item.dataset.states_id != array.entry]
    longest = int(np.argmax(np.diff(plan.ids.edges)))
    (longest_chain,) = plan.items(np.flatnonzero(plan.chain_of == longest))
    job = tasks.Job(
        array.storage.url,
        array.entry,
        states,
        ref,
        options.device,
        options.attention,
        options.batch_tokens,
        longest_chain,
        checkpoints,
    )
    n_rows = sum(len(array.rows_of(block)) for block in pending)
    try:
        with progress(writer.new.name, n_rows, "examples") as advance:
            if options.workers or options.scheduler:
                with cluster.connected(options, ref) as client:
                    workers = max(2, len(client.nthreads()))
                    work = tasks.tasks(plan, array, pending, damaged, held, workers, written)
                    filled = cluster.run_on_cluster(client, job, work, advance, say)
            else:
                work = tasks.tasks(plan, array, pending, damaged, held, written=written)
                filled = tasks.run_here(tasks.Worker(job, say, model), work, advance)
    except (InputError, NotFoundError) as error:
        # NaN would come again, so nothing is worth keeping. Any other fault leaves finished blocks to resume.
        if isinstance(error, NotFiniteError) or len(array.unwritten_blocks()) == array.n_blocks:
            writer.discard()
            if checkpoints:
                checkpoints.release()
        raise
    except KeyboardInterrupt:
        say("Interrupted. Finished blocks are kept, and the same command goes on from them.")
        raise
    return len(np.unique(plan.chain_of[filled.computed])), _in_order(measured | filled.confidence)


def _in_order(blocks: dict[int, Confidence]) -> Confidence | None:
    return np.concatenate([blocks[block] for block in sorted(blocks)]) if blocks else None
