"""Writes the reference pages from the code: `make docs`."""

import inspect
import re
import textwrap
from collections import Counter, defaultdict
from pathlib import Path

from featurestore.cli.common import command_groups, parameter_groups
from tools import interface

ROOT = Path(__file__).resolve().parents[1]
_API = """# Python API

Generated from the docstrings by `make docs`. Edit those, not this page. `help()` also says when a call raises each
[error](#errors-and-warnings).

## What is promised

A program that uses only what this manual shows keeps working in later releases: the names at the import paths shown,
their arguments, the fields of results, [the commands and their flags](commands.md),
[the HTTP routes](service.md#routes) and the keys of JSON answers. A release may add to these, and may change a default
that gave a wrong result. Any break has its upgrade step in the [changelog](../CHANGELOG.md).
[Stores](format.md#compatibility), saved probes and the history go on opening.

Everything else may change in any release: other modules and names, the constructors of results, the wording of
messages, and the layout of printed tables.

A function's *options* are a command's flags, with `_` for `-`, and without `--store`, `--json` and `--plot`.
Where an option takes names with commas between, it takes a list too."""
_COMMANDS = """# Commands

Generated from the code by `make docs`. Edit the options' descriptions, not this page.

`--help` shows the same in the shell. A flag that takes one value is refused if it is given two. In Python and over
HTTP, an option has its flag's name with `_` for `-`.

Every command takes `--store` and `--json`, unless it says otherwise. These and other flags that several commands take
are described once, under [shared flags](#shared-flags)."""
_SECTION = re.compile(r"^(Args|Attributes|Options|Returns|Yields|Raises):\n((?:(?: .*)?(?:\n|\Z))*)", re.M)
_SHELL_ONLY = ("store", "json", "plot")
_EVERYWHERE = ("--store", "--json")
_USUAL = 3  # functions, from which on an argument is described only once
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


def _names(names):
    return ", ".join(f"`{name}`" for name in names)


def _options(options, name, arguments):
    """A link to the command that has these options, and in full those that it lacks."""
    commands = {
        path: [option.name for option in interface.options(command)]
        for path, command in interface.commands().items()
    }
    words = set(re.split(r"[._]", name.lower()))
    path = max(
        commands, key=lambda path: (len(options.keys() & commands[path]), len(words & set(path.split())))
    )
    lacking = [f"`{option}`: {text}" for option, text in options.items() if option not in commands[path]]
    shared = [option for option in options if option in commands[path]]
    if not shared:
        return lacking
    link = f"[`{path}`](commands.md#{_anchor(path)})"
    others = [option for option in commands[path] if option not in {*options, *arguments, *_SHELL_ONLY}]
    if len(others) >= len(shared):
        return [f"*Options:* {_names(shared)}, as in {link}.", *lacking]
    return [f"*Options:* those of {link}{f', except {_names(others)}' if others else ''}.", *lacking]


def _details(name, function):
    """A line for each argument, the options and the result."""
    sections = _docstring(function)[1]
    details = [f"`{argument}`: {text}" for argument, text in _items(sections.get("Args", "")).items()]
    if options := _items(sections.get("Options", "")):
        details += _options(
            options, name, [p.name for p in interface.parameters(function) if p.name not in options]
        )
    return details + [f"*{title}:* {sections[title]}" for title in ("Returns", "Yields") if title in sections]


def _entry(name, value, usual=()):
    """A list item for a function, method or property, without the details that are `usual` in its package."""
    prose, sections = _docstring(value)
    if not callable(value):
        return _wrapped(f"- **`{name}`** {prose}", "  ")
    options = _items(sections.get("Options", ""))
    shown = [p.replace(annotation=p.empty) for p in interface.parameters(value) if p.name not in options]
    if options:
        shown.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    returned = inspect.get_annotations(value).get("return", "Any")
    returned = returned if isinstance(returned, str) else inspect.formatannotation(returned)
    returned = re.sub(r"Floats|Doubles|(numpy.ndarray|NDArray)\[.*\]", "ndarray", returned)
    returned = re.sub(r"\b(\w+\.)+", "", returned).replace("'", "")  # without modules
    head = f"- **`{name}{inspect.Signature(shown)}`**"
    if returned not in ("Any", "None"):
        head += f" → `{returned}`"
    lines = [head, *([f"  {_wrapped(prose, '  ')}"] if prose else [])]
    details = [detail for detail in _details(name, value) if detail not in usual]
    return "\n".join(lines + [f"  {_wrapped(f'- {detail}', '    ')}" for detail in details])


