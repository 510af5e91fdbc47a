"""`featurestore.open`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from featurestore.errors import InputError
from featurestore.store import Store

if TYPE_CHECKING:
    from featurestore.remote import RemoteStore

Location = str | os.PathLike[str] | None


def default_location(location: Location) -> str:
    return os.fspath(location) if location else os.environ.get("FEATURESTORE") or "store"


def open(location: Location = None, *, create: bool = False, token: str | None = None) -> Store | RemoteStore:
    """Open a folder, `s3://bucket/prefix` or a server's `http://` address; by default $FEATURESTORE or ./store.

    `create=True` makes an empty store where there is none. `token` is a server's bearer token, by default
    $FEATURESTORE_TOKEN.
    """
    location = default_location(location)
    if location.startswith(("http://", "https://")):
        from featurestore.remote import RemoteStore

        return RemoteStore(location, token)
    return Store(location, create=create)


def local_location(store: Store | RemoteStore | Location) -> str:
    """Where a store's files are, for work that a server does not do."""
    location = default_location(getattr(store, "location", store))  # type: ignore[arg-type]
    if location.startswith(("http://", "https://")):
        raise InputError(
            f"{location} is a server, and this needs the store's files. Give its folder or s3://…."
        )
    return location


def open_local(store: Store | RemoteStore | Location, create: bool = False) -> Store:
    return store if isinstance(store, Store) else Store(local_location(store), create=create)
