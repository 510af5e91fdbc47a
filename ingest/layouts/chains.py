"""Labelled text before any tokenizer has seen it: what built-in datasets and readers produce."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from featurestore.errors import InputError
from featurestore.storage.records import DefaultTarget

# statements: one text and one label. spans: a chain file. steps: a question and labelled steps. chats: messages.
# completions: a prompt, and after it the text that the label judges.
# responses: a question, and a response that `ingest generate` made or graded.
Kind = Literal["statements", "spans", "steps", "chats", "completions", "responses"]
# Of a question and its response. The middle is read with --read every, and the reasoning's end where there is one.
POSITIONS = ("prompt", "response_start", "response_middle", "reasoning_end", "response")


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
    # Where the question has ended: an index into `messages`, else into `text`, whose rest --chat makes a reply.
    reply_start: int | None = None
    fields: dict[str, str] | None = None  # values for the template's {column} fields
    origin: str = ""  # for messages, such as "cities.csv line 12"
    system: str | None = None  # the system turn, from a column of its own
    tools: list[dict[str, Any]] | None = None
    label_turns: str | None = None  # which turns take `label`: all or last. See `conversation` for None
    unmarked_label: int | None = None  # of read points outside the spans, where there is no `label`


@dataclass(frozen=True, slots=True)
class Response:
    text: str  # up to any stop string
    ids: list[int] | None = None  # the very tokens, where they are known
    cut_off: bool = False


@dataclass(slots=True)
class Question(Chain):
    """`text`, or `messages`, is the question with any passage and choices."""

    stem: str = ""  # the question without them
    references: Sequence[str] = ()
    choices: Sequence[str] = ()
    response: Response | None = None
    positions: Sequence[str] = POSITIONS  # those that are read


@dataclass(slots=True)
class Logged(Question):
    """From another tool's log. Its prompt is taken exactly as it is."""

    reply: dict[str, Any] | None = None  # the response as a message, with any reasoning and tool calls
    outcome: str | None = None  # the log's verdict, or `error`. None leaves it to a grader
    n_own_turns: int = (
        0  # the last of the prompt's assistant turns, which the model wrote. The rest were given
    )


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
    measured: Sequence[str] = ()  # fields of confidence that were measured as the model wrote the chains
    target: DefaultTarget | None = None  # in place of binary labels
    bad: list[BadRow] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # what was found or chosen, for the user to check
    warnings: list[str] = field(default_factory=list)

    def or_refused(self) -> Source:
        """Return it, unless every row is bad."""
        if not self.chains:
            raise refuse(self.bad)
        return self


def refuse(bad: Sequence[BadRow], most: int = 200) -> InputError:
    lines = [f"  {row.origin}: {row.reason}" for row in bad[:most]]
    if len(bad) > most:
        lines.append(f"  and {len(bad) - most} more")
    count = "1 row cannot" if len(bad) == 1 else f"{len(bad)} rows cannot"
    return InputError(
        "\n".join([f"{count} be used:", *lines, "Correct them, or pass --skip-bad to go on without them."])
    )
