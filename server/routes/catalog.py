"""`/datasets` and `/sql`."""

from __future__ import annotations

import json

from fastapi import APIRouter, Request, Response
from pydantic import Field

from featurestore.options import Options
from featurestore.remote_protocol import ARROW, TRUNCATED
from server.parameters import NoOptions, documented, parse
from server.sandbox import Format
from server.schemas import DatasetInfo, SqlAnswer
from server.service import Service


class SqlQuery(Options):
    q: str = Field(
        description="One SELECT on the tables examples, chains and datasets.",
        examples=["SELECT position, count(*) AS n FROM examples GROUP BY 1"],
    )
    format: Format = Field("json", description="JSON, or an Arrow stream, which keeps types and holds more.")


_CUT = {
    TRUNCATED: {
        "description": "Present if a limit cut the result, and says which.",
        "schema": {"type": "string"},
    }
}


def router(service: Service) -> APIRouter:
    routes = APIRouter(tags=["catalog"])

    @routes.get("/datasets", response_model=list[DatasetInfo], **documented(NoOptions))
    def datasets(request: Request) -> Response:
        """Each dataset, with its model, layers, slices and label counts."""
        parse(NoOptions, request)
        return Response(json.dumps(service.store.datasets()), media_type="application/json")

    @routes.get(
        "/sql",
        response_model=SqlAnswer,
        **documented(SqlQuery, {200: {"content": {ARROW: {}}, "headers": _CUT}}),
    )
    async def sql(request: Request) -> Response:
        """Read the catalog, within the limits on time, memory, rows and bytes that /health states."""
        asked = parse(SqlQuery, request)
        answer = await service.sql.run(
            lambda: service.sandbox.run(service.store._snapshot(), asked.q, asked.format)
        )
        kind = ARROW if asked.format == "arrow" else "application/json"
        return Response(answer.body, headers={TRUNCATED: answer.cut} if answer.cut else {}, media_type=kind)

    return routes
