"""`featurestore.open`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, TypeAlias

from featurestore.store import Store
from featurestore.utils.locations import Location, default_location, is_server, local_location

if TYPE_CHECKING:
    from featurestore.remote import RemoteStore

# What every function takes as its `store`: an open one, or where one is.
StoreLike: TypeAlias = "Store | RemoteStore | Location"


def open(location: Location = None, *, create: bool = False, token: str | None = None) -> Store | RemoteStore:
    """Open a store.

    Args:
        location: A folder, `s3://bucket/prefix` or a server's `http://` address. Default: $FEATURESTORE, else ./store.
        create: Make an empty store where there is none.
        token: A server's bearer token. Default: $FEATURESTORE_TOKEN.

    Raises:
        NotFoundError: If there is no store there, or no server answers.
    """
    location = default_location(location)
    if not is_server(location):
        return Store(location, create=create)
    from featurestore.remote import RemoteStore

    return RemoteStore(location, token)


def opened(store: StoreLike) -> Store | RemoteStore:
    return open(store) if store is None or isinstance(store, str | os.PathLike) else store


def open_local(store: StoreLike, create: bool = False) -> Store:
    return store if isinstance(store, Store) else Store(local_location(store), create=create)
