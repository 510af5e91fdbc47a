"""Filling whichever blocks a dataset still lacks, in this process or on a cluster."""

from __future__ import annotations

from typing import Any

import numpy as np

from featurestore.clusters import dask_client
from featurestore.disk.writing import DatasetWriter
from featurestore.errors import InputError, NotFiniteError, NotFoundError
from featurestore.progress import progress, say
from featurestore.snapshot import Snapshot
from ingest import blocks, cluster
from ingest.identity import ModelRef
from ingest.options import RunOptions
from ingest.plan import Plan
from ingest.reuse import find_held


def fill(
    writer: DatasetWriter, plan: Plan, ref: ModelRef, before: Snapshot, options: RunOptions, model: Any
) -> int:
    """Returns how many chains went through the model."""
    array, states = writer.array, writer.new.states
    unwritten, damaged = writer.pending_blocks()
    pending = sorted(unwritten + damaged)
    if not pending:
        return 0
    if len(pending) < array.n_blocks:
        verb = "Resuming" if writer.is_new else "Repairing"
        say(f"{verb}: {array.n_blocks - len(pending)} of {array.n_blocks} blocks are already finished.")
    held = [item for item in find_held(before, plan, states) if item.dataset.states_id != array.entry]
    longest = int(np.argmax(np.diff(plan.ids.edges)))
    (longest_item,) = plan.items(np.flatnonzero(plan.chain_of == longest))
    job = blocks.Job(
        array.storage.url, array.entry, states, ref, options.device, options.batch_tokens, longest_item
    )
    n_rows = sum(len(array.rows_of(block)) for block in pending)
    try:
        with progress(writer.new.name, n_rows, "examples") as advance:
            if options.workers or options.scheduler:
                if ref.loaded or (options.workers and options.scheduler):
                    raise InputError(
                        "Give --workers or --scheduler, not both, and a model that workers can load by name."
                    )
                environments = cluster.gpu_environments(options.workers or 0, options.device)
                with dask_client(options.scheduler, environments) as client:
                    work = blocks.tasks(plan, array, pending, damaged, held, max(2, len(client.nthreads())))
                    rows = cluster.run_on_cluster(client, job, work, advance, say)
            else:
                work = blocks.tasks(plan, array, pending, damaged, held)
                rows = blocks.run_here(blocks.Worker(job, say, model), work, advance)
    except (InputError, NotFoundError) as error:
        # NaN would come again, so nothing is worth keeping. Any other fault leaves finished blocks to resume.
        if isinstance(error, NotFiniteError) or len(array.unwritten_blocks()) == array.n_blocks:
            writer.discard()
        raise
    except KeyboardInterrupt:
        say("Interrupted. Finished blocks are kept, and the same command goes on from them.")
        raise
    return len(np.unique(plan.chain_of[rows]))
