"""How chains are laid out in batches."""

import numpy as np
import pytest
from forward_tools import branching, bushy, items_of

from ingest.forward import packing


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_holds_each_prefix_once(seed):
    items = branching(25, seed)
    (tree,) = packing.trees(items, 10_000)
    prefixes = {tuple(item.needed[:length]) for item in items for length in range(1, len(item.needed) + 1)}
    assert tree.ids.size == len(prefixes)
    for item, places in zip(tree.chains, tree.places, strict=True):
        assert tree.ids[0, places].tolist() == item.needed.tolist()
        visible = [at for at in range(places[-1] + 1) if tree.subtree_ends[at] > places[-1]]
        assert visible == places.tolist()


def test_trees_fill_the_budget_and_hold_each_chain_once():
    items = bushy(300)
    trees = list(packing.trees(items, 230))
    assert all(230 - 30 < tree.ids.size <= 230 + 12 for tree in trees[:-1]) and len(trees) > 2
    assert sorted(id(item) for tree in trees for item in tree.chains) == sorted(map(id, items))


@pytest.mark.parametrize("prefix", [300, 1600, 28_000])
def test_a_long_prefix_is_computed_once(prefix):
    chains = [[7] * prefix + [answer] * 20 for answer in range(10, 26)]
    trees = packing.trees(items_of(chains, lambda n: [(n - 1, n - 1)]), 768)
    assert sum(tree.ids.size for tree in trees) == prefix + 16 * 20


def test_a_tree_with_a_long_prefix_is_still_bounded():
    chains = [[7] * 5000 + [answer] * 100 for answer in range(10, 110)]
    sizes = [tree.ids.size for tree in packing.trees(items_of(chains, lambda n: [(n - 1, n - 1)]), 100)]
    assert max(sizes) <= 5000 + 16 * 100 and len(sizes) == 7


def test_fixed_lengths_waste_little():
    lengths = np.arange(1, 33_000)
    fixed = np.array([packing.fixed_length(int(length)) for length in lengths])
    assert (fixed >= lengths).all() and (fixed <= np.maximum(1.25 * lengths, lengths + 63)).all()
    assert len(set(fixed[:2048])) == 16
