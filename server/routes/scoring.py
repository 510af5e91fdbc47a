"""`/probes` and `/score`, which only `serve --with-model` has."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field

from featurestore.errors import InputError, needs_extra
from featurestore.options import Options
from featurestore.query import Name
from server.parameters import NoOptions, documented, parse
from server.schemas import Scored
from server.service import Service

_MONITORS = 8


class ScoreRequest(Options):
    model_config = ConfigDict(defer_build=False)

    probe: Name = Field(description="The name of a saved probe.", examples=["errors"])
    text: str = Field(min_length=1, max_length=20_000, examples=["12 + 7 = 20\n20 - 5 = 15"])
    read: Name | None = Field(None, description="Where to read. Default: as `featurestore score` does.")


def router(service: Service) -> APIRouter:
    with needs_extra("ingest"):
        import torch  # noqa: F401  (a missing extra is told at the start, not at the first request)

        from ingest import Monitor

    routes, store = APIRouter(tags=["monitor"]), service.store
    monitors: dict[str, Any] = {}  # by entry, so that a replaced probe gets a new one

    def run(body: ScoreRequest) -> Any:
        entry = store.probes._entry(body.probe)
        if entry not in monitors:
            monitors[entry] = Monitor(store.probes[body.probe], store=store)
            if len(monitors) > _MONITORS:
                del monitors[next(iter(monitors))]
        return monitors[entry].score_text(body.text, read=body.read).to_dict()

    @routes.get("/probes", **documented(NoOptions))
    def probes(request: Request) -> list[dict[str, Any]]:
        """The saved probes, without their directions."""
        parse(NoOptions, request)
        return [store.probes[name].summary() for name in store.probes]

    @routes.post("/score", response_model=Scored, **documented(NoOptions))
    async def score(body: ScoreRequest, request: Request) -> Any:
        """Run a text through a saved probe's model, and score each step. The first call loads the model."""
        parse(NoOptions, request)
        if body.read and body.read.startswith(
            "regex:"
        ):  # a pattern that backtracks would hold the GIL for good
            raise InputError("read: a server runs no caller's regex. Use `featurestore score` for that.")
        return await service.model.run(lambda: run(body))

    return routes
