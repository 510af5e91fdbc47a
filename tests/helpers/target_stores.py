"""Stores whose states hold classes, numbers or a concept, and plain cross-fitting to check them by."""

import numpy as np
from support import add

import featurestore

KINDS = np.array(["ant", "bee", "cat", "dog"])


def places(path, n=160, width=12, seed=0):
    """Layer 0 is constant, 1 is noise, and 2 holds `kind`, `north` and `east`. Classes and groups are uneven."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(4, n, p=[0.45, 0.25, 0.18, 0.12])
    numbers = rng.normal(size=(n, 2))
    hidden = rng.normal(size=(n, 3, width))
    hidden[:, 0] = 1.5
    hidden[np.arange(n), 2, kind] += 2
    hidden[:, 2, 4:6] += 2 * numbers
    hidden[:, 2] = hidden[:, 2] * rng.uniform(0.1, 10, width) + 3
    store = featurestore.open(path, create=True)
    add(
        store,
        "places",
        hidden.astype("float32"),
        label=(kind == 0).astype(int),
        group_id=[f"g{group}" for group in rng.integers(0, n // 2, n)],
        kind=KINDS[kind].tolist(),
        north=40 + 10 * numbers[:, 0],
        east=numbers[:, 1] / 100,
        text=[f"Place {row} has a {KINDS[own] if row % 3 else 'pet'}" for row, own in enumerate(kind)],
    )
    return store


def cross_predicted(store, result, columns, predict, layer=2, name="places"):
    """The true values, and `predict(training states, their values, test states)` in the result's folds."""
    rows = store.select(name)
    frame, states = rows.to_pandas(), rows.array(layer).astype(float)
    true, folds = (
        np.asarray(frame[columns].to_numpy().tolist()),
        frame["group_id"].map(result.folds).to_numpy(),
    )
    parts = [predict(states[folds != k], true[folds != k], states[folds == k]) for k in np.unique(folds)]
    return true, np.concatenate(parts)[np.argsort(np.argsort(folds, kind="stable"))]


def scores_of(result):
    return np.array(result.scores["score"].to_pylist())
