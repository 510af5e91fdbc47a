"""Threads, progress, cancellation and limits for one query."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, Self, TypeVar

from featurestore.errors import LimitError
from featurestore.utils.machine import cpu_count

T = TypeVar("T")
R = TypeVar("R")

_CHAIN_ROWS = 100  # times `max_rows`, in a query about whole chains

_lock = threading.Lock()
_running: list["Execution"] = []
_limits: list[Any] = []
_thread = threading.local()


@cache
def _blas() -> Any:
    import scipy.linalg  # noqa: F401  (its BLAS must be loaded to be found)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@dataclass(frozen=True)
class Tuning:
    """The sizes at which a fit changes its method. Every method reaches the same optimum."""

    float32_flops: float = 1.5e8  # a Gram matrix that costs less is made in float64, without trying float32
    costly_hessian_flops: float = 1e11  # a Hessian that costs more is kept for more of Newton's steps
    panel_values: int = 2**23  # in one panel of a tall matrix
    matrix_bytes: int = 2**28  # a larger standardised matrix is made again on each pass
    states_bytes: int = 3 * 2**28  # more states than this are read from the store on each pass


class Execution:
    """Inside `with`, BLAS has one thread, and whole fits run side by side: that is several times faster.

    `report(done, total)` is called from any thread, often, and may raise to cancel the query. `max_rows`
    refuses larger slices. `client` is a Dask client for a sweep's or matrix's layers.
    """

    def __init__(
        self,
        threads: int | None = None,
        report: Callable[[int, int], None] | None = None,
        max_rows: int | None = None,
        client: Any = None,
        tuning: Tuning | None = None,
    ) -> None:
        self.threads = threads or cpu_count()
        self.client, self.tuning = client, tuning or Tuning()
        self.fitted: dict[str, Any] | None = None  # a study keeps its probes here, for its later queries
        self._report, self._max_rows = report, max_rows
        self._done = self._total = 0

    def __enter__(self) -> Self:
        with _lock:  # the limit is the whole process's, so the last query to finish lifts it
            if not _running:
                _limits.append(_blas().limit(limits=1, user_api="blas"))
            _running.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _lock:
            _running.remove(self)
            if not _running:
                _limits.pop().restore_original_limits()

    def admit(self, name: str, n_rows: int, n_chains: int | None = None) -> None:
        """A query about whole chains gives their number. It is those that count, and its rows are streamed."""
        sizes = (
            [(n_rows, "rows", 1)]
            if n_chains is None
            else [(n_chains, "chains", 1), (n_rows, "rows", _CHAIN_ROWS)]
        )
        for count, what, factor in sizes:
            if self._max_rows is not None and count > factor * self._max_rows:
                raise LimitError(
                    f"Slice {name!r} has {count} {what}, and the limit here is {factor * self._max_rows}. "
                    "Narrow it with a where condition, or ask the store's files directly."
                )

    def expect(self, steps: int) -> None:
        with _lock:
            self._total += steps
        self.advance(0)

    def advance(self, steps: int = 1) -> None:
        with _lock:
            self._done += steps
            done, total = self._done, max(self._done, self._total)
        if self._report:
            self._report(done, total)

    def map(self, function: Callable[[T], R], items: Sequence[T], most: int | None = None) -> list[R]:
        """Inside one of another map's last items, it is helped by the threads that have nothing left to do.

        No more threads work than that map allowed, so its bound on memory holds.
        """
        spare: ThreadPoolExecutor | None = getattr(_thread, "spare", None)
        if spare is None or len(items) < 2:
            return list(self.stream(function, items, most, ahead=len(items)))
        offered = [spare.submit(self._step, function, item) for item in items]
        try:
            done = {i: self._step(function, items[i]) for i, future in enumerate(offered) if future.cancel()}
            return [done[i] if i in done else future.result() for i, future in enumerate(offered)]
        finally:
            for future in offered:
                future.cancel()

    def _step(self, function: Callable[[T], R], item: T, spare: ThreadPoolExecutor | None = None) -> R:
        before, _thread.spare = getattr(_thread, "spare", None), spare
        try:
            self.advance(0)
            return function(item)
        finally:
            _thread.spare = before

    def stream(
        self, function: Callable[[T], R], items: Sequence[T], most: int | None = None, ahead: int = 0
    ) -> Iterator[R]:
        """Results in order, with `ahead` more than the threads under way. In another call's thread it starts none."""
        threads = min(self.threads, len(items), self.threads if most is None else most)
        if threads <= 1 or getattr(_thread, "is_worker", False):
            yield from (self._step(function, item) for item in items)
            return
        pool = ThreadPoolExecutor(threads, initializer=lambda: setattr(_thread, "is_worker", True))
        waiting: deque[Future[R]] = deque()
        try:
            for index, item in enumerate(items):
                is_late = ahead and index >= len(items) - threads
                waiting.append(pool.submit(self._step, function, item, pool if is_late else None))
                if len(waiting) > threads + ahead:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
