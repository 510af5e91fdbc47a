"""Writes docs/api.md from the signatures and docstrings."""

import inspect
import re
import textwrap
from collections import defaultdict

import interface
from manual import ROOT

from featurestore.probes import Probes

PAGE = "docs/api.md"
COMMAND = "python tests/helpers/api_reference.py"
_HEAD = f"""# Python API

Generated from the docstrings by `{COMMAND}`. Edit those, not this page.

## What is promised

A program that uses only what is on this page keeps working in later releases: these names and their import paths,
the arguments and their defaults, and the fields of results. So does one that uses the commands and their flags, the
[HTTP routes](service.md#routes) and their parameters, or the keys of JSON answers. A release may add to any of these,
and may correct a wrong result. [Stores](format.md#compatibility) and saved probes go on opening.

Everything else is internal, and may change in any release: other modules and names, with or without an underscore,
the constructors of results, the wording of messages, and the layout of printed tables.

`tests/test_released.py` holds the code to each release's interface, as recorded in `tests/fixtures/released/`. To make
a release, run `python tests/helpers/released.py` and commit the file that it adds. Never edit an earlier one.
"""
_ABOUT_OPTIONS = (
    "These are the `**options`. A row with an empty first cell has the same functions as the row above."
)


def _paragraph(text, indent=""):
    return textwrap.fill(
        " ".join(text.split()), 118, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _doc(value):
    """Its own docstring: not an inherited one, and not the signature that a dataclass makes up."""
    text = inspect.cleandoc((vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or "")
    return "" if inspect.isclass(value) and text.startswith(f"{value.__name__}(") else text


def _options(function):
    """(name, default, description) of each option that `takes` added to the signature and the docstring."""
    described = dict(re.findall(r"^(\w+): (.*)", _doc(function), re.M))
    return [
        (p.name, "required" if p.default is p.empty else f"`{p.default!r}`", described[p.name])
        for p in interface.parameters(function)
        if p.name in described
    ]


def _entry(name, value):
    """A list item for a function, method or property."""
    if not callable(value):
        return _paragraph(f"- **`{name}`** {_doc(value)}", "  ")
    options = [option for option, *_ in _options(value)]
    own = [p.replace(annotation=p.empty) for p in interface.parameters(value) if p.name not in options]
    own += [inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD)] if options else []
    call = str(inspect.Signature(own))
    returned = re.sub("Floats|Doubles", "ndarray", str(inspect.get_annotations(value).get("return", "Any")))
    head = f"- **`{name}{call}`**" + ("" if returned in ("Any", "None") else f" → `{returned}`")
    about = " ".join(line for line in _doc(value).splitlines() if line.partition(": ")[0] not in options)
    return f"{head}\n  {_paragraph(about, '  ')}" if about else head


def _class(path, cls, documented):
    """What a base on this page gives is listed there."""
    bases = [base for base in cls.__mro__[1:] if base in documented]
    inherited = {name for base in bases for name in [*interface.fields(base), *interface.members(base)]}
    about = [_doc(cls)]
    if bases:
        about.append(
            f"It also has what {' and '.join(f'`{b.__name__}`' for b in bases)} {'have' if bases[1:] else 'has'}."
        )
    own = {name: text for name, text in interface.fields(cls).items() if name not in inherited}
    if plain := [f"`{name}`" for name, text in own.items() if not text]:
        about.append(f"Fields: {', '.join(plain)}{', and those below' if len(plain) < len(own) else ''}.")
    items = [_paragraph(f"- `{name}`: {text}", "  ") for name, text in own.items() if text]
    items += [_entry(name, value) for name, value in _members(cls).items() if name not in inherited]
    return [f"### `{path}`", _paragraph(" ".join(about)), "\n".join(items)]


def _members(cls):
    """Less those that only refuse, and the constructor of what users do not construct."""
    found = {"__init__": cls.__init__} if cls.__name__ == "Monitor" else {}
    return found | {
        name: value
        for name, value in interface.members(cls).items()
        if getattr(value, "fget", value).__annotations__.get("return") != "NoReturn"
    }


def _option_tables(functions):
    """Each option once, under the functions that take it."""
    takers, tables = defaultdict(list), defaultdict(list)
    for name, function in functions.items():
        for option in _options(function):
            takers[option].append(name)
    for option, names in takers.items():
        tables[tuple(names)].append(option)
    lines = ["| Taken by | Option | Default | Meaning |", "|---|---|---|---|"]
    order = list(functions)
    for names in sorted(tables, key=lambda names: (-len(names), order.index(names[0]))):
        first = ", ".join(f"`{name}`" for name in names)
        for name, default, meaning in tables[names]:
            lines.append(f"| {first} | `{name}` | {default} | {meaning.replace('|', chr(92) + '|')} |")
            first = ""
    return "\n".join(lines)


def documented():
    """{path: function or class}, for everything on the page."""
    return interface.public_names() | {"featurestore.probes.Probes": Probes} | interface.result_classes()


def text():
    everything = documented()
    classes = [value for value in everything.values() if inspect.isclass(value)]
    parts = [_HEAD.strip()]
    for package in interface.PACKAGES:
        own = {path: value for path, value in everything.items() if path.startswith(f"{package}.")}
        errors = {path: v for path, v in own.items() if v in classes and issubclass(v, Exception)}
        functions = {path: value for path, value in own.items() if value not in classes}
        parts += [f"## `{package}`", "\n".join(_entry(*item) for item in functions.items())]
        taking = {path.partition(".")[2]: value for path, value in functions.items()}
        for cls in (value for value in own.values() if value in classes):
            taking |= {f"{cls.__name__}.{n}": v for n, v in interface.members(cls).items() if callable(v)}
        if any(map(_options, taking.values())):
            parts += [f"### Options in `{package}`", _ABOUT_OPTIONS, _option_tables(taking)]
        for path, value in own.items():
            if value in classes and path not in errors and (_doc(value) or interface.fields(value)):
                parts += _class(path, value, [c for c in classes if _doc(c) or interface.fields(c)])
        if errors:
            rows = [
                f"| `{cls.__name__}` | {', '.join(f'`{base.__name__}`' for base in cls.__bases__)} | {_doc(cls)} |"
                for cls in errors.values()
            ]
            parts += [
                "### Errors and warnings",
                "\n".join(["| Class | Bases | Meaning |", "|---|---|---|", *rows]),
            ]
    return "\n\n".join(part for part in parts if part) + "\n"


def undocumented():
    for path, value in documented().items():
        members = _members(value) if inspect.isclass(value) else {}
        own = {f"{path}.{name}": member for name, member in members.items() if name in vars(value)}
        yield from (
            name for name, item in {path: value, **own}.items() if not _doc(item) and "__" not in name
        )


if __name__ == "__main__":
    (ROOT / PAGE).write_text(text(), encoding="utf-8")
    print(f"Wrote {PAGE}. Without a docstring: {', '.join(undocumented()) or 'nothing'}.")
