"""Confidence as fields of each row's `extra`."""

from __future__ import annotations

import json
from collections.abc import Collection
from contextlib import suppress

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import DamageError, NotFoundError
from featurestore.storage.tables import extra_json
from ingest.layouts.own_fields import moved_aside, warning

FIELDS = ("logprob", "logprob_mean", "logprob_min", "logprob_first", "entropy")

Confidence = NDArray[np.float64]  # (rows, fields), with NaN where a row scores no token


def with_confidence(
    examples: pa.Table, values: Confidence, kept: Collection[str]
) -> tuple[pa.Table, list[str]]:
    """The rows with the fields, and any warnings. A row that has one of the fields in `kept` keeps its value."""
    moved: dict[str, str] = {}
    parts, start = [], 0
    for batch in examples.select(["extra"]).to_batches(4096):
        documents = []
        for text, row in zip(
            batch["extra"].to_pylist(), values[start : start + len(batch)].tolist(), strict=True
        ):
            extra = json.loads(text)
            added = {
                name: value
                for name, value in zip(FIELDS, row, strict=True)
                if name not in kept or name not in extra
            }
            documents.append(extra_json(moved_aside(extra, added, moved) | added))
        parts.append(pa.array(documents, pa.string()))
        start += len(batch)
    place = examples.schema.get_field_index("extra")
    return examples.set_column(place, "extra", pa.chunked_array(parts)), warning(moved)


def held_confidence(snapshot: Snapshot, key: str) -> Confidence | None:
    """That of any stored dataset with the same states and scored tokens."""
    for dataset in snapshot.datasets:
        if dataset.metadata.confidence == key:
            with suppress(DamageError, NotFoundError):  # then it is computed
                rows = map(json.loads, snapshot.examples(dataset)["extra"].to_pylist())
                return np.array([[row[name] for name in FIELDS] for row in rows], dtype=np.float64)
    return None
