"""From a chain to the prompt that the model sees, with its spans moved along."""

from __future__ import annotations

import re
from dataclasses import asdict, dataclass, replace
from typing import Any

from ingest import templates
from ingest.chains import Chain, Span

# Private-use characters, put into a message to see where the chat template places it.
_MARK = re.compile("\U000f0001(\\d+)\U000f0002")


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

    def record(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class Prompt:
    text: str
    spans: list[Span]  # in characters of this text
    regions: list[tuple[int, int]]  # the parts that are the chain's own text, and not a template's
    is_chat: bool = False


def trimmed(text: str, start: int = 0, end: int | None = None) -> tuple[int, int]:
    """The bounds of `text[start:end]` without the white space at its ends."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def render(chain: Chain, settings: PromptSettings, tokenizer: Any) -> Prompt:
    if chain.messages is not None:
        return _conversation(chain, settings, tokenizer)
    text, offset = chain.text, 0
    if settings.template and "text" in templates.field_names(settings.template):
        text, found = templates.fill(settings.template, chain.text, chain.fields)
        offset = found or 0
    spans = [_moved(span, offset) for span in chain.spans]
    own = trimmed(text, offset, offset + len(chain.text))
    if own[0] == own[1]:
        raise Unreadable("the text is empty")
    spans = spans or [Span(*own)]
    if not settings.chat:
        return Prompt(text, spans, [own])
    if chain.reply_start is None or min(span.start for span in chain.spans) < chain.reply_start:
        regions = [Span(*own, message=0)]
        spans = [replace(span, message=0) for span in spans]
        return _chat([{"role": "user", "content": text}], spans, regions, settings, tokenizer)
    split = offset + chain.reply_start
    messages = [
        {"role": "user", "content": text[:split].rstrip()},
        {"role": "assistant", "content": text[split:]},
    ]
    spans = [replace(_moved(span, -split), message=1) for span in spans]
    regions = [Span(*trimmed(text[split:], 0, own[1] - split), message=1)]
    return _chat(messages, spans, regions, settings, tokenizer)


def _moved(span: Span, by: int) -> Span:
    return replace(span, start=span.start + by, end=span.end + by) if by else span


def _conversation(chain: Chain, settings: PromptSettings, tokenizer: Any) -> Prompt:
    messages, roles = chain.messages or [], settings.roles or ["assistant"]
    turns = [
        Span(*trimmed(message["content"]), message=index)
        for index, message in enumerate(messages)
        if message["content"].strip()
        and (
            message["role"] in roles or (not settings.roles and any(s.message == index for s in chain.spans))
        )
    ]
    if not turns and settings.read != "last":
        raise Unreadable(
            f"it has no {' or '.join(roles)} turn. Choose the turns with --roles, or use --read last"
        )
    spans = [
        span for span in chain.spans if not settings.roles or messages[span.message or 0]["role"] in roles
    ]
    prompt = _chat(messages, spans, turns, settings, tokenizer)
    if chain.spans:
        return prompt
    last = len(prompt.regions)
    whole_turns = [
        Span(start, end, step=step, position="final" if step == last else "intermediate")
        for step, (start, end) in enumerate(prompt.regions, start=1)
    ]
    return replace(prompt, spans=whole_turns)


def _chat(
    messages: list[dict[str, Any]],
    spans: list[Span],
    regions: list[Span],
    settings: PromptSettings,
    tokenizer: Any,
) -> Prompt:
    def apply(turns: list[dict[str, Any]]) -> str:
        arguments = {"add_generation_prompt": turns[-1]["role"] != "assistant", **(settings.chat_args or {})}
        try:
            return str(tokenizer.apply_chat_template(turns, **{**arguments, "tokenize": False}))
        except Exception as error:  # a template is a program, and may raise anything
            raise Unreadable(f"the chat template refuses it: {error}") from error

    text = apply(messages)

    def find(points: list[tuple[int, int]]) -> dict[tuple[int, int], int]:
        """Where (message, character) points land. Searching for the content instead could hit a repeat."""
        marked = [dict(message) for message in messages]
        for number, (index, at) in sorted(enumerate(points), key=lambda pair: pair[1], reverse=True):
            content = marked[index]["content"]
            marked[index]["content"] = f"{content[:at]}\U000f0001{number}\U000f0002{content[at:]}"
        pieces = _MARK.split(apply(marked))
        if "".join(pieces[::2]) != text:  # a mark changed what the template does, so try each alone
            return {} if len(points) == 1 else {k: v for point in points for k, v in find([point]).items()}
        found, at = {}, 0
        for piece, number_text in zip(pieces[::2], pieces[1::2], strict=False):
            at += len(piece)
            found[points[int(number_text)]] = at
        return found

    # Only ends are marked, and before any trailing space, which a template may trim.
    def end_of(span: Span) -> tuple[int, int]:
        content = messages[span.message or 0]["content"]
        return span.message or 0, min(span.end, len(content.rstrip()))

    ends = find(sorted({end_of(span) for span in [*spans, *regions]}))

    def place(span: Span) -> tuple[int, int]:
        """The end of the span in the prompt, and how many of its last characters are there."""
        index, at = end_of(span)
        if (index, at) not in ends:
            return 0, 0
        end, wanted = ends[index, at] + span.end - at, messages[index]["content"][span.start : span.end]
        if text.endswith(wanted, 0, end):
            return end, len(wanted)
        pairs = zip(reversed(text[:end]), reversed(wanted), strict=False)
        return end, next((count for count, (a, b) in enumerate(pairs) if a != b), 0)

    placed = []
    for span in spans:
        end, kept = place(span)
        if kept < span.end - span.start:
            raise Unreadable(
                f"the chat template drops or rewrites span {span.start}-{span.end} of message {span.message}"
            )
        placed.append(replace(span, start=end - kept, end=end))
    # Of a turn, the template may drop the beginning, such as earlier reasoning.
    kept_regions = [trimmed(text, end - kept, end) for end, kept in map(place, regions) if kept]
    return Prompt(text, placed, kept_regions, is_chat=True)
