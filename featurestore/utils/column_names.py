"""Names for a query's columns that can serve as the keys of a JSON object."""

from __future__ import annotations

from collections.abc import Sequence


def distinct_names(names: Sequence[str]) -> list[str]:
    """A repeated name gets its column's number, from 0, as often as it takes to differ from every other name."""
    distinct: list[str] = []
    for place, name in enumerate(names):
        if name in distinct:
            while name in distinct or name in names:
                name = f"{name}_{place}"
        distinct.append(name)
    return distinct
