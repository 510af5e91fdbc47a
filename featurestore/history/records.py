"""The files under `results/`: one for each answer, create-only and outside the commit log.

A file's name holds its time and its id, which is a hash of its content. Its first line holds all that a listing
needs, so a listing never parses a large result.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from featurestore.errors import DamageError, InputError, NotFoundError
from featurestore.history.answer import Answer, Row
from featurestore.storage.objects import Folder, Storage
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say

FOLDER = "results"
SWITCH = "FEATURESTORE_HISTORY"
_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z-[0-9a-f]{12}\.json")
_IN_SUMMARY = ("operation", "query", "options", "datasets", "inputs")
_SHORTEST_ID = 4

_is_paused: ContextVar[bool] = ContextVar("is_paused", default=False)
_told: set[str] = set()


class Summary(Answer):
    """A file's first line."""

    time: str
    options: dict[str, Any]
    headline: str
    test: list[str]

    @cached_property
    def identity(self) -> str:
        """The same for a query that is run again, in any spelling of its slices' datasets and model."""
        options = {name: value for name, value in self.options.items() if name not in ("dataset", "model")}
        return digest(self.operation, options, [(item.dataset, item.model) for item in self.datasets])


def is_recording() -> bool:
    return not _is_paused.get() and os.environ.get(SWITCH, "").strip().lower() not in (
        "off",
        "0",
        "false",
        "no",
    )


@contextmanager
def paused() -> Iterator[None]:
    """Record nothing that this thread asks."""
    before = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(before)


@contextmanager
def never_failing(storage: Storage) -> Iterator[None]:
    """A query is answered whether or not it can be recorded. A folder that is read-only is no news."""
    try:
        yield
    except Exception as error:
        is_read_only = isinstance(storage, Folder) and not os.access(storage.root, os.W_OK)
        if not is_read_only and storage.url not in _told:
            _told.add(storage.url)
            say(f"This answer is not in the store's history ({error}). {SWITCH}=off stops the attempts.")


def _id(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def id_of(name: str) -> str:
    return name[-17:-5]


def day_of(name: str) -> str:
    """Such as 2026-03-01."""
    return f"{name[:4]}-{name[4:6]}-{name[6:8]}"


def key_of(name: str) -> str:
    return f"{FOLDER}/{name}"


def write(storage: Storage, result: Row, headline: str, test: list[str]) -> None:
    now = datetime.now(UTC)
    about = {"time": now.isoformat(), "headline": headline, "test": test}
    first, second = (
        json.dumps(part, separators=(",", ":"), allow_nan=False)
        for part in ({**about, **{key: result[key] for key in _IN_SUMMARY}}, result)
    )
    data = f'{first[:-1]},\n"result":{second}}}\n'.encode()
    storage.create(key_of(f"{now:%Y%m%dT%H%M%S.%f}Z-{_id(data)}.json"), data)


def names(storage: Storage) -> list[str]:
    """Newest first."""
    return sorted(filter(_NAME.fullmatch, storage.children(FOLDER)), reverse=True)


def checked_id(id: str) -> str:
    if not re.fullmatch(rf"[0-9a-f]{{{_SHORTEST_ID},12}}", wanted := str(id).strip().lower()):
        raise NotFoundError(
            f"{id!r:.200} is neither a file nor an id. Give at least the first {_SHORTEST_ID} characters of an id "
            "from `featurestore history`."
        )
    return wanted


def find(storage: Storage, id: str) -> str:
    """The name of the file whose id starts so."""
    wanted = checked_id(id)
    fitting = [name for name in names(storage) if id_of(name).startswith(wanted)]
    if not fitting:
        raise NotFoundError(f"The history has no answer {wanted}. `featurestore history` lists the ids.")
    if len(fitting) > 1:
        raise InputError(f"{len(fitting)} ids start with {wanted}. Give more of the id.")
    return fitting[0]


def read(storage: Storage, name: str) -> bytes:
    data = storage.get(key_of(name))
    if data is None:
        raise NotFoundError(f"Answer {id_of(name)} was deleted from the history meanwhile.")
    if _id(data) != id_of(name):
        raise DamageError(
            f"{key_of(name)} does not match its checksum. Copy it from a backup, or delete it with `featurestore gc`."
        )
    return data


def summary_of(data: bytes) -> Summary:
    return Summary.model_validate_json(data[: data.index(b",\n")] + b"}")
