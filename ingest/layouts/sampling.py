"""`--n` for a file: a seeded sample in whole groups."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable

from featurestore.utils.hashing import text_hash
from ingest.layouts.chains import Chain
from ingest.readers import limits


def sample(chains: Iterable[Chain], n: int, seed: int) -> list[Chain]:
    """The fewest groups, in the order of their hashes, that hold `n` chains. Chains keep their order.

    A group's rank depends only on its name and the seed, so a larger `n` extends the sample, and rows
    added to the source can only push groups off its end. For the same reason a group that is pushed off never
    returns, and only the sample so far need be in memory.
    """
    groups: dict[str, list[tuple[int, Chain]]] = {}
    ranks: list[tuple[int, str]] = []  # a heap, with the last group on top
    sizes: Counter[str] = Counter()
    n_chains = memory = 0
    for index, chain in enumerate(chains):
        if chain.group not in groups:
            rank = -int(text_hash(f"sample {seed} {chain.group}"), 16), chain.group
            if n_chains >= n and rank < ranks[0]:
                continue
            heapq.heappush(ranks, rank)
        groups.setdefault(chain.group, []).append((index, chain))
        size = limits.memory_of([chain.text, chain.messages, chain.input_ids, chain.extra])
        sizes[chain.group] += size
        n_chains, memory = n_chains + 1, memory + size
        while n_chains - len(groups[ranks[0][1]]) >= n:
            _, last = heapq.heappop(ranks)
            n_chains, memory = n_chains - len(groups.pop(last)), memory - sizes.pop(last)
        limits.check_memory(memory, "The sample", "Lower --n, or name smaller groups with --group.")
    return [chain for _, chain in sorted(member for members in groups.values() for member in members)]
