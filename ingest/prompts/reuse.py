"""Finding rows whose states the store already holds."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.storage.records import StatesRecord
from ingest.prompts.plan import Plan
from ingest.prompts.token_chains import Ints


@dataclass(frozen=True)
class Held:
    """Rising rows of the new dataset, and the rows of `dataset` that have their states."""

    dataset: Dataset
    rows: Ints
    old_rows: Ints

    def within(self, start: int, stop: int) -> Held:
        part = slice(*np.searchsorted(self.rows, [start, stop]))
        return Held(self.dataset, self.rows[part], self.old_rows[part])


def _keys(examples: pa.Table, chains: pa.Table) -> pa.Array:
    """A state is decided by the token ids and the tokens read, so a new text or template never matches."""
    hashes = chains["tokens_hash"].take(
        pc.index_in(examples["chain_id"], chains["chain_id"].combine_chunks())
    )
    places = (examples[column].cast(pa.string()) for column in ("token_start", "token_index"))
    return pc.binary_join_element_wise(hashes, *places, ":").combine_chunks()


def find_held(snapshot: Snapshot, plan: Plan, states: StatesRecord) -> list[Held]:
    donors = [
        item
        for item in snapshot.datasets
        if all(getattr(item.states, key) == getattr(states, key) for key in ("weights_id", "site", "dtype"))
        and set(states.layers) <= set(item.layers)
        and not (states.hooks or item.states.hooks)
    ]
    if not donors:
        return []
    wanted, held = _keys(plan.examples, plan.chains), []
    missing = np.ones(len(wanted), dtype=bool)
    for donor in donors:
        with suppress(DamageError, NotFoundError):  # then its rows are computed
            keys = _keys(snapshot.examples(donor), snapshot.chains(donor))
            matches = pc.index_in(wanted, keys).fill_null(-1).to_numpy().astype(np.int64)
            if len(rows := np.flatnonzero(missing & (matches >= 0))):
                held.append(Held(donor, rows, matches[rows]))
                missing[rows] = False
    return held
