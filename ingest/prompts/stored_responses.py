"""`responses.parquet`, a file of the states' entry: the tokens of each chain of `ingest generate`.

Text does not always tokenise back to the tokens that a model chose, so whatever runs these chains again reads them
here. Each response that the model wrote also has the key under which it need not be written again.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, NotFoundError
from featurestore.storage.datasets import Dataset
from featurestore.storage.entries import to_parquet
from ingest.layouts.responses import Response
from ingest.prompts.plan import Plan

FILE = "responses.parquet"


def responses_file(plan: Plan, written: Sequence[tuple[str, Response]]) -> dict[str, bytes]:
    """`written` has each chain's key and response, or is empty if they were made elsewhere."""
    columns = {
        "tokens_hash": plan.chains["tokens_hash"],
        "input_ids": pa.LargeListArray.from_arrays(plan.ids.edges, plan.ids.flat),
    }
    if written:
        columns["key"] = pa.array([key for key, _ in written])
        columns["n_response_tokens"] = pa.array([len(item.ids or ()) for _, item in written], pa.int32())
        columns["response_text"] = pa.array([item.text for _, item in written])
        columns["cut_off"] = pa.array([item.cut_off for _, item in written])
    return {FILE: to_parquet(pa.table(columns))}


def held_responses(
    snapshot: Snapshot, donors: Sequence[Dataset], keys: Collection[str]
) -> dict[str, Response]:
    """Those of these responses that any of the donors has."""
    found = {}
    for dataset in donors:
        if FILE not in dataset.states.files:
            continue
        with suppress(DamageError, NotFoundError):  # then they are generated
            table = snapshot.table(dataset.states_id, FILE, dataset.title)
            if "key" in table.column_names:
                for row in table.filter(
                    pc.is_in(table["key"], pa.array(list(keys), pa.string()))
                ).to_pylist():
                    ids = row["input_ids"][len(row["input_ids"]) - row["n_response_tokens"] :]
                    found[row["key"]] = Response(row["response_text"], ids, row["cut_off"])
    return found


def stored_ids(snapshot: Snapshot, dataset: Dataset, hashes: Collection[str]) -> dict[str, list[int]]:
    """The tokens of these chains by their `tokens_hash`, if the dataset keeps them."""
    if FILE not in dataset.states.files:
        return {}
    table = snapshot.table(dataset.states_id, FILE, dataset.title)
    table = table.filter(pc.is_in(table["tokens_hash"], pa.array(list(hashes), pa.string())))
    return dict(zip(table["tokens_hash"].to_pylist(), table["input_ids"].to_pylist(), strict=True))
