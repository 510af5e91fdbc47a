"""The application: the routes and the pages, behind the guards."""

import gzip
import subprocess
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response, Security
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse
from fastapi.security import HTTPBearer
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException

from featurestore.options import explain
from featurestore.utils.hashing import digest
from featurestore.utils.version import __version__, versions
from server.limits import Limits
from server.routes import catalog, chat, results, rows, scoring
from server.routes.chat_request import ChatRequest
from server.routes.service import Service
from server.web.guards import Guards, Refusal, is_openai, respond
from server.web.routing import route
from server.web.schemas import Health, Problem

_STATIC = Path(__file__).parent / "static"
# In another process: the bundler holds the GIL for seconds, and keeps its memory.
_BUNDLE = "import sys, vl_convert; sys.stdout.buffer.write(vl_convert.javascript_bundle().encode())"


def _add_pages(app: FastAPI, service: Service) -> None:
    """The explorer and the API's reference page. Neither loads anything from another host."""
    key, lock = digest("vega", versions("vl-convert-python")), threading.Lock()

    def bundle() -> bytes:
        with lock:
            if (packed := service.cache.get(key)) is None:
                made = subprocess.run([sys.executable, "-P", "-c", _BUNDLE], capture_output=True, check=True)
                service.cache.put(key, packed := gzip.compress(made.stdout))
            return packed

    @app.get("/", include_in_schema=False)
    async def explorer() -> Response:
        return FileResponse(_STATIC / "index.html")

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        return FileResponse(_STATIC / "docs.html")

    @app.get("/static/vega.js", include_in_schema=False)
    async def vega(request: Request) -> Response:
        headers = {"ETag": f'"{key}"', "Vary": "Accept-Encoding"}
        if request.headers.get("if-none-match") == headers["ETag"]:
            return Response(status_code=304, headers=headers)
        packed = await service.reads.run(bundle)
        if "gzip" in request.headers.get("accept-encoding", ""):
            return Response(packed, 200, {**headers, "Content-Encoding": "gzip"}, "text/javascript")
        return Response(gzip.decompress(packed), 200, headers, "text/javascript")

    app.mount("/static/swagger", StaticFiles(directory=str(files("fastapi_offline") / "static")))
    app.mount("/static", StaticFiles(directory=_STATIC))


_DESCRIPTION = """Probe queries, SQL and hidden states from one store. Options have the same names, and give the same
numbers, as in Python and the shell. An unknown parameter is refused. [The explorer](./) uses only these routes."""


_MESSAGES = '"messages": [{"role": "user", "content": "…"}]'
# For each route with a body: its fields, and what to send.
_BODIES = {
    "/jobs": (("operation", "query"), '{"operation": "NAME", "query": {…}}'),
    "/score": (
        scoring.ScoreRequest.model_fields,
        f'{{"probe": "NAME", "text": "…"}} or {{"probe": "NAME", {_MESSAGES}}}',
    ),
    "/v1/chat/completions": (ChatRequest.model_fields, f'{{"model": "ID", {_MESSAGES}}}'),
}


async def _invalid_body(request: Request, error: Any) -> Response:
    path, faults = request.url.path, [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
    fields, usual = _BODIES.get(path, ((), ""))
    detail, param = explain(faults, fields), next((str(f["loc"][0]) for f in faults if f["loc"]), None)
    if any(f["type"] == "json_invalid" or (not f["loc"] and f["type"] != "value_error") for f in faults):
        detail, param = "The body must be a JSON object, sent with Content-Type: application/json.", None
    if usual and (
        param is None or any(f["type"] == "missing" or f["loc"][:1] == ("messages",) for f in faults)
    ):
        detail += f" Send {usual}."
    code = "unsupported_parameter" if faults[0]["type"] == "extra_forbidden" else None
    if code and is_openai(path):
        detail += f" This server supports: {', '.join(fields)}."
    return respond(
        Refusal(422, "InputError", detail.encode(errors="replace").decode(), param, code).problem, path
    )


async def _no_route(request: Request, error: Any) -> Response:
    kind, cause = "NotFoundError" if error.status_code == 404 else "InputError", error.detail
    path = request.url.path
    if error.status_code == 404 and path in ("/score", "/v1/chat/completions", "/v1/models"):
        cause = "This server loads no model, so it scores and writes no text. Start it with --with-model"
    response = respond(
        Problem(status=error.status_code, error=kind, detail=f"{cause}. /docs lists the routes."), path
    )
    response.headers.update(error.headers or {})
    return response


def create_app(
    location: str,
    *,
    token: str | None = None,
    loopback: bool = True,
    with_model: bool = False,
    stop_on_flag: bool = False,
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
    scored = [scoring.router(service), chat.router(service, stop_on_flag)] if with_model else []
    for routes in (results.routes, catalog.routes, rows.routes, *scored):
        app.include_router(routes, dependencies=described)

    @route(app.router, "/health", tags=["server"])
    async def health() -> Health:
        """Whether the server is up, and its limits. It needs no token."""
        return Health(version=__version__, with_model=with_model, limits=asdict(service.limits))

    app.state.service = service
    _add_pages(app, service)
    return app
