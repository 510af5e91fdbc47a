"""Compressing and writing a dataset's blocks on all cores, while the caller makes the next ones."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from featurestore.storage.states import Floats, StatesArray
from featurestore.utils.machine import cpu_count

_WAITING_BYTES = 2**29
_SPARE_THREADS = 2  # for those that wait on the disk


class BlockWriter:
    """Leaving the `with` waits for every chunk, so that work done before an interruption is kept."""

    def __init__(self, array: StatesArray) -> None:
        self._array = array
        self._pool = ThreadPoolExecutor(cpu_count() + _SPARE_THREADS)
        self._waiting: deque[Future[None]] = deque()
        self._most = max(1, _WAITING_BYTES // (4 * array.block_rows * array.width))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._pool.shutdown()
        if failure is None:
            for future in self._waiting:
                future.result()

    def write(self, block: int, states: Floats, overwrite: bool = False) -> None:
        """`states`, (rows, layers, width), must not change afterwards. Raises what an earlier write raised."""
        for index in range(len(self._array.layers)):
            self._waiting.append(
                self._pool.submit(self._array.write_chunk, block, index, states[:, index], overwrite)
            )
        while self._waiting and (self._waiting[0].done() or len(self._waiting) > self._most):
            self._waiting.popleft().result()
