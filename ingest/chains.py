"""Labelled text before any tokenizer has seen it: what built-in datasets and readers produce."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from featurestore.errors import InputError

# statements: one text and one label. spans: a chain file. steps: a question and labelled steps. chats: messages.
Kind = Literal["statements", "spans", "steps", "chats"]


@dataclass(slots=True)
class Span:
    """`[start, end)` in characters of the text, or of message `message`; in tokens for `input_ids`."""

    start: int
    end: int
    label: int | None = None
    step: int | None = None
    position: str | None = None
    message: int | None = None
    extra: dict[str, Any] | None = None


@dataclass(slots=True)
class Chain:
    """One text that goes through the model once. It has `text`, `messages` or `input_ids`."""

    id: str
    group: str
    text: str = ""
    spans: Sequence[Span] = ()
    label: int | None = None
    format: str | None = None
    extra: dict[str, Any] | None = None  # the source's other columns
    messages: list[dict[str, Any]] | None = None
    input_ids: list[int] | None = None
    reply_start: int | None = None  # where the question has ended in `text`; --chat makes the rest a reply
    fields: dict[str, str] | None = None  # values for the template's {column} fields
    origin: str = ""  # for messages, such as "cities.csv line 12"


@dataclass(frozen=True, slots=True)
class BadRow:
    origin: str
    reason: str

    def place(self) -> int:
        """The number of its line or record, by which rows are listed."""
        numbers = re.findall(r"[0-9]+", self.origin)
        return int(numbers[-1]) if numbers else 0


@dataclass
class Source:
    name: str | None
    kind: Kind
    chains: list[Chain]
    label_means: str = "unknown"
    template: str | None = None  # used unless the user gives one
    preamble: str | None = None  # a first line that every text has, and that `score` adds to new text
    bad: list[BadRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was found or chosen, for the user to check
    warnings: list[str] = field(default_factory=list)


def refuse(bad: Sequence[BadRow], most: int = 200) -> InputError:
    lines = [f"  {row.origin}: {row.reason}" for row in bad[:most]]
    if len(bad) > most:
        lines.append(f"  and {len(bad) - most} more")
    count = "1 row cannot" if len(bad) == 1 else f"{len(bad)} rows cannot"
    return InputError(
        "\n".join([f"{count} be used:", *lines, "Correct them, or pass --skip-bad to go on without them."])
    )
