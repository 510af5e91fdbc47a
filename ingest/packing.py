"""Laying chains out for one forward pass, with no token past a chain's last read point."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Item:
    """A chain's tokens and its read points: output row `rows[i]` is the mean of tokens `starts[i]..ends[i]`."""

    ids: NDArray[np.int32]
    starts: Ints
    ends: Ints
    rows: Ints

    @property
    def needed(self) -> NDArray[np.int32]:
        return self.ids[: self.ends.max() + 1]


@dataclass(frozen=True)
class Batch:
    items: Sequence[Item]
    ids: Ints  # (sequences, length)
    places: Sequence[Ints]  # for each item, where its tokens lie in the flattened batch
    # Only for a tree that branches: each token's position in its chain, and where its subtree ends.
    positions: Ints | None = None
    subtree_ends: Ints | None = None

    def reads(self) -> tuple[Ints, Ints]:
        """The places to gather, and how many of them in turn make up each row."""
        counts = np.concatenate([item.ends - item.starts + 1 for item in self.items])
        pairs = zip(self.items, self.places, strict=True)
        if counts.max() == 1:
            return np.concatenate([places[item.ends] for item, places in pairs]), counts
        runs = [
            places[a : b + 1] for item, places in pairs for a, b in zip(item.starts, item.ends, strict=True)
        ]
        return np.concatenate(runs), counts


def shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


def trees(items: Sequence[Item], budget: int) -> Iterator[Batch]:
    """Prefix trees in depth-first order: each distinct prefix appears once, and nothing is padded."""
    group: list[tuple[Item, int]] = []
    size = 0
    for item in sorted(items, key=lambda item: item.needed.tobytes()):
        shared = shared_length(group[-1][0].needed, item.needed) if group else 0
        length = len(item.needed)
        # Past the budget, a long shared prefix is still worth keeping: it costs more to compute it again.
        if group and size + length - shared > budget + min(shared, budget):
            yield _tree(group, size)
            group, size, shared = [], 0, 0
        group.append((item, shared))
        size += length - shared
    if group:
        yield _tree(group, size)


def _tree(group: list[tuple[Item, int]], size: int) -> Batch:
    ids, positions, ends = (np.empty(size, dtype=np.int64) for _ in range(3))
    path, used, places = np.empty(0, dtype=np.int64), 0, []
    for item, shared in group:
        needed = item.needed
        fresh = np.arange(used, used + len(needed) - shared)
        ids[fresh], positions[fresh] = needed[shared:], np.arange(shared, len(needed))
        used += len(fresh)
        path = np.concatenate([path[:shared], fresh])
        ends[path] = used
        places.append(path)
    items = [item for item, _ in group]
    if positions[-1] == size - 1:  # one unbranched path, for which the model's own causal mask is right
        return Batch(items, ids[None], places)
    return Batch(items, ids[None], places, positions, ends)


def padded(items: Sequence[Item], budget: int) -> Iterator[Batch]:
    """Chains of like length, padded on the right, where a causal model cannot see the padding."""
    waiting = sorted(items, key=lambda item: -len(item.needed))
    while waiting:
        length = len(waiting[0].needed)
        count = max(1, budget // length)
        group, waiting = waiting[:count], waiting[count:]
        ids = np.stack([np.pad(item.needed, (0, length - len(item.needed)), "edge") for item in group])
        yield Batch(
            group, ids.astype(np.int64), [row * length + np.arange(length) for row in range(len(group))]
        )


def whole(item: Item) -> Batch:
    """One chain, uncut."""
    return Batch([item], item.ids[None].astype(np.int64), [np.arange(len(item.ids))])
