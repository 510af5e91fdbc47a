"""A model's chat template, with a fixed date, and what it turns out to have a place for and to write."""

import datetime
import json
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from ingest.layouts.messages import REASONING_KEYS, THINK_TAG, Message
from ingest.prompts.settings import PromptSettings, Unreadable

Chat = dict[str, Any]  # `messages`, and `tools` or None

DEFAULT_DATE = "2026-01-01"
_SAMPLE = "7c41e9"  # text that no template has of its own


def _source(tokenizer: Any, settings: PromptSettings) -> str:
    return str((settings.chat_args or {}).get("chat_template") or tokenizer.chat_template or "")


def prints_date(tokenizer: Any, settings: PromptSettings) -> bool:
    """Llama's templates ask for the date only where `date_string` is not given."""
    source = _source(tokenizer, settings) if settings.chat else ""
    is_given = "date_string" in source and "date_string" in (settings.chat_args or {})
    return "strftime_now" in source and not is_given


def _clock(source: str, date: str) -> str:
    """A macro that takes the place of the template's `strftime_now`, and always gives midnight of one day.

    transformers passes no function on to a template. Jinja drops the line break at the end.
    """
    day = datetime.datetime.fromisoformat(date)
    codes = sorted(set(re.findall("%(?:-[dmHI]|[aAbBcdDeFHIjmMpRSTuwxXyYzZ])", source)))
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


class ChatTemplate:
    """Templates declare nothing, so each of the properties is found by rendering a sample."""

    def __init__(self, tokenizer: Any, settings: PromptSettings) -> None:
        self._tokenizer, source = tokenizer, _source(tokenizer, settings)
        self._arguments = {**(settings.chat_args or {}), "tokenize": False}
        self._clock = _clock(source, settings.date or DEFAULT_DATE) if "strftime_now" in source else ""
        self.may_drop = settings.drop or ()
        self.has_own_tools, self.knows_developer = "tools" in self._arguments, "developer" in source

    def apply(self, chat: Chat, **overrides: Any) -> str:
        """Return the prompt of a chat, or raise `Unreadable`."""
        arguments: dict[str, Any] = {"add_generation_prompt": chat["messages"][-1]["role"] != "assistant"}
        arguments |= {"tools": chat.get("tools") or None} | self._arguments | overrides
        try:
            if self._clock:
                source = self._tokenizer.get_chat_template(arguments.get("chat_template"), arguments["tools"])
                arguments["chat_template"] = self._clock + source
            return str(self._tokenizer.apply_chat_template(chat["messages"], **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise Unreadable(f"the chat template refuses it: {error}") from error

    def attempt(self, chat: Chat, **overrides: Any) -> str:
        """The same, but empty where the template refuses the chat."""
        try:
            return self.apply(chat, **overrides)
        except Unreadable:
            return ""

    def around(self, roles: Sequence[str], **overrides: Any) -> list[str]:
        """What it writes before each turn of these roles, and after the last."""
        return self.attempt(
            {"messages": [{"role": role, "content": _SAMPLE} for role in roles]}, **overrides
        ).split(_SAMPLE)

    def _sample(self, reply: Message) -> str:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", **reply}]
        return self.attempt({"messages": messages}, add_generation_prompt=False, continue_final_message=False)

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message in which it looks for reasoning."""
        return next(
            (key for key in REASONING_KEYS if _SAMPLE in self._sample({key: _SAMPLE, "content": "!"})), None
        )

    @cached_property
    def argument_types(self) -> set[type]:
        """Whether it shows a call's arguments as a `dict`, as a `str` of JSON without encoding that again, or not."""
        shown: set[type] = set()
        text = json.dumps({"a": _SAMPLE})
        for arguments, wanted in ((text, text), ({"a": _SAMPLE}, _SAMPLE)):
            call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
            if wanted in self._sample({"tool_calls": [call]}):
                shown.add(type(arguments))
        return shown


class Separators:
    """What a template writes between turns, by which a prompt's text is turned back into messages.

    Raises:
        Unreadable: If the template does not show a plain conversation.
    """

    def __init__(self, template: ChatTemplate, tokenizer: Any) -> None:
        plain, self._with_system = (
            template.around(["user", "assistant", "user"]),
            template.around(["system", "user"]),
        )
        if len(plain) != 4 or not all(plain[1:]):
            raise Unreadable("the chat template does not mark its turns")
        self._to_user, self._to_assistant, self.to_user, self.to_reply = plain
        self._markers = [
            token
            for token in tokenizer.get_added_vocab()
            if token[0] in "<[" and len(token) > 2 and not THINK_TAG.fullmatch(token)
        ]

    def conversations(self, text: str) -> Iterator[list[Message]]:
        """Yield what `text` may be, up to its last reply. Each is a guess until it renders as the same text.

        A system turn that the template adds itself is not a message.
        """
        body = text[: max(0, text.rfind(self.to_reply))]
        starts: list[tuple[list[Message], str]] = []
        if body.startswith(self._to_user):
            starts.append(([], body[len(self._to_user) :]))
        if len(self._with_system) == 3 and body.startswith(self._with_system[0]):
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
