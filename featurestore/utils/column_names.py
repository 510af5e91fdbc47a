"""The usual names of columns, which `ingest`, `store.add` and `relabel` all read.

Each is a list of tiers: an earlier tier wins, and two names in one tier clash.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from featurestore.errors import InputError, listing

Tiers = Sequence[Sequence[str]]
Names = str | Sequence[str] | None  # `a,b`, or a list

TEXT: Tiers = [["text"], ["statement", "sentence", "claim"], ["prompt", "input", "content", "question"]]
LABEL: Tiers = [
    ["label"],
    ["labels", "is_true", "is_correct", "is_error", "correct", "truth"],
    ["target", "class", "y"],
]
MESSAGES: Tiers = [["messages"], ["conversations", "conversation"]]
ID: Tiers = [["id"], ["chain_id"]]
GROUP: Tiers = [["group"], ["group_id"]]
FORMAT: Tiers = [["format"]]


def normal(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    words = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().lower()
    return re.sub(r"\s+|(?<=\w)-(?=\w)", "_", words)


def several(given: str | Iterable[str] | None) -> list[str]:
    """The names in an option that takes several, parted by commas or given one by one."""
    items = [given] if isinstance(given, str) else given or []
    return [name.strip() for item in items for name in str(item).split(",")]


def usual_column(columns: Iterable[str], tiers: Tiers, remedy: str = "Rename all but one.") -> str | None:
    """The column that has one of these names, in any case. Two of one tier are refused."""
    for tier in tiers:
        fitting = [name for name in columns if normal(name) in tier]
        if len(fitting) > 1:
            raise InputError(f"It is not clear which of the columns {listing(fitting)} to use. {remedy}")
        if fitting:
            return fitting[0]
    return None


def distinct_names(names: Sequence[str]) -> list[str]:
    """Names that can be the keys of a JSON object: a repeated one gets its column's number, from 0."""
    distinct: list[str] = []
    for place, name in enumerate(names):
        if name in distinct:
            while name in distinct or name in names:
                name = f"{name}_{place}"
        distinct.append(name)
    return distinct


def with_fields(extra: dict[str, Any], added: dict[str, Any], renamed: dict[str, str]) -> dict[str, Any]:
    """Return a chain's `extra` with the fields that an ingest adds.

    A column of the data that has one of their names, in any case, gets `own_` before it. `renamed` is told of those.
    """
    kept = {}
    for name, value in extra.items():
        free = name
        while free.lower() in added or (free != name and free in extra):
            free = renamed[name] = f"own_{free}"
        kept[free] = value
    return kept | added


def renaming_notes(renamed: dict[str, str]) -> list[str]:
    return [
        f"The ingest adds a field {name.lower()}, so the data's own column {name!r} is kept as {kept}."
        for name, kept in renamed.items()
    ]
