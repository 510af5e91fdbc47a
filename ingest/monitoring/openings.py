"""The prompt that a response follows, from text, messages or bare token ids, and how the response is read."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from featurestore.errors import InputError
from ingest.layouts.chains import Chain
from ingest.monitoring.reading import STEP_KINDS, Reading
from ingest.monitoring.shaping import question_of, with_preamble
from ingest.prompts.chats.conversation import conversation
from ingest.prompts.chats.recovery import Separators
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.margins import evened, parted
from ingest.prompts.plan import check_tokens
from ingest.prompts.rendering import render
from ingest.prompts.responses import ResponseText, open_ended, question_prompt
from ingest.prompts.settings import Part, Prompt, Unreadable
from ingest.prompts.tokens import Tokens

# What a read point stands for in the text that is still being written: all of it, or a line. A `response` is read
# at the positions of `ingest generate`, `given` is token ids of which each counts, and `none` is not read.
Unit = Literal["whole", "line", "response", "given", "none"]


@dataclass(frozen=True)
class Opening:
    prompt: Prompt  # with the spans and regions of earlier turns
    tokens: Tokens
    unit: Unit
    open_from: (
        int  # the character at which the unit's text begins. Without a chat, the prompt may be its beginning
    )


def from_prompt(chain: Chain, reading: Reading) -> Opening:
    """`chain` has messages, or a text that is given the probe's template."""
    try:
        opening = _opening(chain, reading, reading.template)
        check_tokens(opening.tokens.ids, reading.shape, to_follow=1)
    except Unreadable as reason:
        raise InputError(f"The prompt cannot be used: {reason}.") from None
    return opening


def from_ids(ids: Sequence[int], prompt_tokens: int | None, reading: Reading) -> Opening:
    """The opening that the ids begin with. If it is shorter than `prompt_tokens`, the reply has already begun."""
    settings, tokenizer, given = reading.settings, reading.tokenizer, list(ids[:prompt_tokens])
    if settings.token_ids:
        return _plain(*_decoded(given, 0, tokenizer), reading)
    for chain, template in _conversations(given, reading):
        opening = _opening(chain, reading, template)
        if tokens := _tokens_of(opening, given, tokenizer):
            return replace(opening, tokens=tokens)
    if settings.chat:
        raise Unreadable(
            "its token ids are not a conversation as the probe's templates render it. Give the text or messages "
            "instead: to `score`, or to `watch`, and then generate from `watch.inputs`"
        )
    if prompt_tokens is None and reading.kind in ("completions", "responses"):
        raise Unreadable("the probe reads only the response. Say where that begins, with --prompt-tokens")
    while prompt_tokens is None and len(given) > 1 and given[-1] in reading.end_tokens:
        given.pop()
    text, tokens = _decoded(given, int(given[0] == tokenizer.bos_token_id), tokenizer)
    _check_start(given, open_ended([Prompt(text, [], [])], tokenizer)[0], tokenizer)
    before, after = reading.around_text()
    lead = before + (settings.preamble or "")
    tail = (settings.instruction or after).strip() if reading.kind == "responses" else ""
    if not (text.lstrip().startswith(lead.strip()) and tail in text):
        raise Unreadable(
            f"it lacks the probe's template, {lead + '…' + tail!r}. Give the text, or generate from `watch.inputs`"
        )
    return _plain(text, tokens, reading)


def _unit(reading: Reading) -> Unit:
    settings, kind, rule = reading.settings, reading.kind, reading.rule
    if rule.startswith("regex:"):
        raise Unreadable("--read regex: needs the finished text, and not token ids. Try --read every")
    if kind == "responses":
        return "response"
    if settings.token_ids and rule in ("every", "mean", "last"):
        return "given"
    unit: Unit = "line" if kind in STEP_KINDS and rule not in ("every", "last") else "whole"
    if "assistant" not in reading.roles and not (rule == "last" and reading.has_question):
        return "none"
    ending = (settings.margins or [""])[-1]
    if (rule == "last" and (settings.chat or ending or reading.around_text()[1])) or ending.strip():
        raise Unreadable(
            "the probe reads a token that comes only after the response, such as the template's last. Score the "
            "finished text, or fit a probe on --read every"
        )
    return unit


