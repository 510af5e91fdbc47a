"""What every request passes first: the Host header, the token and the size limits; and errors as answers."""

import asyncio
import hmac
import ipaddress
import json
import logging
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from featurestore import errors
from server.limits import Limits
from server.web.schemas import Problem

log = logging.getLogger("uvicorn.error")
_STATUS = {
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.InputError: 422,
    errors.LimitError: 422,
}
_OPENAI_KINDS = {
    401: ("authentication_error", "invalid_api_key"),
    429: ("rate_limit_error", "rate_limit_exceeded"),
}


class _CodedProblem(Problem):
    """With what only the OpenAI API tells."""

    param: str | None = Field(exclude=True)
    code: str | None = Field(exclude=True)


class Refusal(Exception):
    """An answer that only HTTP has, such as overload."""

    def __init__(
        self, status: int, error: str, detail: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(detail)
        self.problem: Problem = _CodedProblem(
            status=status, error=error, detail=detail, param=param, code=code
        )


def busy(what: str) -> Refusal:
    return Refusal(429, "LimitError", f"The server has all the {what} that it can take. Try again shortly.")


def is_openai(path: str) -> bool:
    return f"{path}/".startswith("/v1/")


def _openai_error(problem: Problem) -> dict[str, Any]:
    usual = "server_error" if problem.status >= 500 else "invalid_request_error"
    kind, code = _OPENAI_KINDS.get(problem.status, (usual, getattr(problem, "code", None)))
    param = getattr(problem, "param", None)
    return {"error": {"message": problem.detail, "type": kind, "param": param, "code": code}}


def error_event(problem: Problem) -> str:
    """For a stream of the OpenAI API, whose status has been sent. Clients raise on it."""
    return f"data: {json.dumps(_openai_error(problem))}\n\n"


def respond(problem: Problem, path: str = "") -> Response:
    """In the shape that the clients of this path expect."""
    status, body = problem.status, problem.model_dump()
    if is_openai(path):
        status, body = 400 if status == 422 else status, _openai_error(problem)
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(status)
    return Response(json.dumps(body), status, headers, "application/json")


class Problems:
    def __init__(self, locations: Iterable[str]) -> None:
        paths = {path for item in locations for path in (item, os.path.realpath(item))}
        longest_first = sorted(paths, key=len, reverse=True)
        self._paths = re.compile(rf"(?<![\w/])(?:{'|'.join(map(re.escape, longest_first))})(?![\w-])")

    def of(self, error: BaseException) -> Problem:
        if isinstance(error, Refusal):
            return error.problem
        if isinstance(error, MemoryError):
            error = errors.LimitError("The server ran out of memory. Narrow the slice or the layers.")
        if not isinstance(error, errors.FeatureStoreError):
            log.error("A request failed", exc_info=error)
            detail = f"The server failed with {type(error).__name__}. Its log has the cause."
            return Problem(status=500, error="FeatureStoreError", detail=detail)
        status = next((code for kind, code in _STATUS.items() if isinstance(error, kind)), 500)
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        detail = self._paths.sub("<server>", str(error)).encode(errors="backslashreplace").decode()
        return Problem(status=status, error=name, detail=detail)


# These hold nothing from the store. The page must load before it can ask for the token.
PUBLIC = ("/", "/health", "/docs", "/openapi.json")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data: blob:; object-src 'none'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _names_loopback(header: str) -> bool:
    try:
        return "@" not in header and is_loopback(urlsplit(f"//{header}").hostname or "")
    except ValueError:
        return False


class Guards:
    """Also turns every exception into a JSON answer."""

    def __init__(
        self, app: ASGIApp, *, token: str | None, loopback: bool, limits: Limits, problems: Problems
    ) -> None:
        self._app, self._token, self._loopback = app, token, loopback
        self._limits, self._problems = limits, problems

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started = is_event_stream = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started, is_event_stream
            if message["type"] == "http.response.start":
                started = True
                headers = MutableHeaders(scope=message)
                is_event_stream = headers.get("content-type", "").startswith("text/event-stream")
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            self._check(scope)
            await self._app(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # the server is stopping, and would log a traceback
            stopping = Refusal(503, "FeatureStoreError", "The server is stopping. Ask again when it is back.")
            if is_event_stream:
                await send({"type": "http.response.body", "body": error_event(stopping.problem).encode()})
            elif not started:
                await respond(stopping.problem, scope["path"])(scope, receive, send_with_headers)
        except Exception as error:
            if started:  # the connection is dropped, so that half a download cannot pass for a whole one
                raise
            await respond(self._problems.of(error), scope["path"])(scope, receive, send_with_headers)

    def _check(self, scope: Scope) -> None:
        headers = Headers(scope=scope)
        if self._loopback and not _names_loopback(headers.get("host", "")):
            raise Refusal(
                400,
                "InputError",
                "This server answers only to the Host localhost. Use that name or 127.0.0.1.",
            )
        self._check_size(scope, headers)
        if scope["path"] in PUBLIC or scope["path"].startswith("/static/"):
            return
        if headers.get("sec-fetch-site") == "cross-site" and headers.get("sec-fetch-dest") != "document":
            raise Refusal(403, "InputError", "Another site's page cannot use this server. Open it directly.")
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if self._token and not (
            scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode(), self._token.encode())
        ):
            cause = f"This server needs its token, and {'that is not it' if given else 'none was given'}."
            ways = "Set FEATURESTORE_TOKEN, pass token= to featurestore.open"
            if is_openai(scope["path"]):
                ways = "Give it as the client's API key"
            raise Refusal(401, "InputError", f"{cause} {ways}, or send `Authorization: Bearer TOKEN`.")

    def _check_size(self, scope: Scope, headers: Headers) -> None:
        url, body = self._limits.url_bytes, self._limits.body_bytes
        if len(scope["raw_path"]) + len(scope["query_string"]) > url:
            raise Refusal(414, "LimitError", f"The URL is longer than {url} bytes. Shorten the request.")
        if "transfer-encoding" in headers:
            raise Refusal(411, "LimitError", "A body must state its size. Send it with Content-Length.")
        if int(headers.get("content-length", 0)) > body:
            raise Refusal(413, "LimitError", f"The body is larger than {body} bytes. Send less at a time.")
