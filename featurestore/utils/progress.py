"""Messages and progress, on standard error."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

_LOG_EVERY_SECONDS = 10


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with each amount done. A terminal gets a bar, and a log a line now and then."""
    began, done, logged = time.monotonic(), 0, 0.0

    def status(amount: int) -> str:
        nonlocal done
        done += amount
        rate = done / max(time.monotonic() - began, 1e-9)
        left = timedelta(seconds=round(max(total - done, 0) / rate)) if rate else "?"
        return f"{done}/{total} {unit}, {rate:.1f} {unit}/s, {left} left"

    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[status]}"),
        )
        with Progress(*columns, console=Console(stderr=True)) as bar:
            task = bar.add_task(title, total=total, status="starting")
            yield lambda amount: bar.update(task, advance=amount, status=status(amount))
        return

    def log(amount: int) -> None:
        nonlocal logged
        line = status(amount)
        if amount and (time.monotonic() - max(logged, began) > _LOG_EVERY_SECONDS or done >= total):
            logged = time.monotonic()
            say(f"{title}: {line}")

    yield log
