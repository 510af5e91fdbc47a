"""Laying chains out for one forward pass, with no token past a chain's last read point."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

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


def trees(items: Sequence[Item], budget: int, lanes: int = 1) -> Iterator[Batch]:
    """Prefix trees in depth-first order: each distinct prefix appears once, and nothing is padded.

    The trees are of like size, and as many for each of the `lanes` that run them, so that those end together.
    """
    items = sorted(items, key=lambda item: item.needed.tobytes())
    needed = [item.needed for item in items]
    lengths, shared = [len(ids) for ids in needed], [0, *map(shared_length, needed, needed[1:])]

    def starts(limit: int) -> list[int]:
        found: list[int] = []
        size = 0
        for index, (length, common) in enumerate(zip(lengths, shared, strict=False)):
            size += length - common
            # Past the limit, a long shared prefix is still worth keeping: it costs more to compute it again.
            if not found or size > limit + min(common, limit):
                found.append(index)
                size = length
        return found

    if lanes > 1 and (count := len(starts(budget))) > 1:
        count += -count % lanes
        budget = 1 + bisect_left(range(1, budget), True, key=lambda limit: len(starts(limit)) <= count)
    for start, stop in pairwise([*starts(budget), len(items)]):
        common = [0, *shared[start + 1 : stop]]
        yield _tree(list(zip(items[start:stop], common, strict=True)), sum(lengths[start:stop]) - sum(common))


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
