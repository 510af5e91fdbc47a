"""How long each example is."""

from __future__ import annotations

import json

import numpy as np

from analyses.data.examples import Examples
from analyses.utils.arrays import Array


def lengths(examples: Examples, rows: Array) -> list[Array]:
    """Those that all the rows have: characters and tokens so far, a response's characters, a sequence's rows."""
    chains = {
        (dataset.name, chain["chain_id"]): chain["prompt"]
        for dataset in examples.datasets
        for chain in examples.snapshot.chains(dataset).select(["chain_id", "prompt"]).to_pylist()
    }
    table = np.full((len(examples), 3), np.nan)
    meta = examples.meta.select(["dataset", "chain_id", "char_end", "token_index", "extra"]).take(rows)
    for row, facts in zip(rows, meta.to_pylist(), strict=True):
        prompt = chains[facts["dataset"], facts["chain_id"]]
        texts = (
            prompt and prompt[: facts["char_end"]],
            json.loads(facts["extra"] or "{}").get("response_text"),
        )
        table[row] = [*(len(text) if isinstance(text, str) else None for text in texts), facts["token_index"]]
    columns = [np.nan_to_num(column) for column in table.T if not np.isnan(column[rows]).any()]
    sequences = examples.sequences
    return columns + ([sequences.sizes] if sequences and np.ptp(sequences.sizes[rows]) else [])
