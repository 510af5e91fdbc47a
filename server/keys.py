"""The identity of an answer: the question, the entries that it can read, and the code."""

from __future__ import annotations

import hashlib
from functools import cache
from pathlib import Path
from typing import Any

import analyses
import featurestore
from featurestore import slices
from featurestore.dataset import Dataset
from featurestore.errors import FeatureStoreError
from featurestore.query import CompareQuery
from featurestore.snapshot import Snapshot
from featurestore.util import digest, versions

_SQL_OPTIONS = ("train_where", "test_where", "control_where", "group_by")


@cache
def code_version() -> str:
    """Of the source itself, since a checkout changes without a new version number."""
    source = hashlib.sha256()
    for package in (featurestore, analyses):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            source.update(path.read_bytes())
    libraries = versions("numpy", "scipy", "scikit-learn", "duckdb", "altair", "vl-convert-python")
    return digest(source.hexdigest(), libraries)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _readable(snapshot: Snapshot, question: Any) -> list[Dataset]:
    """The datasets that the slices name. In any doubt, all of them: SQL can look at the whole catalog."""
    if isinstance(question, CompareQuery):
        return [item for side in question.questions() for item in _readable(snapshot, side)]
    options = dict(question)
    if any(options.get(name) for name in (*_SQL_OPTIONS, "flip")) or question.target != "label":
        return list(snapshot.datasets)
    try:
        return [
            term.dataset
            for model in _listed(question.model) or [None]
            for role in ("train", "test", "control")
            for name in _listed(options.get(role))
            for term in slices.resolve(slices.narrow(snapshot.datasets, question.dataset, model), name)
        ]
    except FeatureStoreError:
        return list(snapshot.datasets)


def answer_key(operation: str, question: Any, snapshot: Snapshot) -> str:
    read = [
        (item.name, item.model, item.states_id, item.metadata_id) for item in _readable(snapshot, question)
    ]
    sources = {entry for item in read for entry in item[2:]}
    derived = sorted(
        entry for entry, record in snapshot.commit.entries.items() if record.get("of") in sources
    )
    return digest(operation, dict(question), read, derived, code_version())
