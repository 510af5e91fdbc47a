"""The client of `featurestore serve`."""

from featurestore.remote.store import RemoteStore

__all__ = ["RemoteStore"]
