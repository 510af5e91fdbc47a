"""Keeping the data's own columns where a field that the ingest adds has the same name."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any


def moved_aside(extra: dict[str, Any], added: Collection[str], moved: dict[str, str]) -> dict[str, Any]:
    """`extra` with `own_` before each name that is among `added`, in any case. `moved` is told of those."""

    def name_for(name: str) -> str:
        if name.lower() not in added:
            return name
        free = f"own_{name}"
        while free in extra:
            free = f"own_{free}"
        moved[name] = free
        return free

    return {name_for(name): value for name, value in extra.items()}


def warning(moved: dict[str, str]) -> list[str]:
    return [
        f"The ingest adds a field {name.lower()}, so the data's own column {name!r} is kept as {kept}."
        for name, kept in moved.items()
    ]
