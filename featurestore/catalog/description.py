"""What `show` says of one dataset."""

from __future__ import annotations

from typing import Any

from featurestore.catalog import slices
from featurestore.catalog.snapshot import Snapshot

_COLUMNS = ["row", "chain_id", "step", "position", "label", "token"]


def describe(snapshot: Snapshot, name: str, model: str | None) -> dict[str, Any]:
    dataset = slices.one_dataset(snapshot.datasets, name, model)
    return {
        **dataset.row(),
        "versions": dataset.states.versions,
        **({"target": ",".join(own.fields), "task": own.task} if (own := dataset.target) else {}),
        "origin": dataset.metadata.made_by,
        "slices": dataset.slices(),
        "examples": snapshot.examples(dataset).select(_COLUMNS).slice(0, 5).to_pylist(),
        "skipped": dataset.metadata.skipped,
        "notes": dataset.metadata.notes,
    }
