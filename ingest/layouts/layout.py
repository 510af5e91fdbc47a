"""What a layout is. `readers.LAYOUTS` lists them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ingest.layouts.chains import Source
from ingest.options import ReadOptions
from ingest.readers.table import Table


@dataclass(frozen=True)
class Layout:
    """One way in which a file's columns hold chains."""

    name: str
    recognises: Callable[[Table, ReadOptions], bool]
    # The last argument says whether labels are required. They are not for text that is only scored.
    read: Callable[[Table, ReadOptions, bool], Source]
    options: tuple[str, ...] = ()  # those that it understands and some other layouts do not
