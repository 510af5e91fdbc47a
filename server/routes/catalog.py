"""`/datasets`, `/show` and `/sql`."""

from __future__ import annotations

import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from featurestore.options import Options
from featurestore.remote.protocol import ARROW, TRUNCATED
from server.routes.service import Service
from server.routes.streams import attachment
from server.sandbox.runner import Format
from server.web.parameters import NoOptions, documented, parse
from server.web.schemas import DatasetInfo, SqlAnswer


class SqlQuery(Options):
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


_CUT = {
    TRUNCATED: {
        "description": "Present if a limit cut the result, and says which.",
        "schema": {"type": "string"},
    }
}


_VERSIONED = {
    "X-Store-Version": {
        "description": "The number and checksum of the store's newest commit. Any write changes it.",
        "schema": {"type": "string"},
    }
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["catalog"])

    @routes.get(
        "/datasets", response_model=list[DatasetInfo], **documented(NoOptions, {200: {"headers": _VERSIONED}})
    )
    def datasets(request: Request) -> Response:
        """Each dataset, with its model, layers, slices and label counts."""
        parse(NoOptions, request)
        while True:
            commit, found = service.repository.snapshot().commit, service.store.datasets()
            if service.repository.snapshot().checksum == commit.checksum:  # no write came between
                version = {"X-Store-Version": f"{commit.number}-{commit.checksum[:8]}"}
                return Response(json.dumps(found), headers=version, media_type="application/json")

    @routes.get("/show", **documented(ShowOptions))
    async def show(request: Request) -> dict[str, Any]:
        """A dataset's settings, the command that made it, its slices, first examples and skipped rows."""
        asked = parse(ShowOptions, request)
        return await service.reads.run(lambda: service.store.show(asked.name, model=asked.model))

    @routes.get(
        "/sql",
        response_model=SqlAnswer,
        **documented(SqlQuery, {200: {"content": {ARROW: {}}, "headers": _CUT}}),
    )
    async def sql(request: Request) -> Response:
        """Read the catalog, within the limits on time, memory, rows and bytes that /health states."""
        asked = parse(SqlQuery, request)
        answer = await service.sql.run(
            lambda: service.sandbox.run(service.repository.snapshot(), asked.q, asked.format), request
        )
        headers = {TRUNCATED: answer.cut} if answer.cut else {}
        if asked.format == "arrow":
            return Response(answer.body, headers={**headers, **attachment("query.arrow")}, media_type=ARROW)
        return Response(answer.body, headers=headers, media_type="application/json")

    return routes
