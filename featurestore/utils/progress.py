"""Messages and progress, on standard error."""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_LOG_EVERY_SECONDS = 10
_bar = ContextVar[Any]("progress", default=None)


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class _Lines(io.StringIO):
    """Gives each state of a progress bar a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            say(text.strip())
        return len(text)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], Any]]:
    """Yields a function to call with each amount done. A terminal gets a bar, and a log a line now and then."""
    from tqdm import tqdm

    status = "{n}/{total}{unit}{postfix}, {rate_noinv_fmt}, {remaining} left"
    style: dict[str, Any] = {"bar_format": "{desc}: {bar:30} " + status}
    if not sys.stderr.isatty():
        style = {
            "bar_format": "{desc}: " + status,
            "file": _Lines(),
            "mininterval": _LOG_EVERY_SECONDS,
            "position": 0,
        }
    with tqdm(desc=title, total=total, unit=f" {unit}", miniters=0, smoothing=0, **style) as bar:
        outer = _bar.get()
        _bar.set(bar)
        try:
            yield bar.update
        finally:
            _bar.set(outer)


def show_detail(text: str) -> None:
    """Show this beside the count of this thread's progress, if it has any: for work whose units take long."""
    if (bar := _bar.get()) is not None:
        bar.set_postfix_str(text, refresh=False)
        bar.update(0)
