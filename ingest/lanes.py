"""Running batches side by side on a CPU, where that is faster than giving one batch all the cores."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_MOST_LANES = 4


def lane_count(device: Any) -> int:
    """As many as share torch's threads equally."""
    threads = torch.get_num_threads()
    return max(n for n in range(1, _MOST_LANES + 1) if threads % n == 0) if device.type == "cpu" else 1


@contextmanager
def in_lanes(
    function: Callable[[T], Any], items: Sequence[T], lanes: int
) -> Iterator[Iterator[Callable[[], Any]]]:
    """For each item in turn, a function that returns its result or raises its error."""
    if lanes == 1 or len(items) < lanes:
        yield (partial(function, item) for item in items)
        return
    threads = torch.get_num_threads()

    def run(item: T) -> Any:
        with torch.inference_mode():
            return function(item)

    def results() -> Iterator[Callable[[], Any]]:
        ahead: deque[Future[Any]] = deque()
        for item in items:
            ahead.append(pool.submit(run, item))
            if len(ahead) > lanes + 1:
                yield ahead.popleft().result
        while ahead:
            yield ahead.popleft().result

    torch.set_num_threads(threads // lanes)
    pool = ThreadPoolExecutor(lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,))
    try:
        yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
