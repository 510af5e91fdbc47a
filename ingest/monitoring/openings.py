"""The prompt that a response follows, from text, messages or bare token ids, and how the response is read."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from featurestore.errors import InputError
from ingest.layouts.chains import Chain
from ingest.layouts.messages import Message, usual_role
from ingest.monitoring.places import Place, places_of
from ingest.monitoring.reading import Reading
from ingest.monitoring.texts import with_preamble
from ingest.prompts.chats.conversation import conversation
from ingest.prompts.chats.recovery import Separators
from ingest.prompts.plan import check_tokens
from ingest.prompts.rendering import render
from ingest.prompts.responses import ResponseText, open_ended
from ingest.prompts.settings import Part, Prompt, PromptSettings, Unreadable
from ingest.prompts.tokens import Tokens, locate

# What a read point stands for in the text that is still being written: all of it, or a line. A `response` is read
# at the positions of `ingest generate`, `given` is token ids of which each counts, and `none` is not read.
Unit = Literal["whole", "line", "response", "given", "none"]


@dataclass(frozen=True)
class Opening:
    prompt: Prompt
    tokens: Tokens
    unit: Unit
    open_from: int  # the character at which that text begins. Without a chat, the prompt may be its beginning
    places: list[Place] = field(default_factory=list)  # before it
    role: str | None = "assistant"
    in_question: bool = False  # its first line is not a step
    has_messages: bool = False


def from_prompt(chain: Chain, reading: Reading) -> Opening:
    """`chain` has messages, or a text that is given the probe's template."""
    try:
        if chain.messages or reading.trained.chat:
            opening = _chat(chain, reading)
        else:
            opening = _plain(_plain_prompt(chain.text, reading), None, reading)
        check_tokens(opening.tokens.ids, reading.shape, to_follow=1)
    except Unreadable as reason:
        raise InputError(f"The prompt cannot be used: {reason}.") from None
    return opening


def from_ids(ids: Sequence[int], prompt_tokens: int | None, reading: Reading) -> Opening:
    """The opening that the ids begin with. If it is shorter than `prompt_tokens`, the reply has already begun."""
    trained = reading.trained
    if not trained.token_ids and (opening := _recovered(ids, prompt_tokens, reading)):
        return opening
    if trained.chat:
        raise Unreadable(
            "its token ids are not a conversation in the probe's chat template, so the turns cannot be told apart. "
            "Give the messages instead: to `score`, or to `watch`, and then generate from `watch.inputs`"
        )
    if prompt_tokens is None and trained.kind in ("completions", "responses"):
        raise Unreadable("the probe reads only the response. Say where that begins, with --prompt-tokens")
    own = list(ids[:prompt_tokens])
    while prompt_tokens is None and len(own) > 1 and own[-1] in reading.end_tokens:
        own.pop()
    is_added = own[0] == reading.tokenizer.bos_token_id and not trained.token_ids
    text, tokens = _decoded(own, int(is_added), reading.tokenizer)
    if not trained.token_ids:
        text_tokens = open_ended([Prompt(text, [], [])], reading.tokenizer)[0]
        return _plain(text, tokens, reading, _remarks_on_start(own, text_tokens, reading.tokenizer))
    return _plain(text, tokens, reading)


def _plain_prompt(text: str, reading: Reading) -> str:
    kind, (before, after) = reading.trained.kind, reading.around_text()
    if kind in ("steps", "spans"):
        text = with_preamble(text, reading.trained.preamble)
        text += "\n" * (reading.has_question and "\n" not in text)
    return before + text + after * (kind == "responses")


def _unit(reading: Reading) -> Unit:
    kind, rule = reading.trained.kind, reading.rule
    if rule.startswith("regex:"):
        raise Unreadable("--read regex: needs the finished text, and not token ids. Try --read every")
    if kind == "responses":
        return "response"
    if reading.trained.token_ids and rule in ("every", "mean", "last"):
        return "given"
    return "line" if kind in ("steps", "spans") and rule not in ("every", "last") else "whole"


def _after_the_end() -> Unreadable:
    return Unreadable(
        "the probe reads the template's last token, which comes only after the response. Score the finished "
        "text, or fit a probe on --read every"
    )


def _plain(text: str, tokens: Tokens | None, reading: Reading, remarks: Sequence[str] = ()) -> Opening:
    kind, unit = reading.settings(reading.trained.kind, False).kind, _unit(reading)
    prompt = Prompt(text, [], [], remarks=remarks)
    tokens = tokens or open_ended([prompt], reading.tokenizer)[0]
    if kind == "responses":
        return Opening(prompt, tokens, unit, len(text))
    before, after = reading.around_text() if kind != "completions" or reading.rule == "last" else ("", "")
    if after.strip() and reading.rule == "last":
        raise _after_the_end()
    if kind == "completions":
        return Opening(replace(prompt, parts=[Part(0, len(text), "user", False)]), tokens, unit, len(text))
    start = text.find(before)
    if start < 0 or text[:start].strip():
        prompt = replace(prompt, remarks=[*remarks, f"the text lacks the probe's template, {before!r}"])
        start, before = 0, ""
    in_question = unit == "line" and reading.has_question
    return Opening(prompt, tokens, unit, start + len(before), role=None, in_question=in_question)


