"""`--n` for a file: a seeded sample in whole groups."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from featurestore.util import text_hash
from ingest.chains import Chain


def sample(chains: Sequence[Chain], n: int, seed: int) -> list[Chain]:
    """The fewest groups, in the order of their hashes, that hold `n` chains. Chains keep their order.

    A group's rank depends only on its name and the seed, so a larger `n` extends the sample, and rows
    added to the source can only push groups off its end.
    """
    sizes = Counter(chain.group for chain in chains)
    chosen, total = set(), 0
    for group in sorted(sizes, key=lambda group: text_hash(f"sample {seed} {group}")):
        if total >= n:
            break
        chosen.add(group)
        total += sizes[group]
    return [chain for chain in chains if chain.group in chosen]
