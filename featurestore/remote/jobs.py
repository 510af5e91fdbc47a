"""Asking a server a probe question, and following its progress."""

from __future__ import annotations

import time
from contextlib import ExitStack, suppress
from typing import Any

from featurestore.errors import FeatureStoreError
from featurestore.remote.connection import Connection, exception_of
from featurestore.utils.progress import progress

_POLL_SECONDS = 1
_QUIET_SECONDS = 5  # a shorter job shows no progress


def ask(connection: Connection, name: str, params: dict[str, Any]) -> dict[str, Any]:
    """An operation's result as JSON. It runs as a job, which an interrupt cancels."""
    body = {"operation": name, "query": params}
    job = connection.request("POST", "jobs", body, wait=_POLL_SECONDS).json()
    try:
        job = _follow(connection, job)
    except KeyboardInterrupt:
        with suppress(FeatureStoreError):
            connection.request("DELETE", f"jobs/{job['id']}")
        raise
    if job["state"] == "cancelled":
        raise FeatureStoreError("The question was cancelled on the server. Ask again.")
    if job["state"] == "failed":
        raise exception_of(job["problem"])
    return dict(job["result"])


def _follow(connection: Connection, job: dict[str, Any]) -> dict[str, Any]:
    began, advance, shown = time.monotonic(), None, 0
    with ExitStack() as stack:
        while job["state"] in ("queued", "running"):
            job = connection.request("GET", f"jobs/{job['id']}", wait=_POLL_SECONDS).json()
            if advance is None and job["total"] and time.monotonic() - began > _QUIET_SECONDS:
                advance = stack.enter_context(progress(job["operation"], 100, "%"))
            if advance is not None and (percent := 100 * job["done"] // job["total"]) > shown:
                advance(percent - shown)
                shown = percent
    return job
