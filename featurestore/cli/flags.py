"""A command's flags, made from the fields of an options model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo

from featurestore.options import Options

Command = Callable[..., None]


def _kinds(annotation: Any) -> list[Any]:
    """The annotation and everything inside it."""
    return [annotation, *(kind for part in get_args(annotation) for kind in _kinds(part))]


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _parameter(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = _kinds(field.annotation)
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    default = None if field.is_required() else field.default
    shown = ",".join(map(str, default)) if isinstance(default, list) else str(default)
    kind: Any = list[str] | None if any(get_origin(kind) is list for kind in kinds) else str | None
    if field.annotation is bool:
        kind = bool | None
        names = f"{flag(name)}/{flag('no_' + name)}" if default else flag(name)
        option = typer.Option(names, help=field.description, show_default=False)
    else:
        metavar = "|".join(choices) or ("N" if int in kinds else name.rpartition("_")[2].upper())
        note = "" if default is None else f" Default: {shown}."
        option = typer.Option(
            flag(name), help=f"{field.description}{note}", metavar=metavar, show_default=False
        )
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
        annotation=Annotated[kind, option],
    )


def with_flags(model: type[Options]) -> Callable[[Command], Command]:
    """The command's `**options` get the flags that were given, as text, for the model to validate."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        own = [
            p.replace(kind=p.KEYWORD_ONLY)
            for p in signature.parameters.values()
            if p.kind is not p.VAR_KEYWORD
        ]
        fields = {
            name: field for name, field in model.model_fields.items() if name not in signature.parameters
        }

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for name in fields:
                value = given.pop(name)
                if value is not None and value != []:
                    given[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
            command(**given)

        # What is required comes first, then a model's own fields before those that it inherits.
        def rank(name: str) -> tuple[bool, int]:
            owners = (
                i for i, base in enumerate(model.__mro__) if name in vars(base).get("__annotations__", ())
            )
            return not fields[name].is_required(), next(owners, 0)

        added = [_parameter(name, fields[name]) for name in sorted(fields, key=rank)]
        required = [p for p in own if p.default is p.empty]
        parameters = required + added + [p for p in own if p not in required]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
