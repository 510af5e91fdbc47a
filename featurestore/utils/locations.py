"""Where a store is: a folder, `s3://…`, or a server's address."""

import os
from typing import Protocol, runtime_checkable

from featurestore.errors import InputError

Location = str | os.PathLike[str] | None


@runtime_checkable
class OpenStore(Protocol):
    location: str


def default_location(store: OpenStore | Location) -> str:
    location = store.location if isinstance(store, OpenStore) else store
    return os.fspath(location) if location else os.environ.get("FEATURESTORE") or "store"


def is_server(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def local_location(store: OpenStore | Location) -> str:
    """Where the files of a store, open or not, are. It refuses a server."""
    location = default_location(store)
    if is_server(location):
        raise InputError(
            f"{location} is a server, and this needs the store's files. Give its folder or s3://…."
        )
    return location
