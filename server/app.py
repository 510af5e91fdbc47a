"""The application: the routes behind the guards."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from featurestore.options import explain
from featurestore.utils.version import __version__
from server.limits import Limits
from server.routes import catalog, page, queries, results, rows, scoring
from server.routes.service import Service
from server.web.guards import Guards
from server.web.problems import respond
from server.web.routing import route
from server.web.schemas import Health, Problem

_DESCRIPTION = """Probe queries, SQL and hidden states from one store. Options have the same names, and give the same
numbers, as in Python and the shell. An unknown parameter is refused. [The explorer](./) uses only these routes."""


async def _invalid_body(_: Request, error: Any) -> Response:
    faults = [{**fault, "loc": fault["loc"][1:] or fault["loc"]} for fault in error.errors()]
    detail = explain(faults, ("operation", "query", "probe", "text", "read"))
    if any(fault["type"] == "json_invalid" or fault["loc"] == ("body",) for fault in faults):
        detail = "The body must be a JSON object, sent with Content-Type: application/json."
    return respond(Problem(status=422, error="InputError", detail=detail.encode(errors="replace").decode()))


async def _no_route(request: Request, error: Any) -> Response:
    kind, cause = "NotFoundError" if error.status_code == 404 else "InputError", error.detail
    if error.status_code == 404 and request.url.path == "/score":
        cause = "This server loads no model, so it scores no text. Start it with --with-model"
    response = respond(
        Problem(status=error.status_code, error=kind, detail=f"{cause}. /docs lists the routes.")
    )
    response.headers.update(error.headers or {})
    return response


def create_app(
    location: str,
    *,
    token: str | None = None,
    loopback: bool = True,
    with_model: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """`loopback` refuses any Host header but this machine's own."""
    service = Service(location, limits or Limits())

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            service.close()

    app = FastAPI(
        title="Activation feature store",
        version=__version__,
        description=_DESCRIPTION,
        docs_url=None,  # the usual page loads its scripts from the internet
        redoc_url=None,
        servers=[{"url": "."}],  # relative, so that it holds behind a proxy's path prefix
        lifespan=lifespan,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={RequestValidationError: _invalid_body, HTTPException: _no_route},
    )
    app.add_middleware(
        Guards, token=token, loopback=loopback, limits=service.limits, problems=service.problems
    )
    described = [Security(HTTPBearer(auto_error=False))] if token else []  # Guards checks it
    scored = [scoring.router(service)] if with_model else []
    for routes in (queries.routes, catalog.routes, rows.routes, results.routes, *scored):
        app.include_router(routes, dependencies=described)

    @route(app.router, "/health", tags=["server"])
    async def health() -> Health:
        """Whether the server is up, and its limits. It needs no token."""
        return Health(version=__version__, with_model=with_model, limits=asdict(service.limits))

    app.state.service = service
    page.add_to(app, service)
    return app
