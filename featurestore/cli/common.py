"""What all commands share: `--store`, `--json`, the rule for repeated flags, and errors without tracebacks."""

from __future__ import annotations

import copy
import io
import json
import math
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperGroup, TyperOption

from featurestore.errors import FeatureStoreError, FeatureStoreWarning, InputError
from featurestore.utils.progress import say

StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="A folder or s3://…; to read or ask, also a server's http://…. Default: $FEATURESTORE, else ./store.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
ModelOption = Annotated[str | None, typer.Option(help="The model, where the store has several.")]


class Commands(TyperGroup):
    """A group whose commands refuse two values for a flag that takes one. Typer would keep the last."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None and not isinstance(command, TyperGroup):
            _refuse_repeats(command, ctx, rest)
        return name, command, rest


def _refuse_repeats(command: Any, parent: Any, arguments: list[str]) -> None:
    """Parse once as if every flag took a list. Other mistakes are left for the real parse to report."""
    collecting = copy.copy(command)
    collecting.params = [copy.copy(parameter) for parameter in command.params]
    single = [p for p in collecting.params if isinstance(p, TyperOption) and not p.multiple]
    for option in single:
        option.multiple = True
    context = typer.Context(collecting, parent, resilient_parsing=True)
    given = collecting.make_parser(context).parse_args(list(arguments))[0]
    for option in single:
        if len(set(values := given.get(option.name, ()))) == 1 or not values:
            continue
        if option.is_flag:
            raise InputError(f"{option.opts[0]} and {option.secondary_opts[0]} are both given. Drop one.")
        raise InputError(
            f"{option.opts[0]} is given {len(values)} times, and here it takes one value. Give it once; "
            "where it can name several datasets or slices, put commas between them."
        )


def new_app(description: str | None = None, cls: type[Commands] = Commands, **settings: Any) -> typer.Typer:
    return typer.Typer(
        cls=cls,
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def print_json(value: Any) -> None:
    def finite(item: Any) -> Any:
        if isinstance(item, dict):
            return {str(key): finite(part) for key, part in item.items()}
        if isinstance(item, list | tuple):
            return [finite(part) for part in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(finite(value), indent=1, default=str))


def run_app(app: typer.Typer, name: str) -> None:
    usual = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, FeatureStoreWarning):
            say(f"Warning: {message}")
        else:
            usual(message, category, *where)

    warnings.showwarning = show  # type: ignore[assignment]
    if isinstance(sys.stdout, io.TextIOWrapper):  # escape what its encoding lacks, as standard error does
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name=name)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except FeatureStoreError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error}. Check the path, its permissions and the free space, and run the command again: "
            "nothing committed is lost."
        )
    except MemoryError:
        sys.exit("Error: out of memory. Narrow the slice or the layers.")
