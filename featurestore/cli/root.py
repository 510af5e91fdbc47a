"""The `featurestore` command. Other packages add subcommands through entry points, imported on use."""

from functools import cache
from typing import Annotated, Any

import typer

from featurestore.cli import commands
from featurestore.cli.common import Commands, new_app, run_app
from featurestore.errors import suggestion
from featurestore.utils.version import __version__


@cache
def _added() -> dict[str, Any]:
    from importlib.metadata import entry_points

    return {point.name: point for point in entry_points(group="featurestore.commands")}


class _Commands(Commands):
    def list_commands(self, ctx: Any) -> list[str]:
        return [*self.commands, *(name for name in _added() if name not in self.commands)]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            if cmd_name not in _added():
                if not cmd_name.startswith("-"):
                    ctx.fail(f"No such command {cmd_name!r}.{suggestion(cmd_name, self.list_commands(ctx))}")
                return None
            target = _added()[cmd_name].load()
            if not isinstance(target, typer.Typer):
                target, function = new_app(), target
                target.command(cmd_name)(function)
            self.commands[cmd_name] = typer.main.get_command(target)
        return self.commands[cmd_name]


app = new_app("Fit and audit probes of stored hidden states. `ingest run` fills the store.", cls=_Commands)


@app.callback(invoke_without_command=True)
def _root(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(__version__)
        raise typer.Exit


for _command in (
    *(commands.ls, commands.show, commands.sql, commands.export, commands.history),
    *(commands.verify, commands.rm, commands.gc, commands.copy),
):
    app.command()(_command)


def main() -> None:
    run_app(app, "featurestore")
