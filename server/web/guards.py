"""What every request passes first: the Host header, the token and the size limits."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.limits import Limits
from server.web.problems import Problems, Refusal, respond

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
        started = False

        async def send_with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        try:
            self._check(scope)
            await self._app(scope, receive, send_with_headers)
        except asyncio.CancelledError:  # the server is stopping, and would log a traceback
            if not started:
                stopping = Refusal(
                    503, "FeatureStoreError", "The server is stopping. Ask again when it is back."
                )
                await respond(stopping.problem)(scope, receive, send_with_headers)
        except Exception as error:
            if started:  # the connection is dropped, so that half a download cannot pass for a whole one
                raise
            await respond(self._problems.of(error))(scope, receive, send_with_headers)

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
            raise Refusal(
                401,
                "InputError",
                f"This server needs its token, and {'that is not it' if given else 'none was given'}. Set "
                "FEATURESTORE_TOKEN, pass token= to featurestore.open, or send `Authorization: Bearer TOKEN`.",
            )

    def _check_size(self, scope: Scope, headers: Headers) -> None:
        url, body = self._limits.url_bytes, self._limits.body_bytes
        if len(scope["raw_path"]) + len(scope["query_string"]) > url:
            raise Refusal(414, "LimitError", f"The URL is longer than {url} bytes. Shorten the request.")
        if "transfer-encoding" in headers:
            raise Refusal(411, "LimitError", "A body must state its size. Send it with Content-Length.")
        if int(headers.get("content-length", 0)) > body:
            raise Refusal(413, "LimitError", f"The body is larger than {body} bytes. Send less at a time.")
