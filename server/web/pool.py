"""A few threads with a short queue. What does not fit is refused, never piled up."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar

from starlette.requests import Request

from server.web.guards import Refusal, busy

T = TypeVar("T")
# In a pool's thread: it is set once nobody waits for the work any more. Long work looks at it now and then.
abandoned: ContextVar[threading.Event] = ContextVar("abandoned")


async def hung_up(request: Request) -> None:
    """Returns when the caller closes the connection."""
    while (await request.receive())["type"] != "http.disconnect":
        pass


class Pool:
    def __init__(self, what: str, workers: int, waiting: int) -> None:
        self._what = what
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix=what)
        self._room = threading.Semaphore(workers + waiting)
        self._repeated: set[Callable[[], bool]] = set()

    def submit(self, function: Callable[[], T], unwanted: threading.Event) -> Future[T]:
        """`function` finds `unwanted` in `abandoned`."""

        def work() -> T:
            abandoned.set(unwanted)
            return function()

        if not self._room.acquire(blocking=False):
            raise busy(self._what)
        future = self._threads.submit(work)
        future.add_done_callback(lambda _: self._room.release())
        return future

    def repeat(self, step: Callable[[], bool]) -> None:
        """For a pool of one thread: call `step` in turn with the other work, until it returns False."""

        def take_turn() -> None:
            self._repeated.discard(step)
            if step():
                queue()

        def queue() -> None:
            if step not in self._repeated:
                self._repeated.add(step)
                with suppress(RuntimeError):  # the pool is closed
                    self._threads.submit(take_turn)

        self._threads.submit(queue)

    async def run(self, function: Callable[[], T], request: Request | None = None) -> T:
        """The work is abandoned if the server stops, or if the caller of `request` hangs up."""
        unwanted = threading.Event()
        work = asyncio.wrap_future(self.submit(function, unwanted))
        watcher: asyncio.Future[Any] = asyncio.create_task(hung_up(request)) if request else asyncio.Future()
        try:
            await asyncio.wait([work, watcher], return_when=asyncio.FIRST_COMPLETED)
            if not work.done():
                raise Refusal(499, "InputError", "The caller hung up.")
            return work.result()
        finally:
            unwanted.set()
            work.cancel()
            watcher.cancel()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
