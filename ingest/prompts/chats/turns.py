"""A message in the form that one chat template takes, and the pieces of it that should reach the prompt."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from ingest.layouts.messages import (
    CALL_ROLES,
    REASONING_KEYS,
    REASONING_PARTS,
    THINK_TAG,
    Message,
    as_functions,
    usual_role,
)
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import segments, trimmed
from ingest.readers.cells import RowError

Path = tuple[str | int, ...]  # the keys that lead from a chat to one of its strings


class Piece(NamedTuple):
    """`[start, end)` of the string at `path`."""

    path: Path
    start: int
    end: int


class Turn:
    """The message at `index` of a chat.

    `reads_calls` says that its tool calls are read, so that they must reach the prompt in some form. `native` moves
    calls and reasoning to the keys that the template knows. Some templates refuse the result.
    """

    def __init__(
        self, given: Message, index: int, template: ChatTemplate, reads_calls: bool, native: bool
    ) -> None:
        self.role, self.path, self.reads_calls = (
            usual_role(given["role"]),
            ("messages", index, "content"),
            reads_calls,
        )
        keeps_role = given["role"] == "developer" and template.knows_developer
        self.message = message = {**given, "role": given["role"] if keeps_role else self.role}
        self.offset = 0  # where the file's own content begins in the message's
        self.reasoning: list[Piece] = []  # one, if it has a key of its own
        self.reasoning_is_content = False  # the file had it among the parts of the content
        self.calls: list[Piece] = []  # a call's name, or all of it if it is in the content
        self.calls_are_written = False  # into the content, as the template has no place for them
        length = len(message["content"])
        if given["role"] in CALL_ROLES and message["content"].strip():
            length = 0
            self._content_to_calls(native and bool(template.argument_types))
        if len(message) > 2:
            self._place_reasoning(template.reasoning_key if native else None)
        if message.get("tool_calls"):
            self._place_calls(template.argument_types)
        # Its content, without any calls that are written there; and the runs of that, of which some are reasoning.
        self.text = Piece(self.path, *trimmed(message["content"], 0, self.offset + length))
        self.runs = _runs(message["content"], self.text, self.role)

    @property
    def pieces(self) -> list[Piece]:
        return [
            *(piece for piece, _ in self.runs),
            *self.calls,
            *self.reasoning,
            *([self.text] if self.runs else []),
        ]

    def _content_to_calls(self, as_objects: bool) -> None:
        """For a turn of a role such as `function_call`, whose whole content is a call."""
        with suppress(RowError):
            if as_objects and (calls := as_functions(self.message["content"], "")):
                self.message.update(content="", tool_calls=calls)
                return
        self.calls.append(Piece(self.path, 0, len(self.message["content"].rstrip())))

    def _place_reasoning(self, wanted_key: str | None) -> None:
        message = self.message
        key = next((k for k in (wanted_key, *REASONING_KEYS) if k and _is_text(message.get(k))), None)
        if _is_text(parts := message.pop(REASONING_PARTS, None)):
            if wanted_key is None:
                lead = f"<think>\n{parts.strip()}\n</think>\n\n"
                message["content"], self.offset = lead + message["content"], len(lead)
            else:
                message[wanted_key], key, self.reasoning_is_content = parts, wanted_key, True
        elif key and wanted_key:
            message[wanted_key], key = message[key], wanted_key
        if key:
            for other in REASONING_KEYS:  # one copy, so that the one that is marked is the one that is shown
                if other != key and message.get(other) == message[key]:
                    del message[other]
            self.reasoning = [Piece((*self.path[:2], key), *trimmed(message[key]))]

    def _place_calls(self, argument_types: set[type]) -> None:
        message = self.message
        calls = [{**call, "function": dict(call["function"])} for call in message["tool_calls"]]
        message["tool_calls"], self.calls_are_written = calls, self.reads_calls and not argument_types
        for number, function in enumerate(call["function"] for call in calls):
            arguments = function.setdefault("arguments", {})
            if isinstance(arguments, str) and str not in argument_types:
                with suppress(ValueError, RecursionError):  # a model's broken JSON stays as it wrote it
                    function["arguments"] = json.loads(arguments or "{}")
            elif not isinstance(arguments, str) and argument_types == {str}:
                function["arguments"] = json.dumps(arguments, ensure_ascii=False)
            if self.calls_are_written:
                lead = f"{message['content']}\n" if message["content"] else ""
                message["content"] = lead + json.dumps(function, ensure_ascii=False)
                self.calls.append(Piece(self.path, len(lead), len(message["content"])))
            else:
                path = (*self.path[:2], "tool_calls", number, "function", "name")
                self.calls.append(Piece(path, 0, len(function["name"])))
        if self.calls_are_written:
            del message["tool_calls"]


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and bool(value.strip())


def _runs(content: str, text: Piece, role: str) -> list[tuple[Piece, bool]]:
    """The runs of a text, and whether each is reasoning. They lack the think tags, which templates rewrite."""
    runs = []
    for start, end, _, is_reasoning in segments(content, text.start, text.end, role):
        if is_reasoning:
            tags = list(THINK_TAG.finditer(content, start, end))
            start, end = start if tags[0][1] else tags[0].end(), tags[-1].start() if tags[-1][1] else end
        piece = Piece(text.path, *trimmed(content, start, end))
        if piece.start < piece.end:
            runs.append((piece, is_reasoning))
    return runs
