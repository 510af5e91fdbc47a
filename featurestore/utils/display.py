"""Rows for people to read. Text from datasets stays text, in a terminal and in HTML."""

import html
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from featurestore.utils.layer_lists import format_layers

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """With line breaks and terminal codes spelt out."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def _cell(value: Any, digits: int = 3) -> str:
    if isinstance(value, float):
        return f"{value:.1e}" if 0 < abs(value) < 10**-digits / 2 else f"{value:.{digits}f}"
    return "" if value is None else str(value)


def columns_text(names: Sequence[str], rows: Sequence[Sequence[Any]], digits: int = 3) -> str:
    lines = [
        [visible(name) for name in names],
        *([visible(_cell(value, digits)) for value in row] for row in rows),
    ]
    widths = [min(60, max(len(line[i]) for line in lines)) for i in range(len(names))]
    numeric = [any(type(row[i]) in (int, float) for row in rows) for i in range(len(names))]
    return "\n".join(
        "  ".join(
            text.rjust(width) if right else text.ljust(width)
            for text, width, right in zip(line, widths, numeric, strict=True)
        ).rstrip()
        for line in lines
    )


def text_table(rows: Sequence[Mapping[str, Any]]) -> str:
    return columns_text(list(rows[0]), [list(row.values()) for row in rows]) if rows else ""


def facts_text(facts: Iterable[tuple[str, Any]]) -> str:
    """A line for each name that has a value."""
    return "\n".join(f"{name:12} {visible(str(value))}" for name, value in facts if value is not None)


def html_table(rows: Sequence[Mapping[str, Any]]) -> str:
    head = "".join(f"<th>{html.escape(name)}</th>" for name in (rows[0] if rows else ()))
    body = "".join(
        "<tr>" + "".join(f"<td>{html.escape(_cell(value))}</td>" for value in row.values()) + "</tr>"
        for row in rows
    )
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def option_words(options: Mapping[str, Any]) -> list[str]:
    """Options as flags, quoted for a shell."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name == "layers":
            words += [flag(name), format_layers(value)]
        else:
            for item in value if isinstance(value, list) else [value]:
                words += [flag(name), shlex.quote(str(item))]
    return words


def human_bytes(size: float) -> str:
    from rich.filesize import decimal

    return decimal(int(size))


def ending(text: str | None, length: int) -> str | None:
    """At most its last `length` characters, after a mark that the rest was cut."""
    return "…" + text[-length:] if text and len(text) > length else text


def flag(name: str) -> str:
    """An option's name in the shell."""
    return "--" + name.replace("_", "-")
