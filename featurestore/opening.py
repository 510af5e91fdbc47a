"""`featurestore.open`, and where a store is: a folder, `s3://…`, or a server's address."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from featurestore.errors import InputError
from featurestore.store import Store

if TYPE_CHECKING:
    from featurestore.remote.store import RemoteStore

Location = str | os.PathLike[str] | None
# What every function takes as its `store`: an open one, or where one is.
StoreLike: TypeAlias = "Store | RemoteStore | Location"


def default_location(store: StoreLike) -> str:
    location = store if isinstance(store, str | os.PathLike | None) else store.location
    return os.fspath(location) if location else os.environ.get("FEATURESTORE") or "store"


def is_server(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def local_location(store: StoreLike) -> str:
    """Where the files of a store, open or not, are. It refuses a server."""
    if is_server(location := default_location(store)):
        raise InputError(
            f"{location} is a server, and this needs the store's files. Give its folder or s3://…."
        )
    return location


def open(location: Location = None, *, create: bool = False, token: str | None = None) -> Store | RemoteStore:
    """Open a store.

    Args:
        location: A folder, `s3://bucket/prefix` or a server's `http://` address. Default: $FEATURESTORE, else ./store.
        create: Make an empty store where there is none.
        token: A server's bearer token. Default: $FEATURESTORE_TOKEN.

    Returns:
        A `Store`, or for a server a `RemoteStore`.

    Raises:
        NotFoundError: If there is no store there, or no server answers.
    """
    location = default_location(location)
    if not is_server(location):
        return Store(location, create=create)
    from featurestore.remote.store import RemoteStore

    return RemoteStore(location, token)


def opened(store: StoreLike) -> Store | RemoteStore:
    return open(store) if store is None or isinstance(store, str | os.PathLike) else store


def open_local(store: StoreLike, create: bool = False) -> Store:
    return store if isinstance(store, Store) else Store(local_location(store), create=create)
