"""A model's chat template, with a fixed date, and what it turns out to have a place for."""

from __future__ import annotations

import datetime
import json
import re
from functools import cached_property
from typing import Any

from ingest.layouts.messages import REASONING_KEYS, Message
from ingest.prompts.settings import PromptSettings, Unreadable

Chat = dict[str, Any]  # `messages`, and `tools` or None

DEFAULT_DATE = "2026-01-01"
_DATE_CODE = re.compile(r"%(?:-[dmHI]|[aAbBcdDeFHIjmMpRSTuwxXyYzZ])")
_SAMPLE = "7c41e9"  # text that no template has of its own


def source_of(tokenizer: Any, settings: PromptSettings) -> str:
    return str((settings.chat_args or {}).get("chat_template") or tokenizer.chat_template or "")


def prints_date(tokenizer: Any, settings: PromptSettings) -> bool:
    """Llama's templates ask for the date only where `date_string` is not given."""
    source = source_of(tokenizer, settings) if settings.chat else ""
    is_given = "date_string" in source and "date_string" in (settings.chat_args or {})
    return "strftime_now" in source and not is_given


def _clock(source: str, date: str) -> str:
    """A macro that takes the place of the template's `strftime_now`, and always gives midnight of one day."""
    day = datetime.datetime.fromisoformat(date)
    codes = sorted(set(_DATE_CODE.findall(source)))
    filters = "".join(f" | replace({json.dumps(code)}, {json.dumps(day.strftime(code))})" for code in codes)
    return (
        "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"
    )  # Jinja drops the break


class ChatTemplate:
    """Templates declare nothing, so each of the properties is found by rendering a sample."""

    def __init__(self, tokenizer: Any, settings: PromptSettings) -> None:
        self._tokenizer, self._source = tokenizer, source_of(tokenizer, settings)
        self._arguments = {**(settings.chat_args or {}), "tokenize": False}
        self._clock = (
            _clock(self._source, settings.date or DEFAULT_DATE) if "strftime_now" in self._source else ""
        )
        self.may_drop = settings.drop or ()
        self.has_own_tools = "tools" in self._arguments

    def apply(self, chat: Chat, **overrides: Any) -> str:
        arguments: dict[str, Any] = {"add_generation_prompt": chat["messages"][-1]["role"] != "assistant"}
        arguments |= {"tools": chat["tools"] or None} | self._arguments | overrides
        try:
            if self._clock:
                source = self._tokenizer.get_chat_template(arguments.get("chat_template"), arguments["tools"])
                arguments["chat_template"] = self._clock + source
            return str(self._tokenizer.apply_chat_template(chat["messages"], **arguments))
        except Exception as error:  # a template is a program, and may raise anything
            raise Unreadable(f"the chat template refuses it: {error}") from error

    def _sample(self, reply: Message) -> str:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", **reply}]
        try:
            return self.apply(
                {"messages": messages, "tools": None},
                add_generation_prompt=False,
                continue_final_message=False,
            )
        except Unreadable:
            return ""

    def _sample_call(self, arguments: Any) -> str:
        call = {"id": "a" * 9, "type": "function", "function": {"name": "f", "arguments": arguments}}
        return self._sample({"tool_calls": [call]})

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key of a message in which it looks for reasoning."""
        return next(
            (key for key in REASONING_KEYS if _SAMPLE in self._sample({key: _SAMPLE, "content": "!"})), None
        )

    @cached_property
    def takes_text_arguments(self) -> bool:
        """Whether a call's arguments may be a JSON string. Most templates would encode that a second time."""
        arguments = f'{{"a": "{_SAMPLE}"}}'
        return arguments in self._sample_call(arguments)

    @cached_property
    def takes_object_arguments(self) -> bool:
        return _SAMPLE in self._sample_call({"a": _SAMPLE})

    @property
    def shows_calls(self) -> bool:
        return self.takes_text_arguments or self.takes_object_arguments

    @cached_property
    def knows_developer(self) -> bool:
        return "developer" in self._source
