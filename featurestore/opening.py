"""`featurestore.open`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any, TypeAlias

from featurestore.history.options import HistoryOptions
from featurestore.store import Store, history_of, repository_of
from featurestore.utils.locations import Location, default_location, is_server, local_location
from featurestore.writing.repository import Repository

if TYPE_CHECKING:
    from featurestore.remote import RemoteStore

# What every function takes as its `store`: an open one, or where one is.
StoreLike: TypeAlias = "Store | RemoteStore | Location"


def open(location: Location = None, *, create: bool = False, token: str | None = None) -> Store | RemoteStore:
    """Open a folder, `s3://bucket/prefix` or a server's `http://` address; by default $FEATURESTORE or ./store.

    `create=True` makes an empty store where there is none. `token` is a server's bearer token, by default
    $FEATURESTORE_TOKEN.
    """
    location = default_location(location)
    if is_server(location):
        from featurestore.remote import RemoteStore

        return RemoteStore(location, token)
    return Store(location, create=create)


def opened(store: StoreLike) -> Store | RemoteStore:
    return open(store) if store is None or isinstance(store, str | os.PathLike) else store


def open_local(store: StoreLike, create: bool = False) -> Store:
    return store if isinstance(store, Store) else Store(local_location(store), create=create)


def history_rows(store: Store | RemoteStore, asked: HistoryOptions) -> list[dict[str, Any]]:
    """The history as JSON holds it."""
    if isinstance(store, Store):
        return history_of(store).rows(repository_of(store).snapshot(), asked)
    from featurestore.remote.store import connection_of, past_questions

    return past_questions(connection_of(store), asked)


def open_repository(store: StoreLike) -> Repository:
    return repository_of(open_local(store))
