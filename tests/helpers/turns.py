"""Running writers in turn, switching between them at calls to a store's storage as a seeded generator says."""

import sys
import threading
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from featurestore.storage.objects import S3, Folder

_CALLS = ("get", "put", "create", "children", "sizes", "delete")
_PATIENCE = 120  # seconds, after which a deadlock fails the test


class Killed(BaseException):
    """Raised at each of a writer's calls from some point on, so that it cannot tidy up."""


class _Inline(Executor):
    def __init__(self, *_, **__):
        pass

    def submit(self, function, *arguments):
        future = Future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


class Turns:
    """`after(writer, call, key, result)` sees each call to the storage at `url`, while all writers stand still."""

    def __init__(self, patch, url, rng, after):
        self._url, self._rng, self._after = url, rng, after
        self._own, self._gates = threading.local(), {}
        for kind in (Folder, S3):
            for name in _CALLS:
                patch.setattr(kind, name, self._taking_turns(name, getattr(kind, name)))
        for name, module in list(sys.modules.items()):  # a writer's own threads would not wait their turn
            if (
                name.startswith("featurestore.")
                and vars(module).get("ThreadPoolExecutor") is ThreadPoolExecutor
            ):
                patch.setattr(module, "ThreadPoolExecutor", _Inline)

    def _taking_turns(self, name, method):
        def call(storage, key, *arguments):
            writer = getattr(self._own, "writer", None)
            if writer is None or storage.url != self._url:
                return method(storage, key, *arguments)
            # Races hide where a writer acts on what it read earlier, so pauses there are the likeliest.
            is_decisive = (name, key.partition("/")[0]) in (("create", "commits"), ("delete", "entries"))
            if self._rng.random() < (0.7 if is_decisive else self._haste):
                self._pass_on()
                assert self._gates[writer].acquire(timeout=_PATIENCE)
            if self._own.is_dead or self._rng.random() < 0.001:
                self._own.is_dead = True
                raise Killed
            self._own.writer = None  # the calls within this one, and those of `after`, are not turns
            try:
                self._after(writer, name, key, result := method(storage, key, *arguments))
                return result
            finally:
                self._own.writer = writer

        return call

    def _pass_on(self):
        if self._gates:
            self._rng.choice(list(self._gates.values())).release()

    def run(self, works):
        """What each of these functions raised, or None."""
        self._gates = {writer: threading.Semaphore(0) for writer in range(len(works))}
        self._haste = self._rng.choice([0.005, 0.03, 0.3])

        def live(writer):
            assert self._gates[writer].acquire(timeout=_PATIENCE)
            self._own.writer, self._own.is_dead = writer, False
            try:
                works[writer]()
            finally:
                del self._gates[writer]
                self._pass_on()

        with ThreadPoolExecutor(len(works)) as pool:
            self._pass_on()
            futures = [pool.submit(live, writer) for writer in range(len(works))]
        return [future.exception() for future in futures]
