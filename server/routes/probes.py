"""Saved probes and their steering, which need no model."""

from __future__ import annotations

from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from analyses.dose_response import dose_response
from analyses.results import SteeringResult
from featurestore.options import Options
from featurestore.probes.collection import probe_entries, read_probe
from featurestore.probes.saved import to_bytes
from featurestore.query import Name
from featurestore.storage.records import SteeringRecord
from server.routes.figures import FILES, FigureOptions, drawn, figure_response
from server.routes.service import Service
from server.web.parameters import NoOptions, documented, parse

_BYTES = "application/octet-stream"


class ProbeOptions(Options):
    name: Name = Field(description="The name of a saved probe.", examples=["errors"])
    format: Literal["json", "safetensors"] = Field("json", description="Which of its two kinds of file.")


class SteeringOptions(Options):
    probe: Name = Field(description="The name of a saved probe.", examples=["errors"])


class SteeringFigureOptions(SteeringOptions, FigureOptions):
    pass


def router(service: Service) -> APIRouter:
    routes, now = APIRouter(tags=["monitor"]), service.repository.snapshot

    @routes.get("/probes", **documented(NoOptions))
    def probes(request: Request) -> list[dict[str, Any]]:
        """The saved probes, without their directions, and whether each was `steered`."""
        parse(NoOptions, request)
        snapshot = now()
        return [
            {**read_probe(snapshot, name).summary(), "steered": bool(snapshot.derived(SteeringRecord, entry))}
            for name, entry in probe_entries(snapshot).items()
        ]

    @routes.get(
        "/probe", response_model=dict[str, Any], **documented(ProbeOptions, {200: {"content": {_BYTES: {}}}})
    )
    def probe(request: Request) -> Response:
        """One whole probe, as `featurestore probe export` writes it."""
        asked = parse(ProbeOptions, request)
        saved = read_probe(now(), asked.name)
        if asked.format == "json":
            return Response(saved.model_dump_json(), media_type="application/json")
        return Response(to_bytes(saved), media_type=_BYTES)

    @routes.get("/steering", response_model=SteeringResult, **documented(SteeringOptions))
    async def steering(request: Request) -> Any:
        """The dose-response curve that `ingest steer` measured for a probe."""
        name = parse(SteeringOptions, request).probe
        return await service.reads.run(lambda: dose_response(now(), name))

    @routes.get("/steering/chart", response_model=dict[str, Any], **documented(SteeringFigureOptions, FILES))
    async def steering_chart(request: Request) -> Response:
        """Its figure."""
        asked = parse(SteeringFigureOptions, request)
        named = await service.reads.run(lambda: drawn(dose_response(now(), asked.probe), asked.format))
        return figure_response(named, asked.format)

    return routes