def _opening(chain: Chain, reading: Reading, template: ChatTemplate) -> Opening:
    settings, kind = reading.settings, reading.kind
    if chain.messages:
        chain, reply = question_of(chain, reading)
        if reply:
            raise Unreadable("its last turn is the assistant's, so there is nothing to respond to")
    before, unit = reading.around_text()[0], _unit(reading)
    text = with_preamble(parted(chain.text)[1], settings.preamble)
    if kind == "responses":
        prompt = question_prompt(
            chain if chain.messages else evened(chain, settings.margins), settings, template
        )
    elif settings.chat and not reading.has_question:
        prompt = render(chain, settings, template)
    elif settings.chat:
        messages = chain.messages or [{"role": "user", "content": before + text}]
        # Only a probe of whole chats reads earlier replies.
        chain = replace(chain, reply_start=None if kind == "chats" else len(messages))
        prompt = conversation(chain, messages, settings, template, is_open=True)
    else:
        # The response goes on from a line's end, but a space belongs to the word that follows it.
        is_question = kind in STEP_KINDS and reading.has_question and "\n" not in text
        line_end = "\n" if is_question or chain.text.rstrip(" \t").endswith("\n") else ""
        prompt = Prompt(before + (settings.margins or [""])[0] + text + line_end, [], [])
        return _plain(prompt.text, open_ended([prompt], reading.tokenizer)[0], reading)
    return Opening(prompt, open_ended([prompt], reading.tokenizer)[0], unit, len(prompt.text))


def _plain(text: str, tokens: Tokens, reading: Reading) -> Opening:
    unit, parts, start = _unit(reading), [], len(text)
    if unit == "given":  # a token that the tokenizer added is read too
        (text, tokens), start = _decoded(tokens.ids.tolist(), 0, reading.tokenizer), 0
    elif reading.kind == "completions":
        parts = [Part(0, len(text), "user", False)]
    elif unit != "response":
        before = reading.around_text()[0]
        start = max(0, text.find(before)) + len(before)
        if unit == "line" and reading.has_question:
            start = text.find("\n", start) + 1 or len(text)
    return Opening(Prompt(text, [], [], parts=parts), tokens, unit, start)


def _conversations(ids: list[int], reading: Reading) -> Iterator[tuple[Chain, ChatTemplate]]:
    """What the ids may be. A template that prints the date may have printed today's."""
    tokenizer, settings = reading.tokenizer, replace(reading.settings, chat=True)
    if not (reading.settings.chat or tokenizer.chat_template):
        return
    text = str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
    spellings = dict.fromkeys([text, text.removeprefix(tokenizer.bos_token or "")])
    for date in dict.fromkeys([settings.date, datetime.date.today().isoformat()]):
        template = ChatTemplate(tokenizer, replace(settings, date=date))
        with suppress(Unreadable):
            separators = Separators(template, tokenizer)
            if separators.to_user not in text.rpartition(separators.to_reply)[2]:
                guesses = (messages for each in spellings for messages in separators.conversations(each))
                yield from ((Chain("", "", messages=messages), template) for messages in guesses)


def _tokens_of(opening: Opening, ids: list[int], tokenizer: Any) -> Tokens | None:
    """The opening's, if the ids begin with its text. They may spell it otherwise than the tokenizer does."""
    usual, wanted = opening.tokens, opening.prompt.text
    if ids[: len(usual.ids)] == usual.ids.tolist():
        return usual
    _check_start(ids, usual, tokenizer)
    for skip in range(1 + (ids[0] == tokenizer.bos_token_id)):
        text, tokens = _decoded(ids, skip, tokenizer)
        if text.startswith(wanted) and len(wanted) in tokens.ends:
            count = int(np.argmax(tokens.ends == len(wanted))) + 1
            return Tokens(tokens.ids[:count], tokens.starts[:count], tokens.ends[:count])
    return None


def _check_start(ids: list[int], usual: Tokens, tokenizer: Any) -> None:
    given, expected = (each[:2].count(tokenizer.bos_token_id) for each in (ids, usual.ids.tolist()))
    if given != expected:
        raise Unreadable(
            f"it has {given} beginning-of-text tokens where the probe saw {expected}, which changes every state. "
            "Check add_special_tokens, or give the text"
        )


def _decoded(ids: list[int], skip: int, tokenizer: Any) -> tuple[str, Tokens]:
    """The first `skip` tokens hold no text, like those that a tokenizer adds."""
    text = ResponseText(tokenizer, ids[:skip])
    for token in ids[skip:]:
        text.add(token)
    edges = np.cumsum([0] * (skip + 1) + [len(piece) for piece in text.pieces])
    # A token that ends inside a character has no text yet, and is read with that character.
    ends = np.where(np.arange(len(ids)) < skip, 0, np.maximum(edges[1:], edges[:-1] + 1))
    return text.text, Tokens(np.array(ids, dtype=np.int32), edges[:-1], ends)
