"""A few threads with a short queue. What does not fit is refused, never piled up."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from server.problems import busy

T = TypeVar("T")


class Pool:
    def __init__(self, what: str, workers: int, waiting: int) -> None:
        self._what = what
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix=what)
        self._room = threading.Semaphore(workers + waiting)

    def submit(self, function: Callable[[], T]) -> Future[T]:
        if not self._room.acquire(blocking=False):
            raise busy(self._what)
        future = self._threads.submit(function)
        future.add_done_callback(lambda _: self._room.release())
        return future

    async def run(self, function: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self.submit(function))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
