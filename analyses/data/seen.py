"""How a saved probe remembers its training rows."""

from __future__ import annotations

import numpy as np

from analyses.data.examples import Examples
from analyses.utils.arrays import Array
from featurestore.utils.hashing import text_hash


def row_hashes(examples: Examples, rows: Array) -> Array:
    """(3, rows): of each row's stored group, its group under `group_by`, and its text or else its place."""
    meta = examples.meta.take(rows).to_pydict()
    owners = [examples.datasets[index].metadata.fingerprint for index in examples.dataset_index[rows]]
    texts = [
        text or f"{owner}:{row}"
        for text, owner, row in zip(meta["text_hash"], owners, meta["row"], strict=True)
    ]
    regrouped = examples.group_names.take(examples.groups[rows]).to_pylist()
    kinds = (("group", meta["group_id"]), ("group", regrouped), ("text", texts))
    # 52 bits, which JSON readers keep exactly.
    return np.array(
        [[int(text_hash(f"{kind}:{value}")[:13], 16) for value in values] for kind, values in kinds]
    )