def _chat(chain: Chain, reading: Reading, date: str | None = None) -> Opening:
    trained, rule, unit = reading.trained, reading.rule, _unit(reading)
    has_messages = bool(chain.messages) or reading.text_is_chat
    settings = reading.settings("chats" if has_messages else trained.kind, has_messages)
    settings = replace(settings, date=date or settings.date)
    is_user_text = not (has_messages or reading.has_question)
    reads_reply = "assistant" in map(usual_role, reading.roles)
    if rule == "last" and (reads_reply or trained.kind == "chats"):
        raise _after_the_end()
    if is_user_text:
        reading.around_text()
        prompt = render(chain, settings, reading.template(settings))
    else:
        prompt = _conversation(chain, settings, reading)
    (tokens,) = open_ended([prompt], reading.tokenizer)
    if unit in ("response", "line") and not is_user_text:  # their earlier turns are the question
        prompt = replace(prompt, spans=[], regions=[])
    places = places_of(prompt, tokens, locate(prompt, tokens, rule, is_open=True), rule, reading.tokenizer)
    unit = unit if reads_reply else "none"
    return Opening(prompt, tokens, unit, len(prompt.text), places, has_messages=has_messages)


def _conversation(chain: Chain, settings: PromptSettings, reading: Reading) -> Prompt:
    messages = chain.messages
    if messages is None:
        text = _plain_prompt(chain.text, reading)
        messages = [
            {"role": "user", "content": text if settings.kind in ("chats", "responses") else text.rstrip()}
        ]
    if usual_role(messages[-1]["role"]) == "assistant":
        raise Unreadable("its last turn is the assistant's, so there is nothing to respond to")
    return conversation(chain, messages, settings, reading.template(settings), is_open=True)


def _recovered(ids: Sequence[int], prompt_tokens: int | None, reading: Reading) -> Opening | None:
    """If the ids are a conversation, whose messages give the very same text when they are rendered."""
    tokenizer, trained = reading.tokenizer, reading.trained
    if not (trained.chat or tokenizer.chat_template):
        return None
    given = list(ids[:prompt_tokens])
    text = str(tokenizer.decode(given, clean_up_tokenization_spaces=False))
    texts = [text, text.removeprefix(tokenizer.bos_token)] if tokenizer.bos_token else [text]
    settings = reading.settings("chats", True)
    for date in dict.fromkeys([settings.date, datetime.date.today().isoformat()]):
        separators = None
        with suppress(Unreadable):
            separators = Separators(reading.template(replace(settings, date=date)), tokenizer)
        if separators is None or separators.to_user in text.rpartition(separators.to_reply)[2]:
            continue
        for messages in (found for own in dict.fromkeys(texts) for found in separators.conversations(own)):
            for chain in _as_given(messages, reading):
                if opening := _on_ids(_chat(chain, reading, date), given, reading):
                    return opening
    return None


def _as_given(messages: list[Message], reading: Reading) -> Iterator[Chain]:
    """A lone user's turn may be a plain text in the probe's template."""
    if len(messages) == 1 and reading.trained.chat and not reading.text_is_chat:
        with suppress(InputError):
            (before, after), content = reading.around_text(), messages[0]["content"]
            if content.startswith(before) and content.rstrip().endswith(after.rstrip()):
                yield Chain("", "", content[len(before) :].removesuffix(after).removesuffix(after.rstrip()))
    yield Chain("", "", messages=messages)


def _on_ids(opening: Opening, ids: list[int], reading: Reading) -> Opening | None:
    """The opening on these very tokens, which may spell its text otherwise than the tokenizer does."""
    prompt, own = opening.prompt, opening.tokens
    if ids[: len(own.ids)] == own.ids.tolist():
        return opening
    for skip in range(1 + (ids[0] == reading.tokenizer.bos_token_id)):
        text, tokens = _decoded(ids, skip, reading.tokenizer)
        if text.startswith(prompt.text) and len(prompt.text) in tokens.ends:
            count = int(np.argmax(tokens.ends == len(prompt.text))) + 1
            tokens = Tokens(tokens.ids[:count], tokens.starts[:count], tokens.ends[:count])
            prompt = replace(
                prompt, remarks=[*prompt.remarks, *_remarks_on_start(ids, own, reading.tokenizer)]
            )
            reads = locate(prompt, tokens, reading.rule, is_open=True)
            places = places_of(prompt, tokens, reads, reading.rule, reading.tokenizer)
            return replace(opening, prompt=prompt, tokens=tokens, places=places)
    return None


def _remarks_on_start(ids: list[int], usual: Tokens, tokenizer: Any) -> list[str]:
    found, expected = (own[:2].count(tokenizer.bos_token_id) for own in (ids, usual.ids.tolist()))
    remark = f"there are {found} beginning-of-text tokens where the probe saw {expected}, which changes every state"
    return [remark] * (found != expected)


def _decoded(ids: list[int], skip: int, tokenizer: Any) -> tuple[str, Tokens]:
    """The first `skip` tokens hold no text, like those that a tokenizer adds."""
    text = ResponseText(tokenizer, ids[:skip])
    for token in ids[skip:]:
        text.add(token)
    edges = np.cumsum([0] * (skip + 1) + [len(piece) for piece in text.pieces])
    return text.text, Tokens(np.array(ids, dtype=np.int32), edges[:-1], edges[1:])
