"""`--help`: the common few commands or flags first, and the rest in named groups."""

from __future__ import annotations

from typing import Any

from typer.core import TyperCommand

from featurestore.options import COMMON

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
