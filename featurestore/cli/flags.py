"""A command's flags, made from the fields of an options model.

In `--help`, a flag comes under the group that its field names (see `featurestore.options.group`), else under the
`title` of the class that declares the field.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from featurestore.options import COMMON, Options, inner_types, takes_list
from featurestore.utils.display import flag

Command = Callable[..., None]
# By an option's last word, where that is no noun.
_METAVARS = {"out": "COLUMN", "by": "COLUMN", "on": "SLICE"}


def _owner(model: type[Options], name: str) -> Any:
    return next(base for base in model.__mro__ if name in inspect.get_annotations(base))


def _heading(model: type[Options], name: str) -> str:
    field = model.model_fields[name]
    marks: Any = COMMON if field.is_required() else field.json_schema_extra or {}
    return marks.get("group") or _owner(model, name).model_config.get("title") or "More options"


def _parameter(model: type[Options], name: str) -> inspect.Parameter:
    field = model.model_fields[name]
    kinds, default = inner_types(field.annotation), None if field.is_required() else field.default
    settings: dict[str, Any] = {"show_default": False, "rich_help_panel": _heading(model, name)}
    kind: Any = list[str] | None if takes_list(field) else str | None
    if field.annotation in (bool, bool | None):
        names = flag(name) if default is False else f"{flag(name)}/{flag('no_' + name)}"
        kind, option = bool | None, typer.Option(names, help=field.description, **settings)
    else:
        choices = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
        word = name.rpartition("_")[2]
        is_count = int in kinds and word != "layers"
        metavar = "|".join(choices) or ("N" if is_count else _METAVARS.get(word, word.upper()))
        shown = ",".join(map(str, default)) if isinstance(default, list) else str(default)
        note = "" if default in (None, []) else f" Default: {shown}."
        option = typer.Option(flag(name), help=f"{field.description}{note}", metavar=metavar, **settings)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=inspect.Parameter.empty if field.is_required() else None,
        annotation=Annotated[kind, option],
    )


def with_flags(model: type[Options]) -> Callable[[Command], Command]:
    """The command's `**options` get the flags that were given, as text, for the model to validate."""

    def rank(name: str) -> tuple[bool, int]:
        """What is required comes first, then a model's own fields before those that it inherits."""
        return not model.model_fields[name].is_required(), model.__mro__.index(_owner(model, name))

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command, eval_str=True)
        declared = [
            p.replace(kind=p.KEYWORD_ONLY) for p in signature.parameters.values() if p.name != "options"
        ]
        names = sorted((name for name in model.model_fields if name not in signature.parameters), key=rank)

        @functools.wraps(command)
        def run(**given: Any) -> None:
            for name in names:
                value = given.pop(name)
                if value is not None and value != []:
                    given[name] = value[0] if isinstance(value, list) and len(value) == 1 else value
            command(**given)

        first = [p for p in declared if p.default is p.empty]
        parameters = [
            *first,
            *(_parameter(model, name) for name in names),
            *(p for p in declared if p not in first),
        ]
        run.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        return run

    return decorate
