"""Errors as HTTP answers: the message that Python gives, less the server's paths."""

from __future__ import annotations

import json
import logging
import os
import re
from collections.abc import Iterable

from starlette.responses import Response

from featurestore import errors
from server.web.schemas import Problem

log = logging.getLogger("uvicorn.error")
_STATUS = {
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.InputError: 422,
    errors.LimitError: 422,
}


class Refusal(Exception):
    """An answer that only HTTP has, such as overload."""

    def __init__(self, status: int, error: str, detail: str) -> None:
        super().__init__(detail)
        self.problem = Problem(status=status, error=error, detail=detail)


def busy(what: str) -> Refusal:
    return Refusal(429, "LimitError", f"The server has all the {what} that it can take. Try again shortly.")


def respond(problem: Problem) -> Response:
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(problem.status)
    return Response(json.dumps(problem.model_dump()), problem.status, headers, "application/json")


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
