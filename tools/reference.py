"""Writes the reference pages from the code: `make docs`."""

import inspect
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from featurestore.cli.common import command_groups, parameter_groups
from tools import interface

ROOT = Path(__file__).resolve().parents[1]
_API = """# Python API

Generated from the docstrings by `make docs`. Edit those, not this page.

## What is promised

A program that uses only what this manual shows keeps working in later releases: the names at the import paths shown,
their arguments, the fields of results, [the commands and their flags](commands.md),
[the HTTP routes](service.md#routes) and the keys of JSON answers. A release may add to these, and may change a default
that gave a wrong result. Any break has its upgrade step in the [changelog](../CHANGELOG.md).
[Stores](format.md#compatibility), saved probes and the history go on opening.

Everything else may change in any release: other modules and names, the constructors of results, the wording of
messages, and the layout of printed tables.

An option has the same name and meaning as its flag, with `_` for `-`. Each function's *options* link leads to them.
Where an option takes names with commas between, it takes a list too."""
_COMMANDS = """# Commands

Generated from the code by `make docs`. Edit the options' descriptions, not this page.

`--help` shows the same in the shell. A flag that takes one value is refused if it is given two. In Python and over
HTTP, an option has its flag's name with `_` for `-`. Flags that several commands share are described once, under
[shared flags](#shared-flags)."""
_SECTION = re.compile(r"^(Args|Attributes|Options|Returns|Yields|Raises):\n((?:(?: .*)?(?:\n|\Z))*)", re.M)
_SHARED = 2  # commands, from which on a flag is described only once


