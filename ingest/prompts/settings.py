"""A prompt, and the settings by which a chain becomes one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from featurestore.errors import InputError
from ingest.layouts.chains import Chain, Source, Span
from ingest.layouts.messages import reasoning_ranges
from ingest.options import RunOptions
from ingest.prompts.margins import usual_margins
from ingest.readers import templates


class Unreadable(Exception):
    """A chain that cannot be read as asked. It becomes a bad row."""


@dataclass(frozen=True)
class PromptSettings:
    """How text becomes read points. Stored with the states, and with a probe fitted on them."""

    kind: str
    read: str
    template: str | None = None
    chat: bool = False
    chat_args: dict[str, Any] | None = None
    roles: list[str] | None = None
    preamble: str | None = None
    date: str | None = None  # what a chat template that prints today's date is told
    token_ids: bool | None = None  # whether the chains came as `input_ids`, of which no token is a template's
    stop: list[str] | None = None  # the texts at which the model's responses were ended
    instruction: str | None = None  # what follows each question, to ask for a marked final answer
    drop: Sequence[str] | None = None  # what a chat may lose where its template has no place for it
    margins: list[str] | None = None  # the white space and special tokens before and after most texts

    def filled(self, chain: Chain) -> tuple[str, int]:
        """A chain's text in the template, and where it begins there. A template without {text} has made the text."""
        has_text = self.template and "text" in templates.field_names(self.template)
        return templates.fill(str(self.template) if has_text else "{text}", chain.text, chain.fields)

    def record(self) -> dict[str, Any]:
        """A dataset's fingerprint hashes this, so a setting that few datasets have is left out where it is unset."""
        rare = ("date", "token_ids", "stop", "instruction", "drop", "margins")
        return {name: value for name, value in asdict(self).items() if value is not None or name not in rare}


class TurnFields(NamedTuple):
    """The names in `extra` of a row's role, and of whether it is reasoning."""

    role: str = "role"
    reasoning: str = "reasoning"

    @classmethod
    def beside(cls, chains: Sequence[Chain]) -> TurnFields:
        """Names that none of the data's own columns has."""
        keys = {key for chain in chains for key in chain.extra or ()}
        keys |= {key for chain in chains for span in chain.spans for key in span.extra or ()}
        taken = {key.lower() for key in keys}

        def free(name: str) -> str:
            return free(f"turn_{name}") if name in taken else name

        return cls(*map(free, cls()))


class Part(NamedTuple):
    """`[start, end)` of a prompt is a turn's reasoning, or a run of the rest of it."""

    start: int
    end: int
    role: str | None
    is_reasoning: bool


class ResponseStart(NamedTuple):
    """Where a prompt's response begins, and the positions at which the two are read."""

    first_token: int
    positions: Sequence[str]


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    spans: list[Span]  # in characters of this text
    regions: list[tuple[int, int]]  # the parts that are the chain's own text, and not a template's
    is_chat: bool = False
    parts: Sequence[Part] = ()  # in order
    label_from: int = 0  # the chain's label judges nothing that ends before this character
    remarks: Sequence[str] = ()  # for the user, each as the end of a sentence "In some chains, …"
    response: ResponseStart | None = None  # if it is a question and its response

    def part_at(self, end: int) -> Part | None:
        """The last part that begins before this character."""
        index = bisect_left(self.parts, (end,))
        return self.parts[index - 1] if index else None


def trimmed(text: str, start: int = 0, end: int | None = None) -> tuple[int, int]:
    """The bounds of `text[start:end]` without the white space at its ends."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def segments(text: str, start: int, end: int, role: str) -> list[Part]:
    """`text[start:end]` as runs of reasoning and of other text. Only an assistant reasons."""
    ranges = reasoning_ranges(text[start:end]) if role == "assistant" else []
    edges = [start, *(start + edge for bounds in ranges for edge in bounds), end]
    runs = [trimmed(text, *bounds) for bounds in pairwise(edges)]
    return [Part(*run, role, index % 2 == 1) for index, run in enumerate(runs) if run[0] < run[1]]


def prompt_settings(source: Source, options: RunOptions) -> PromptSettings:
    is_chat = source.kind == "chats"
    if options.roles and not is_chat and not (options.chat and source.kind == "completions"):
        raise InputError(
            "--roles chooses among the turns of `messages`, and this data has none. Leave it out."
        )
    if options.template and is_chat:
        raise InputError("`messages` go through the model's chat template. Leave --template out.")
    if options.chat_args and not (options.chat or is_chat):
        raise InputError("--chat-args are for the chat template. Add --chat, or leave them out.")
    has_tools = options.tools and any(chain.tools for chain in source.chains)
    if (options.chat_date or has_tools) and not (options.chat or is_chat):
        raise InputError("--chat-date and --tools are for the chat template. Add --chat, or leave them out.")
    read = options.read or ("last" if source.kind == "statements" else "span")
    template, is_run = options.template or source.template, source.kind != "responses"
    has_text = "text" in templates.field_names(template or "")
    if is_run and read != "last" and has_text and (later := templates.fields_after_text(template or "")):
        raise InputError(
            f"The template has {{{later[0]}}} after the text, where no state that is read sees it. Move it "
            "before {text}, use --read last, or name its column with --completion."
        )
    return PromptSettings(
        kind=source.kind,
        read=read,
        template=template,
        margins=usual_margins(source.chains),
        chat=options.chat or is_chat,
        chat_args=options.chat_args,
        roles=options.roles,
        drop=options.drop,
        preamble=source.preamble,
        date=options.chat_date.isoformat() if options.chat_date else None,
    )
