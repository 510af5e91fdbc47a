"""What the tests of generation and of confidence share."""

import json

import numpy as np

import featurestore

FIELDS = ("logprob", "logprob_mean", "logprob_min", "logprob_first", "entropy")


def rows_of(path, name):
    """A dataset's rows, with their chain's columns and the fields of `extra`."""
    query = (
        f"FROM examples JOIN chains USING (dataset, model, chain_id) WHERE dataset = '{name}' ORDER BY row"
    )
    return [{**row, **json.loads(row["extra"])} for row in featurestore.open(path).sql(query).to_pylist()]


def confidence_of(rows):
    return np.array([[row[name] for name in FIELDS] for row in rows], dtype=float)


def interrupt(monkeypatch, owner, name, after):
    """Make a method raise KeyboardInterrupt once it has been called `after` times."""
    real, calls = getattr(owner, name), iter(range(after))

    def limited(*arguments, **settings):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments, **settings)

    monkeypatch.setattr(owner, name, limited)
