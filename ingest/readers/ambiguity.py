"""A file that can be read in more than one way, and the options that say which."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from featurestore.errors import InputError


class Ambiguity(InputError):
    """`readings` has the options for each way to read the file, the likeliest first."""

    def __init__(self, cause: str, *readings: Mapping[str, Any]) -> None:
        super().__init__(f"{cause} Pass {', or '.join(map(as_flags, readings))}." if readings else cause)
        self.cause, self.readings = cause, readings


def as_flags(options: Mapping[str, Any]) -> str:
    """Return options as they are typed in a shell."""
    words = []
    for name, value in options.items():
        text = ",".join(value) if isinstance(value, list) else str(value)
        if name == "template":
            text = text.replace("\\", "\\\\").replace("\n", "\\n")
        words += [f"--{name.replace('_', '-')}", shlex.quote(text)]
    return " ".join(words)
