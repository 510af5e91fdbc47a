"""Chains for the forward pass, and what plain transformers gives for them."""

import numpy as np
import pytest
from tiny_models import plain_pass

from ingest.forward.extractor import Extractor
from ingest.prompts.tokens import TokenChain

LAYERS = [0, 1, 2, 3]


def quick_only(names, *quick):
    """The names as parameters, of which all but `quick` are marked slow."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


def items_of(chains, reads):
    """`reads(length)` gives a chain's (first token, last token) pairs."""
    items, row = [], 0
    for ids in chains:
        starts, ends = np.array(reads(len(ids))).T
        items.append(TokenChain(np.array(ids, dtype="int32"), starts, ends, np.arange(row, row + len(ends))))
        row += len(ends)
    return items


def branching(n=14, seed=0):
    """Chains of many lengths that share prefixes, repeat, and contain one another."""
    rng = np.random.default_rng(seed)
    chains = [rng.integers(2, 400, 30).tolist(), [7]]
    while len(chains) < n:
        stem = chains[rng.integers(len(chains))]
        chains.append(
            stem[: rng.integers(1, len(stem) + 1)] + rng.integers(2, 400, rng.integers(12)).tolist()
        )

    def reads(length):
        ends = rng.integers(length, size=3)
        return [(ends[0], ends[0]), (ends[1], ends[1]), (rng.integers(ends[2] + 1), ends[2])]

    return items_of([*chains, chains[0]], reads)


def expected(model, items, one_pass=plain_pass):
    rows = []
    for item in items:
        states = one_pass(model, item.ids)
        rows += [states[start : end + 1].mean(0) for start, end in zip(item.starts, item.ends, strict=True)]
    return np.stack(rows)


def extract(model, items, layers=LAYERS, site="residual", budget=None, **settings):
    """The states, and what the extractor said."""
    said = []
    out = np.full(
        (sum(len(item.rows) for item in items), len(layers), model.config.hidden_size), np.nan, "f4"
    )
    Extractor(model, layers, site, budget, said.append, **settings).run(items, out)
    return out, " ".join(said)


def bushy(n=120):
    """Short chains with many shared prefixes, each read at its end, its start, and as a mean."""
    rng = np.random.default_rng(0)
    chains = [[5, *rng.integers(2, 6, rng.integers(1, 12))] for _ in range(n)]
    return items_of(chains, lambda length: [(length - 1, length - 1), (0, 0), (length // 2, length - 1)])
