"""Stores of chains of unequal lengths, with a signal planted in their tokens."""

import numpy as np
from support import add

import featurestore

WIDTH = 8


def add_chains(store, name="chats", n=120, lengths=(5, 30), spike=0.0, shift=0.0, is_offset=False, seed=0):
    """Layer 0 is noise. At layer 1 a positive chain is moved by `shift`, and one of its tokens by `spike`.

    With `is_offset` the rest of that chain makes up for the spike, so that its mean says nothing. Odd chains are
    positive, and two neighbours are a group. A chain's first half is the user's. Returns the chains at layer 1.
    """
    rng = np.random.default_rng(seed)
    sizes, chains = rng.integers(lengths[0], lengths[1] + 1, n), []
    for number, size in enumerate(sizes):
        states = rng.normal(size=(size, 2, WIDTH))
        if number % 2:
            states[rng.integers(size), 1, 0] += spike
            states[:, 1, 0] += shift - is_offset * spike / size
        chains.append(states.astype("float32"))
    chain, place = np.repeat(np.arange(n), sizes), np.concatenate([np.arange(size) for size in sizes])
    add(
        store,
        name,
        np.concatenate(chains),
        label=chain % 2,
        chain_id=[f"{name}{number:04}" for number in chain],
        group_id=[f"{name}{number // 2:04}" for number in chain],
        token_index=place,
        role=np.where(place < sizes[chain] // 2, "user", "assistant").tolist(),
        topic=chain // 2 % 3,
        text=np.array([f"{name} {rng.integers(10**12)}" for _ in sizes])[chain].tolist(),
    )
    return [states[:, 1].astype(float) for states in chains]


def chain_store(path, **settings):
    store = featurestore.open(path, create=True)
    return store, add_chains(store, **settings)
