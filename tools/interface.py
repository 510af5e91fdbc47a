"""What the product offers its users, found from the code: Python names and commands."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
from functools import cache
from importlib import import_module

import typer

PACKAGES = ("featurestore", "ingest", "analyses")
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")
# Methods that the other packages call, and users do not.
_INTERNAL = {"of", "snapshot", "refresh", "history_rows", "read_layers", "texts", "advance"}


def public_names():
    """{"analyses.auc": the function, …}: what the packages export."""
    packages = map(import_module, PACKAGES)
    return {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in packages
        for name in package.__all__
    }


def is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def fields(cls):
    """The public data attributes of a class, each with its description or None."""
    if hasattr(cls, "model_fields"):
        return {name: field.description for name, field in cls.model_fields.items()}
    names = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body
    described = {
        field.target.id: text.value.value
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign)
        and isinstance(text, ast.Expr)
        and isinstance(text.value, ast.Constant)
    }
    return {
        name: described.get(name)
        for name in [*names, *inspect.get_annotations(cls)]
        if not name.startswith("_")
    }


def members(cls):
    """The public methods and properties that this project gives a class, inherited ones too."""
    if cls.__name__ == "RemoteStore":  # they are those of Store
        return {}
    return {
        name: getattr(cls, name)
        for base in reversed(cls.__mro__)
        if is_ours(base)
        for name, value in vars(base).items()
        if (not name.startswith(("_", "model_")) or name in _PROTOCOLS)
        and name not in {*_INTERNAL, *getattr(cls, "_fields", ())}  # a named tuple's are listed as fields
        and (inspect.isroutine(value) or inspect.isdatadescriptor(value))
    }


def parameters(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


@cache
def commands():
    """{"featurestore probe fit": its typer command, …}, with the two programs and their groups."""

    def walk(path, command):
        yield path, command
        for name in command.list_commands(None) if is_group(command) else ():
            yield from walk(f"{path} {name}", command.get_command(None, name))

    programs = {"featurestore": "featurestore.cli.root", "ingest": "ingest.cli.root"}
    return {
        path: command
        for name, module in programs.items()
        for path, command in walk(name, typer.main.get_command(import_module(module).app))
    }


def is_group(command):
    return hasattr(command, "list_commands")


def options(command):
    return [parameter for parameter in command.params if parameter.param_type_name == "option"]


def flags(command):
    return {flag for option in options(command) for flag in option.opts + option.secondary_opts}
