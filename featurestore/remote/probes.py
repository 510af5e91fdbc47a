"""The saved probes of a store behind a server."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn

from featurestore.probes.collection import Probes
from featurestore.probes.saved_probe import SavedProbe, from_bytes
from featurestore.remote.connection import Connection


class RemoteProbes(Probes):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def __iter__(self) -> Iterator[str]:
        return iter([item["name"] for item in self._connection.request("GET", "probes").json()])

    def __getitem__(self, name: str) -> SavedProbe:
        return from_bytes(self._connection.request("GET", "probe", name=name, format="safetensors").content)

    def _needs_files(self, *_: Any, **__: Any) -> NoReturn:
        self._connection.needs_files()

    add = remove = _needs_files
