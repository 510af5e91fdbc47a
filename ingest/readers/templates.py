"""`--template`: text with `{text}` and `{column}` fields. `{{` and `}}` are literal braces."""

import re
from collections.abc import Mapping

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}")


def field_names(template: str) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _FIELD.finditer(template) if match[1]))


def fields_after_text(template: str) -> list[str]:
    names = [match[1] for match in _FIELD.finditer(template) if match[1]]
    return names[len(names) - names[::-1].index("text") :]


def fill(template: str, text: str, fields: Mapping[str, str] | None) -> tuple[str, int]:
    """The filled template, and where its last `{text}` begins. Values are never searched for fields."""
    filled, done, offset = "", 0, 0
    for match in _FIELD.finditer(template):
        filled += template[done : match.start()]
        done = match.end()
        if match[1] == "text":
            offset = len(filled)
            filled += text
        else:
            filled += (fields or {})[match[1]] if match[1] else match[0][0]
    return filled + template[done:], offset
