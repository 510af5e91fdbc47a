"""The `ingest` command, and `featurestore score`."""

from ingest.cli.root import main

__all__ = ["main"]
