"""What all commands share: `--store`, `--json`, grouped help, and errors without tracebacks."""

import copy
import dataclasses
import io
import json
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup, TyperOption

from featurestore.errors import FeatureStoreError, FeatureStoreWarning, InputError, needs_extra
from featurestore.options import COMMON
from featurestore.utils.progress import say

_FEW = 10  # commands or flags, which need no groups
_MORE = "More commands"
_COMMANDS = {
    "Common commands": ["run", "generate", "audit", "auc", "sweep", "probe", "score", "ls", "serve"],
    "More analyses": [
        "evaluate",
        "matrix",
        "compare",
        "controls",
        "ensemble",
        "project",
        "study",
        "steering",
    ],
    "Data": ["show", "sql", "export", "relabel"],
    "Past results": ["history", "replay"],
    "Maintenance": ["copy", "verify", "rm", "gc"],
}


def command_groups(names: list[str]) -> dict[str, list[str]]:
    """A program's commands, by heading."""
    groups = {title: [name for name in listed if name in names] for title, listed in _COMMANDS.items()}
    if len(groups["Common commands"]) < 2:  # those of `featurestore probe`
        return {"Commands": names}
    groups[_MORE] = [name for name in names if not any(name in listed for listed in groups.values())]
    return {title: listed for title, listed in groups.items() if listed}


def parameter_groups(parameters: list[Any]) -> dict[str, list[Any]]:
    """A command's arguments and flags, by heading. A flag that names no group is a common one."""
    groups: dict[str, list[Any]] = {"Arguments": [], COMMON["group"]: []}
    for parameter in parameters:
        title = (parameter.rich_help_panel or COMMON["group"]) if len(parameters) > _FEW else "Options"
        groups.setdefault("Arguments" if parameter.param_type_name == "argument" else title, []).append(
            parameter
        )
    return {title: listed for title, listed in groups.items() if listed}


class GroupedCommand(TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        for title, parameters in parameter_groups(self.params).items():
            with formatter.section(title):
                formatter.write_dl([row for item in parameters if (row := item.get_help_record(ctx))])


StoreOption = Annotated[
    str | None,
    typer.Option(
        "--store",
        help="A folder or s3://…; for reads and queries, also http://…. Default: $FEATURESTORE, else ./store.",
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

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in command_groups(self.list_commands(ctx)).items():
            commands: dict[str, Any] = {name: self.get_command(ctx, name) for name in names}
            with formatter.section(title):
                formatter.write_dl([(name, item.get_short_help_str(200)) for name, item in commands.items()])


class _App(typer.Typer):
    def command(self, name: str | None = None, **settings: Any) -> Any:
        return super().command(name, cls=GroupedCommand, **settings)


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
    return _App(
        cls=cls,
        help=description,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
        **settings,
    )


def _plain(value: Any) -> Any:
    return dataclasses.asdict(value) if dataclasses.is_dataclass(type(value)) else str(value)


def print_json(value: Any) -> None:
    """NaN and infinities are null."""
    print(json.dumps(json.loads(json.dumps(value, default=_plain), parse_constant=lambda _: None), indent=1))


def print_result(value: Any, json: bool, words: str | None = None) -> None:
    """With `--json` the value, and otherwise these words or its own."""
    if json:
        return print_json(value)
    print(value if words is None else words)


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
        with needs_extra("ingest"):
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