def _wrapped(text, indent=""):
    words = " ".join(text.split())
    return textwrap.fill(words, 118, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _docstring(value):
    """Its own prose, and its Google-style sections by title."""
    text = inspect.cleandoc((vars(value).get("__doc__") if inspect.isclass(value) else value.__doc__) or "")
    if inspect.isclass(value) and text.startswith(f"{value.__name__}("):  # which a dataclass made up
        text = ""
    return _SECTION.sub("", text).strip(), {
        title: textwrap.dedent(body) for title, body in _SECTION.findall(text)
    }


def _items(section):
    """`name: text` entries, whose further lines are indented."""
    return {
        name: " ".join(text.split())
        for name, text in re.findall(r"^([*\w, ]+?): (.*(?:\n .*)*)", section, re.M)
    }


def _options(options, name):
    """A link to the command that has these options, and in full those that it lacks."""
    commands = {
        path: {option.name for option in interface.options(command)}
        for path, command in interface.commands().items()
    }
    words = set(re.split(r"[._]", name.lower()))
    path = max(
        commands, key=lambda path: (len(options.keys() & commands[path]), len(words & set(path.split())))
    )
    if not options.keys() & commands[path]:
        return [f"`{option}`: {text}" for option, text in options.items()]
    lacking = [f"`{option}`: {text}" for option, text in options.items() if option not in commands[path]]
    names = ", ".join(f"`{option}`" for option in options if option in commands[path])
    return [f"*Options*, as in [`{path}`](commands.md#{_anchor(path)}): {names}.", *lacking]


def _entry(name, value):
    """A list item for a function, method or property."""
    prose, sections = _docstring(value)
    if not callable(value):
        return _wrapped(f"- **`{name}`** {prose}", "  ")
    options = _items(sections.get("Options", ""))
    shown = [p.replace(annotation=p.empty) for p in interface.parameters(value) if p.name not in options]
    if options:
        shown.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    returned = inspect.get_annotations(value).get("return", "Any")
    returned = re.sub("Floats|Doubles", "ndarray", str(getattr(returned, "__name__", returned)))
    head = f"- **`{name}{inspect.Signature(shown)}`**"
    if returned not in ("Any", "None"):
        head += f" → `{returned.replace('featurestore.', '')}`"
    details = [f"`{argument}`: {text}" for argument, text in _items(sections.get("Args", "")).items()]
    details += _options(options, name) if options else []
    details += [f"*{title}:* {sections[title]}" for title in ("Returns", "Yields") if title in sections]
    details += [f"*Raises* `{error}`: {text}" for error, text in _items(sections.get("Raises", "")).items()]
    lines = [head, *([f"  {_wrapped(prose, '  ')}"] if prose else [])]
    return "\n".join(lines + [f"  {_wrapped(f'- {detail}', '    ')}" for detail in details])


def _class(path, cls, documented):
    """What a base on this page gives is listed there."""
    bases = [base for base in cls.__mro__[1:] if base in documented]
    inherited = {name for base in bases for name in [*interface.fields(base), *interface.members(base)]}
    prose, sections = _docstring(cls)
    about = [prose, *(f"It has all that `{base.__name__}` has." for base in bases[:1])]
    fields = interface.fields(cls) | _items(sections.get("Attributes", ""))
    fields = {name: text for name, text in fields.items() if name not in inherited}
    if plain := [f"`{name}`" for name, text in fields.items() if not text]:
        about.append(f"Fields: {', '.join(plain)}{', and those below' if len(plain) < len(fields) else ''}.")
    items = [_wrapped(f"- `{name}`: {text}", "  ") for name, text in fields.items() if text]
    items += [
        _wrapped(f"- Argument `{name}`: {text}", "  ")
        for name, text in _items(sections.get("Args", "")).items()
    ]
    items += [_entry(name, value) for name, value in interface.members(cls).items() if name not in inherited]
    return [f"### `{path}`", _wrapped(" ".join(about)), "\n".join(items)]


def api_page():
    everything = interface.public_names()
    classes = [value for value in everything.values() if inspect.isclass(value)]
    parts = [_API]
    for package in interface.PACKAGES:
        names = {path: value for path, value in everything.items() if path.startswith(f"{package}.")}
        errors = [value for value in names.values() if value in classes and issubclass(value, Exception)]
        parts += [
            f"## `{package}`",
            "\n".join(_entry(*item) for item in names.items() if item[1] not in classes),
        ]
        for path, value in names.items():
            if value in classes and value not in errors:
                parts += _class(path, value, classes)
        if errors:
            rows = [
                f"| `{cls.__name__}` | {', '.join(f'`{base.__name__}`' for base in cls.__bases__)} | {cls.__doc__} |"
                for cls in errors
            ]
            parts += [
                "### Errors and warnings",
                "\n".join(["| Class | Bases | Meaning |", "|---|---|---|", *rows]),
            ]
    return "\n\n".join(filter(None, parts)) + "\n"


def _flag(parameter):
    """How it is written, and what it means."""
    if parameter.param_type_name == "argument":
        return parameter.name.upper(), parameter.help or ""
    written, text = "/".join(parameter.opts[:1] + parameter.secondary_opts), parameter.help or ""
    if not parameter.is_flag:
        written += f" {parameter.metavar or parameter.name.upper()}"
        if parameter.default is not None:
            text += f" Default: {parameter.default}."
    return written, f"{text} Required." if parameter.required else text


def _flag_list(flags):
    return "\n".join(_wrapped(f"- `{written}`: {text}", "  ") for written, text in flags if text)


def commands_page():
    every = interface.commands()
    commands = {path: command for path, command in every.items() if not interface.is_group(command)}
    takers = defaultdict(list)
    for path, command in commands.items():
        for option in interface.options(command):
            takers[_flag(option)].append(path)
    shared = {flag: paths for flag, paths in takers.items() if len(paths) >= _SHARED}
    parts = [_COMMANDS]
    for program in ("ingest", "featurestore"):
        for title, names in command_groups(every[program].list_commands(None)).items():
            parts.append(f"## {program}: {title.lower()}")
            for path in (path for name in names for path in commands if path.split()[:2] == [program, name]):
                parameters = [
                    item for group in parameter_groups(commands[path].params).values() for item in group
                ]
                flags = list(map(_flag, parameters))
                usage = [item.name.upper() for item in parameters if item.param_type_name == "argument"]
                about = commands[path].help + (f" Arguments: `{' '.join(usage)}`." if usage else "")
                others = ", ".join(f"`{flag[0].split()[0]}`" for flag in flags if flag in shared)
                parts += [
                    f"### {path}",
                    _wrapped(about),
                    _flag_list(flag for flag in flags if flag not in shared),
                ]
                parts.append(others and _wrapped(f"[Shared flags](#shared-flags): {others}."))
    parts.append("## Shared flags")
    described = []
    for (written, text), paths in sorted(
        shared.items(), key=lambda item: (item[0][0].split()[0].lower(), -len(item[1]))
    ):
        if described and described[-1][0].split()[0] == written.split()[0]:  # it means something else here
            text = f"In {', '.join(f'`{path.split(maxsplit=1)[1]}`' for path in paths)}: {text}"
        described.append((written, text))
    parts.append(_flag_list(described))
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {"docs/api.md": api_page, "docs/commands.md": commands_page}

if __name__ == "__main__":
    for page, text in PAGES.items():
        (ROOT / page).write_text(text(), encoding="utf-8")
        print(f"Wrote {page}.")
