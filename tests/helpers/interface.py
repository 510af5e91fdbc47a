"""What the product offers its users, found from the code: Python names and commands."""

import dataclasses
import inspect
from importlib import import_module
from pkgutil import resolve_name

import typer

PACKAGES = ("featurestore", "ingest", "analyses")
# Classes that public functions return, beside those of `analyses.results`.
_RETURNED = (
    "ingest.pipeline.IngestResult",
    "analyses.studies.report.Report",
)
_PROTOCOLS = ("__call__", "__getitem__", "__iter__", "__len__")


def public_names():
    """{"analyses.auc": the function, …}"""
    packages = map(import_module, PACKAGES)
    return {f"{p.__name__}.{name}": getattr(p, name) for p in packages for name in p.__all__}


def result_classes():
    """{"analyses.results.AucResult": the class, …}"""
    found = {
        f"analyses.results.{name}": value
        for name, value in vars(import_module("analyses.results")).items()
        if inspect.isclass(value) and is_ours(value) and not name.startswith("_") and name != "Record"
    }
    return found | {path: resolve_name(path) for path in _RETURNED}


def is_ours(cls):
    return cls.__module__.partition(".")[0] in PACKAGES


def fields(cls):
    """The public data attributes of a class, each with its description or None."""
    if hasattr(cls, "model_fields"):
        return {name: field.description for name, field in cls.model_fields.items()}
    names = [f.name for f in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return {name: None for name in [*names, *inspect.get_annotations(cls)] if not name.startswith("_")}


def members(cls):
    """The public methods and properties that this project gives a class, inherited ones too."""
    return {
        name: getattr(cls, name)
        for base in reversed(cls.__mro__)
        if is_ours(base)
        for name, value in vars(base).items()
        if (not name.startswith(("_", "model_")) or name in _PROTOCOLS)
        and name != "of"  # builds a result from internal parts
        and (inspect.isroutine(value) or inspect.isdatadescriptor(value))
    }


def parameters(function):
    return [p for p in inspect.signature(function).parameters.values() if p.name != "self"]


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
