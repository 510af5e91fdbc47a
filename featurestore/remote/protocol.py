"""What a server and its client must agree on, beyond the OpenAPI schema."""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

from featurestore.errors import InputError

ARROW = "application/vnd.apache.arrow.stream"
BATCH_BYTES = 32 << 20  # states that a server reads at a time


def format_places(places: NDArray[np.int64]) -> str:
    """Such as `0-255,300`."""
    runs = np.split(places, np.flatnonzero(np.diff(places) != 1) + 1)
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def parse_places(text: str, n_rows: int) -> NDArray[np.int64]:
    """The inverse of `format_places`, for a selection of `n_rows`."""
    runs = []
    for piece in text.split(","):
        match = re.fullmatch(r"([0-9]{1,15})(?:-([0-9]{1,15}))?", piece.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < n_rows:
            raise InputError(
                f"rows: {piece!r:.60} is not a place, or a rising range of places, among {n_rows} rows. "
                "Count from 0, and write them like 0-255,300."
            )
        runs.append((int(match[1]), int(match[2] or match[1]) + 1))
    if sum(stop - start for start, stop in runs) > n_rows:
        raise InputError(f"rows: that is more than the selection's {n_rows} rows. Name each row once.")
    return np.concatenate([np.arange(start, stop) for start, stop in runs])
