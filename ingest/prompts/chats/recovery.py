"""From a rendered chat back to its messages, for a caller who has only token ids.

What a template writes between turns is found by rendering a sample. The result is a guess until the caller has
rendered it again, and found the same text.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from ingest.layouts.messages import THINK_TAG, Message
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.settings import Unreadable

_MARK = "5d03b8"  # text that no template has of its own


class Separators:
    """Raises `Unreadable` for a template that does not show a plain conversation."""

    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        self._template = template
        pieces = self._around("user", "assistant", "user")
        if not pieces or not all(pieces[1:]):
            raise Unreadable("the chat template does not mark its turns")
        self._to_user, self._to_assistant, self.to_user, self.to_reply = pieces
        self._with_system = self._around("system", "user")
        self._markers = [
            token
            for token in tokenizer.get_added_vocab()
            if token[0] in "<[" and len(token) > 2 and not THINK_TAG.fullmatch(token)
        ]

    def _around(self, *roles: str) -> list[str]:
        chat = {"messages": [{"role": role, "content": _MARK} for role in roles], "tools": None}
        try:
            pieces = self._template.apply(chat).split(_MARK)
        except Unreadable:
            return []
        return pieces if len(pieces) == len(roles) + 1 else []

    def conversations(self, text: str) -> Iterator[list[Message]]:
        """What `text` may be, up to its last reply. A system turn that the template adds itself is not a message."""
        body = text[: max(0, text.rfind(self.to_reply))]
        starts: list[tuple[list[Message], str]] = []
        if body.startswith(self._to_user):
            starts.append(([], body[len(self._to_user) :]))
        if self._with_system and body.startswith(self._with_system[0]):
            system, separator, rest = body[len(self._with_system[0]) :].partition(self._with_system[1])
            if separator:
                starts.append(([{"role": "system", "content": system}], rest))
        between = f"{re.escape(self._to_assistant)}(.*?){re.escape(self.to_user)}"
        for opening, rest in starts:
            contents = enumerate(re.split(between, rest, flags=re.DOTALL))
            messages = opening + [{"role": ("user", "assistant")[at % 2], "content": c} for at, c in contents]
            # A marker inside a turn belongs to a turn of another kind, such as a tool's.
            if not any(marker in message["content"] for message in messages for marker in self._markers):
                yield messages
