"""From a plain function to a route, whose parameters are parsed and documented from an options model.

FastAPI's own parsing keeps the last of a repeated parameter, and words its errors unlike Python's and the shell's.
"""

import inspect
import json
from collections.abc import Callable, Container, Iterable
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, Request

from featurestore.errors import InputError
from featurestore.options import Options, takes_list
from server.web.schemas import Problem

Handler = Callable[..., Any]
JSON, BYTES = "application/json", "application/octet-stream"
_PROBLEMS = {
    401: "The bearer token is missing or wrong.",
    404: "No such dataset, slice, layer, model or job.",
    422: "A parameter is unknown, invalid or past a limit.",
    429: "Overloaded. Wait for Retry-After seconds.",
}


def attachment(name: str) -> dict[str, str]:
    """The header that makes a browser, and /docs, save the bytes as they are."""
    return {"Content-Disposition": f'attachment; filename="{name}"'}


@cache
def _single(model: type[Options]) -> frozenset[str]:
    return frozenset(name for name, field in model.model_fields.items() if not takes_list(field))


def _grouped(pairs: Iterable[tuple[str, Any]], single: Container[str] | None = None) -> dict[str, Any]:
    """A repeated name's values become a list, unless it is `single`, as every name is by default."""
    given: dict[str, list[Any]] = {}
    for name, value in pairs:
        given.setdefault(name, []).append(value)
    for name, values in given.items():
        if len(values) > 1 and (single is None or name in single):
            raise InputError(f"{name}: it is given {len(values)} times, and here it takes one value.")
    return {name: values if len(values) > 1 else values[0] for name, values in given.items()}


def _parameter(name: str, schema: dict[str, Any], required: bool) -> dict[str, Any]:
    """A query string has no null: an option is left out instead."""
    schema = {key: value for key, value in schema.items() if value is not None and key != "title"}
    if choices := [choice for choice in schema.pop("anyOf", ()) if choice != {"type": "null"}]:
        schema |= choices[0] if len(choices) == 1 else {"anyOf": choices}
    parameter = {"name": name, "in": "query", "required": required, "description": schema.pop("description")}
    if (examples := schema.pop("examples", None)) and required:  # a form would send it along, unasked
        parameter["example"] = examples[0]
    return {**parameter, "schema": schema}


def _documented(model: type[Options], responses: dict[int, Any] | None) -> dict[str, Any]:
    """A route's keyword arguments that put the model's fields, and the usual errors, in the schema."""
    schema = model.model_json_schema()
    parameters = [
        _parameter(name, field, name in schema.get("required", ()))
        for name, field in schema["properties"].items()
    ]
    problems = {status: {"model": Problem, "description": text} for status, text in _PROBLEMS.items()}
    return {
        "openapi_extra": {"parameters": sorted(parameters, key=lambda item: not item["required"])},
        "responses": {**problems, **(responses or {})},
    }


def route(
    routes: APIRouter,
    path: str,
    responses: dict[int, Any] | None = None,
    method: str = "GET",
    **settings: Any,
) -> Callable[[Handler], Handler]:
    """Add a handler, which names what it needs: `service`, `request`, and `options`, typed as its options model.

    FastAPI fills its other parameters, from the path or the body. A handler that is not `async` runs in one of the
    service's pools, and is abandoned if its caller hangs up.
    """

    def add(handler: Handler) -> Handler:
        signature = inspect.signature(handler, eval_str=True)
        wanted = signature.parameters
        model = settings.pop("options_model", None) or (
            wanted["options"].annotation if "options" in wanted else Options
        )

        async def endpoint(request: Request, **given: Any) -> Any:
            service, options = (
                request.app.state.service,
                model.of(_grouped(request.query_params.multi_items(), _single(model))),
            )
            if "body" in given:  # of which FastAPI has kept the last of each key
                json.loads(await request.body(), object_pairs_hook=_grouped)
            offered = {"service": service, "request": request, "options": options, **given}
            call = partial(handler, **{name: offered[name] for name in wanted})
            if inspect.iscoroutinefunction(handler):
                return await call()
            has_sql = hasattr(options, "q") or getattr(options, "where", None)
            return await (service.sql if has_sql else service.reads).run(call, request)

        request = inspect.Parameter("request", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=Request)
        others = [p for name, p in wanted.items() if name not in ("service", "request", "options")]
        endpoint.__signature__ = signature.replace(parameters=[request, *others])  # type: ignore[attr-defined]
        about = {"name": handler.__name__, "description": inspect.getdoc(handler), **settings}
        routes.add_api_route(path, endpoint, methods=[method], **about, **_documented(model, responses))
        return handler

    return add