def _functions(functions):
    """A package's functions. What many of them say alike is said once."""
    counts = Counter(detail for name, function in functions.items() for detail in _details(name, function))
    usual = [detail for detail, count in counts.items() if count >= _USUAL]
    entries = "\n".join(_entry(name, function, usual) for name, function in functions.items())
    if not usual:
        return [entries]
    return [
        entries,
        "Unless a function says otherwise:",
        "\n".join(_wrapped(f"- {line}", "  ") for line in usual),
    ]


def _class(path, cls, documented):
    """What a base on this page gives is listed there."""
    bases = [base for base in cls.__mro__[1:] if base in documented]
    inherited = {name for base in bases for name in [*interface.fields(base), *interface.members(base)]}
    prose, sections = _docstring(cls)
    about = [prose, *(f"Extends `{base.__name__}`." for base in bases[:1])]
    fields = interface.fields(cls) | _items(sections.get("Attributes", ""))
    fields = {name: text for name, text in fields.items() if name not in inherited}
    items = [_wrapped(f"- `{name}`: {text}", "  ") for name, text in fields.items() if text]
    if plain := [name for name, text in fields.items() if not text]:
        items.insert(0, _wrapped(f"- {_names(plain)}", "  "))
    if arguments := _items(sections.get("Args", "")):
        signature = inspect.Signature([p.replace(annotation=p.empty) for p in interface.parameters(cls)])
        items.append(f"- **`{cls.__name__}{signature}`**")
        items += [f"  {_wrapped(f'- `{name}`: {text}', '    ')}" for name, text in arguments.items()]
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
            *_functions({path: value for path, value in names.items() if value not in classes}),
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


def _shared_line(path, flags, own, in_full):
    """Names a command's shared flags, or their difference from those that a command of `in_full` lists.

    A flag in `own` is described with the command, in place of any shared one of its name. A command that lists
    all its flags joins `in_full`.
    """
    names = [name for name in flags if name not in _EVERYWHERE]
    wordings = []
    for base, others in in_full.items():
        less = [name for name in others if name not in {*flags, *own, *_EVERYWHERE}]
        more = [name for name in names if name not in others]
        wording = f"those of [`{base.split(maxsplit=1)[1]}`](#{_anchor(base)})"
        wording += f", except {_names(less)}" if less else ""
        wordings.append(wording + (f"; and {_names(more)}" if more else ""))
    shortest = min(wordings, key=lambda wording: len(wording.split()), default=_names(names))
    if len(shortest.split()) > len(names) / 2:
        shortest, in_full[path] = _names(names), flags
    absent = [name for name in _EVERYWHERE if name not in flags]
    return _wrapped(
        (f"Shared flags: {shortest}." if names else "") + (f" No {_names(absent)}." if absent else "")
    )


def commands_page():
    every = interface.commands()
    commands = {path: command for path, command in every.items() if not interface.is_group(command)}
    takers = defaultdict(list)
    for path, command in commands.items():
        for option in interface.options(command):
            takers[_flag(option)].append(path)
    shared = {flag: paths for flag, paths in takers.items() if len(paths) >= _SHARED}
    parts, in_full = [_COMMANDS], {}
    for program in ("ingest", "featurestore"):
        for title, names in command_groups(every[program].list_commands(None)).items():
            parts.append(f"## {program}: {title.lower()}")
            for path in (path for name in names for path in commands if path.split()[:2] == [program, name]):
                groups = parameter_groups(commands[path].params)
                flags = [_flag(item) for group in groups.values() for item in group]
                usage = " ".join(item.name.upper() for item in groups.get("Arguments", ()))
                own = [flag for flag in flags if flag not in shared]
                taken = [written.split()[0] for written, text in flags if (written, text) in shared]
                parts += [
                    f"### {path}",
                    _wrapped(commands[path].help + (f" Arguments: `{usage}`." if usage else "")),
                    _flag_list(own),
                    _shared_line(path, taken, [written.split()[0] for written, _ in own], in_full),
                ]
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
