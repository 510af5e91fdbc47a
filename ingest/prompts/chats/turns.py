"""A message in the form that one chat template takes, and the pieces of it that should reach the prompt."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ingest.layouts.messages import (
    CALL_ROLES,
    REASONING_KEYS,
    REASONING_PARTS,
    Message,
    as_calls,
    usual_role,
)
from ingest.prompts.chats.template import ChatTemplate
from ingest.readers.cells import RowError

Path = tuple[str | int, ...]  # the keys that lead from a chat to one of its strings


class Piece(NamedTuple):
    """`[start, end)` of the string at `path`."""

    path: Path
    start: int
    end: int


@dataclass(slots=True)
class Turn:
    message: Message
    role: str
    text: Piece  # its content, without any calls that are written there
    offset: int = 0  # where the file's own content begins in the message's
    reasoning: Piece | None = None  # in a key of its own
    reasoning_is_content: bool = False  # the file had it among the parts of the content
    calls: list[Piece] = field(default_factory=list)  # a call's name, or all of it if it is in the content
    calls_are_written: bool = False  # into the content, as the template has no place for them


def adapt(given: Message, index: int, template: ChatTemplate, *, needs_calls: bool, native: bool) -> Turn:
    """`needs_calls` says that its tool calls are read, so that they must reach the prompt in some form.

    `native` moves calls and reasoning to the keys that the template knows. Some templates refuse the result.
    """
    role, path = usual_role(given["role"]), ("messages", index, "content")
    keeps_role = given["role"] == "developer" and template.knows_developer
    message = {**given, "role": given["role"] if keeps_role else role}
    turn = Turn(message, role, Piece(path, 0, len(message["content"])))
    if given["role"] in CALL_ROLES and message["content"].strip():
        _content_to_calls(turn, native and template.shows_calls)
    if len(message) > 2:
        _place_reasoning(turn, template.reasoning_key if native else None)
        if message.get("tool_calls"):
            _place_calls(turn, template, needs_calls)
    return turn


def _content_to_calls(turn: Turn, as_objects: bool) -> None:
    """For a turn of a role such as `function_call`, whose whole content is a call."""
    whole, turn.text = turn.text, turn.text._replace(end=0)
    with suppress(RowError):
        if as_objects and (calls := as_calls(turn.message["content"], "")):
            turn.message.update(content="", tool_calls=calls)
            return
    turn.calls.append(whole._replace(end=len(turn.message["content"].rstrip())))


def _place_reasoning(turn: Turn, wanted_key: str | None) -> None:
    message = turn.message
    key = next((k for k in (wanted_key, *REASONING_KEYS) if k and _is_text(message.get(k))), None)
    if _is_text(parts := message.pop(REASONING_PARTS, None)):
        if wanted_key is None:
            lead = f"<think>\n{parts.strip()}\n</think>\n\n"
            message["content"], turn.offset = lead + message["content"], len(lead)
            turn.text = turn.text._replace(end=turn.text.end + len(lead))
        else:
            message[wanted_key], key, turn.reasoning_is_content = parts, wanted_key, True
    elif key and wanted_key:
        message[wanted_key], key = message[key], wanted_key
    if key:
        reasoning = message[key]
        for other in REASONING_KEYS:  # one copy, so that the one that is marked is the one that is shown
            if other != key and message.get(other) == reasoning:
                del message[other]
        start = len(reasoning) - len(reasoning.lstrip())
        turn.reasoning = Piece((*turn.text.path[:2], key), start, len(reasoning.rstrip()))


def _place_calls(turn: Turn, template: ChatTemplate, needs_calls: bool) -> None:
    message = turn.message
    calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
    is_written = needs_calls and not template.shows_calls
    for function in (call["function"] for call in calls):
        arguments = function.setdefault("arguments", {})
        if isinstance(arguments, str) and not template.takes_text_arguments:
            with suppress(ValueError, RecursionError):  # a model's broken JSON stays as it wrote it
                function["arguments"] = json.loads(arguments or "{}")
        elif not isinstance(arguments, str) and template.shows_calls and not template.takes_object_arguments:
            function["arguments"] = json.dumps(arguments, ensure_ascii=False)
    if not is_written:
        message["tool_calls"] = calls
        for number, call in enumerate(calls):
            path = (*turn.text.path[:2], "tool_calls", number, "function", "name")
            turn.calls.append(Piece(path, 0, len(call["function"]["name"])))
        return
    del message["tool_calls"]
    turn.calls_are_written = True
    for call in calls:
        lead = f"{message['content']}\n" if message["content"] else ""
        message["content"] = lead + json.dumps(call["function"], ensure_ascii=False)
        turn.calls.append(Piece(turn.text.path, len(lead), len(message["content"])))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())
