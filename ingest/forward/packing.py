"""Laying chains out for one forward pass, with no token past a chain's last read point."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ingest.prompts.tokens import Ints, TokenChain

_BRANCHES = 16  # times its prefix, or the budget, to which a tree with a long prefix may grow


@dataclass(frozen=True)
class Batch:
    chains: Sequence[TokenChain]
    ids: Ints  # (sequences, length)
    places: Sequence[Ints]  # for each chain, where its tokens lie in the flattened batch
    # Only for a tree that branches: each token's position in its chain, and where its subtree ends.
    positions: Ints | None = None
    subtree_ends: Ints | None = None

    @property
    def longest(self) -> TokenChain:
        return max(self.chains, key=lambda chain: len(chain.needed))

    @property
    def kind(self) -> str:
        """That one kind gives the right states says nothing about the others."""
        return "tree" if self.subtree_ends is not None else "single" if len(self.ids) == 1 else "padded"

    def reads(self) -> tuple[Ints, Ints]:
        """The places to gather, and how many of them in turn make up each row."""
        counts = np.concatenate([chain.ends - chain.starts + 1 for chain in self.chains])
        pairs = zip(self.chains, self.places, strict=True)
        if counts.max() == 1:
            return np.concatenate([places[chain.ends] for chain, places in pairs]), counts
        runs = [
            places[a : b + 1]
            for chain, places in pairs
            for a, b in zip(chain.starts, chain.ends, strict=True)
        ]
        return np.concatenate(runs), counts


def shared_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(first[:length] != second[:length])
    return int(differ[0]) if len(differ) else length


def _room(budget: int, shared: int) -> int:
    """How large a tree may grow to take a chain that shares this many tokens with it.

    A new tree would compute them again. So a long prefix gets whole budgets more, until it is a small part of its
    tree, or until the rest would need as much memory as several batches.
    """
    return max(budget, min(_BRANCHES * shared // budget * budget, shared + _BRANCHES * (budget - 1)))


def fixed_length(length: int) -> int:
    """The next of a few lengths: 64, 128, … 512, then four in each doubling, and from 2,048 steps of 512."""
    step = min(max(2 ** ((length - 1).bit_length() - 3), 64), 512)
    return int(-(-length // step) * step)


def lengthened(batch: Batch, length: int) -> Batch:
    """The batch with padding that no token sees. In a tree, each padding token is a tree of its own."""
    before = batch.ids.shape[1]
    ids = np.pad(batch.ids, ((0, 0), (0, length - before)), "edge")
    places = [run + run[0] // before * (length - before) for run in batch.places]
    if batch.positions is None or batch.subtree_ends is None:
        return Batch(batch.chains, ids, places)
    ends = np.append(batch.subtree_ends, np.arange(before, length) + 1)
    return Batch(batch.chains, ids, places, np.pad(batch.positions, (0, length - before)), ends)


def trees(chains: Sequence[TokenChain], budget: int) -> Iterator[Batch]:
    """Prefix trees in depth-first order: each distinct prefix appears once, and nothing is padded."""
    group: list[tuple[TokenChain, int]] = []
    size = 0
    for chain in sorted(chains, key=lambda chain: chain.needed.tobytes()):
        shared = shared_length(group[-1][0].needed, chain.needed) if group else 0
        if group and size + len(chain.needed) - shared > _room(budget, shared):
            yield _tree(group, size)
            group, size, shared = [], 0, 0
        group.append((chain, shared))
        size += len(chain.needed) - shared
    if group:
        yield _tree(group, size)


def _tree(group: list[tuple[TokenChain, int]], size: int) -> Batch:
    ids, positions, ends = (np.empty(size, dtype=np.int64) for _ in range(3))
    path, used, places = np.empty(0, dtype=np.int64), 0, []
    for chain, shared in group:
        needed = chain.needed
        fresh = np.arange(used, used + len(needed) - shared)
        ids[fresh], positions[fresh] = needed[shared:], np.arange(shared, len(needed))
        used += len(fresh)
        path = np.concatenate([path[:shared], fresh])
        ends[path] = used
        places.append(path)
    chains = [chain for chain, _ in group]
    if positions[-1] == size - 1:  # one unbranched path, for which the model's own causal mask is right
        return Batch(chains, ids[None], places)
    return Batch(chains, ids[None], places, positions, ends)


def padded(chains: Sequence[TokenChain], budget: int, rounded: Callable[[int], int] = int) -> Iterator[Batch]:
    """Chains of like length, padded on the right, where a causal model cannot see the padding."""
    waiting = sorted(chains, key=lambda chain: -len(chain.needed))
    while waiting:
        length = rounded(len(waiting[0].needed))
        count = max(1, budget // length)
        group, waiting = waiting[:count], waiting[count:]
        ids = np.stack([np.pad(chain.needed, (0, length - len(chain.needed)), "edge") for chain in group])
        yield Batch(
            group, ids.astype(np.int64), [row * length + np.arange(length) for row in range(len(group))]
        )


def alone(chain: TokenChain, uncut: bool = False) -> Batch:
    ids = chain.ids if uncut else chain.needed
    return Batch([chain], ids[None].astype(np.int64), [np.arange(len(ids))])
