"""What the store holds: `/datasets`, `/show`, `/sql`, and the saved probes."""

import json
import os
from typing import Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from pydantic import Field
from starlette.concurrency import run_in_threadpool

from featurestore.options import Options
from featurestore.probes.collection import probe_entries, read_probe
from featurestore.probes.saved_probe import to_bytes
from featurestore.remote.connection import ARROW, TRUNCATED
from featurestore.storage.records import SteeringRecord
from server.routes.service import Service
from server.sandbox.runner import Format
from server.web.guards import is_loopback
from server.web.routing import BYTES, JSON, attachment, route
from server.web.schemas import DatasetInfo, SqlAnswer

routes = APIRouter(tags=["catalog"])


class SqlOptions(Options):
    q: str = Field(
        description="One SELECT on the tables examples, chains and datasets.",
        examples=["SELECT position, count(*) AS n FROM examples GROUP BY 1"],
    )
    format: Format = Field(
        "json",
        description="JSON; JSON with each value as exact text; or an Arrow stream, which keeps types and holds more.",
    )


class ShowOptions(Options):
    name: str = Field(description="The dataset.", examples=["cot_chains"])
    model: str | None = Field(None, description="The model, where the store has several.")


class ProbeOptions(Options):
    name: str = Field(min_length=1, description="The name of a saved probe.", examples=["errors"])
    format: Literal["json", "safetensors"] = Field("json", description="Which of its two kinds of file.")


def _header(name: str, description: str) -> dict[str, Any]:
    return {"headers": {name: {"description": description, "schema": {"type": "string"}}}}


@route(
    routes,
    "/datasets",
    {200: _header("X-Store-Version", "The number and checksum of the newest commit. Any write changes it.")},
    response_model=list[DatasetInfo],
)
async def datasets(service: Service, request: Request) -> Response:
    """Each dataset, with its model, layers, slices and label counts."""
    store = service.store
    while True:  # outside the pools, since clients ask this to learn whether the server is up
        before, listed, after = await run_in_threadpool(
            lambda: (store.snapshot(), store.datasets(), store.snapshot())
        )
        if before.checksum == after.checksum:
            headers = {"X-Store-Version": f"{after.commit.number}-{after.checksum[:8]}"}
            if not listed and request.client and is_loopback(request.client.host):
                # For the command that fills it. No other answer tells where the store is.
                headers["X-Store-Location"] = quote(os.fsencode(store.location))
            return Response(json.dumps(listed), 200, headers, JSON)


@route(routes, "/show")
def show(service: Service, options: ShowOptions) -> dict[str, Any]:
    """A dataset's settings, the command that made it, its slices, first examples and skipped rows."""
    return service.store.show(options.name, model=options.model)


@route(
    routes,
    "/sql",
    {
        200: {
            "content": {ARROW: {}},
            **_header(TRUNCATED, "Present if a limit cut the result, and says which."),
        }
    },
    response_model=SqlAnswer,
)
def sql(service: Service, options: SqlOptions) -> Response:
    """Read the catalog, within the limits on time, memory, rows and bytes that /health states."""
    body, cut = service.sandbox.run(service.store.snapshot(), options.q, options.format)
    headers = {TRUNCATED: cut} if cut else {}
    if options.format == "arrow":
        return Response(body, 200, headers | attachment("query.arrow"), ARROW)
    return Response(body, 200, headers, JSON)


@route(routes, "/probes")
def probes(service: Service) -> list[dict[str, Any]]:
    """The saved probes, without their directions, and whether each was `steered`."""
    snapshot = service.store.snapshot()
    return [
        {**read_probe(snapshot, name).summary(), "steered": bool(snapshot.derived(SteeringRecord, entry))}
        for name, entry in probe_entries(snapshot).items()
    ]


@route(routes, "/probe", {200: {"content": {BYTES: {}}}}, response_model=dict[str, Any])
def probe(service: Service, options: ProbeOptions) -> Response:
    """One whole probe, as `featurestore probe export` writes it."""
    saved = service.store.probes[options.name]
    if options.format == "json":
        return Response(saved.model_dump_json(), media_type=JSON)
    return Response(to_bytes(saved), media_type=BYTES)
