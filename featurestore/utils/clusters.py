"""Starting or joining a Dask cluster."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from featurestore.errors import FeatureStoreError, NotFoundError, needs_extra
from featurestore.utils.machine import cpu_count


@contextmanager
def dask_client(scheduler: str | None, environments: Sequence[dict[str, str]] = ()) -> Iterator[Any]:
    """A client of `scheduler`, or else of a new loopback cluster with one worker for each environment."""
    with needs_extra("distributed"):
        import dask
        from distributed import Client, Nanny, Scheduler, SpecCluster
    with ExitStack() as stack:
        target = scheduler
        if scheduler is None:
            # Dask's default would leave each worker one thread, whatever the number of cores.
            threads = str(max(1, cpu_count() // len(environments)))
            shares = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
            stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": shares}))
            common = {"host": "127.0.0.1", "dashboard": False, "dashboard_address": "127.0.0.1:0"}
            options = {**common, "nthreads": 1, "memory_limit": 0, "silence_logs": logging.ERROR}
            workers = {
                i: {"cls": Nanny, "options": {**options, "env": env}} for i, env in enumerate(environments)
            }
            target = stack.enter_context(
                SpecCluster(workers, {"cls": Scheduler, "options": common}, silence_logs=logging.ERROR)
            )
        try:
            client = Client(target, timeout=30, set_as_default=False)
        except (OSError, ValueError) as error:
            raise NotFoundError(
                f"No Dask scheduler answers at {scheduler} ({error}). Check the address."
            ) from error
        yield stack.enter_context(client)


def shared(client: Any, value: Any) -> Any:
    """An argument that many tasks take, which is sent to the cluster once.

    It is a task's result and not scattered, so the scheduler can make it again if its worker dies.
    """
    return client.submit(lambda: value, pure=False)


def gathered(client: Any, futures: list[Any]) -> list[Any]:
    from distributed import KilledWorker

    try:
        return list(client.gather(futures))
    except KilledWorker as error:
        raise FeatureStoreError(
            "Several workers in turn died on the same task, most likely for lack of memory. Give each more, "
            "or use fewer workers."
        ) from error
