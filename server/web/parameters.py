"""Parameters, parsed and documented from an options model.

FastAPI's own parsing keeps the last of a repeated parameter, and words its errors unlike Python's and the shell's.
"""

from __future__ import annotations

import json
from collections.abc import Container, Iterable
from functools import cache
from typing import Any, TypeVar

from starlette.requests import Request

from featurestore.errors import InputError
from featurestore.options import Options, takes_list
from server.web.schemas import Problem

Model = TypeVar("Model", bound=Options)
_PROBLEMS = {
    401: "The bearer token is missing or wrong.",
    404: "No such dataset, slice, layer, model or job.",
    422: "A parameter is unknown, invalid or past a limit.",
    429: "Overloaded. Wait for Retry-After seconds.",
}


class NoOptions(Options):
    pass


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


def parse(model: type[Model], request: Request) -> Model:
    return model.of(_grouped(request.query_params.multi_items(), _single(model)))


async def refuse_repeated_keys(request: Request) -> None:
    """For a body that FastAPI has already parsed, keeping the last of each key."""
    json.loads(await request.body(), object_pairs_hook=_grouped)


def _parameter(name: str, schema: dict[str, Any], required: bool) -> dict[str, Any]:
    """A query string has no null: an option is left out instead."""
    schema = {key: value for key, value in schema.items() if value is not None and key != "title"}
    if choices := [choice for choice in schema.pop("anyOf", ()) if choice != {"type": "null"}]:
        schema |= choices[0] if len(choices) == 1 else {"anyOf": choices}
    parameter = {"name": name, "in": "query", "required": required, "description": schema.pop("description")}
    if examples := schema.pop("examples", None):
        parameter["example"] = examples[0]
    return {**parameter, "schema": schema}


def documented(model: type[Options], responses: dict[int, Any] | None = None) -> dict[str, Any]:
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
