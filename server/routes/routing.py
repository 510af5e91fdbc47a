"""From a plain function to a route."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request

from server.web.parameters import NoOptions, documented, parse, refuse_repeated_keys

Handler = Callable[..., Any]


def route(
    routes: APIRouter,
    path: str,
    responses: dict[int, Any] | None = None,
    method: str = "GET",
    **settings: Any,
) -> Callable[[Handler], Handler]:
    """Add a handler, which names what it needs: `service`, `request`, and `asked`, typed as its options model.

    FastAPI fills its other parameters, from the path or the body. A handler that is not `async` runs in one of the
    service's pools, and is abandoned if its caller hangs up.
    """

    def add(handler: Handler) -> Handler:
        signature = inspect.signature(handler, eval_str=True)
        wanted = signature.parameters
        model = settings.pop("options", None) or (
            wanted["asked"].annotation if "asked" in wanted else NoOptions
        )

        async def endpoint(request: Request, **given: Any) -> Any:
            service, asked = request.app.state.service, parse(model, request)
            if "body" in given:
                await refuse_repeated_keys(request)
            offered = {"service": service, "request": request, "asked": asked, **given}
            call = partial(handler, **{name: offered[name] for name in wanted})
            if inspect.iscoroutinefunction(handler):
                return await call()
            has_sql = hasattr(asked, "q") or getattr(asked, "where", None)
            return await (service.sql if has_sql else service.reads).run(call, request)

        request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request)
        others = [p for name, p in wanted.items() if name not in ("service", "request", "asked")]
        endpoint.__signature__ = signature.replace(parameters=[request, *others])  # type: ignore[attr-defined]
        about = {"name": handler.__name__, "description": inspect.getdoc(handler), **settings}
        routes.add_api_route(path, endpoint, methods=[method], **about, **documented(model, responses))
        return handler

    return add
