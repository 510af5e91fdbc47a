"""A prompt whose response grows by a token at a time. It is read where an ingest would read it, had it ended there."""

import datetime
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from featurestore.errors import InputError
from ingest.grading.answers import REASONING_END, REASONING_START
from ingest.layouts.chains import Chain, Response, Span
from ingest.monitoring.inputs import as_steps, line_bounds, question_and_reply, with_preamble
from ingest.monitoring.reader import STEP_KINDS, ProbeReader
from ingest.prompts.chats.conversation import conversation
from ingest.prompts.chats.template import ChatTemplate, Separators
from ingest.prompts.margins import evened
from ingest.prompts.plan import check_tokens
from ingest.prompts.read_points import Located, ReadPoint, find_read_points
from ingest.prompts.rendering import render
from ingest.prompts.responses import ResponseText, open_ended, question_prompt
from ingest.prompts.settings import Part, Prompt, ResponseStart, Unreadable, segments, trimmed
from ingest.prompts.tokens import Tokens, decode


class Draft:
    """A token that is written waits until it is known to be part of the response, and is then accepted.

    An end token or padding counts only if more text follows it, and the beginning of a stop string only if the
    rest does not.

    Attributes:
        text: Of the prompt and the accepted tokens, as are `tokens`.
        unit: What a read point stands for in the response. See `_unit`.
    """

    def __init__(self, chain: Chain, prompt: Prompt, tokens: Tokens, reader: ProbeReader) -> None:
        self.chain, self.reader, self.unit = chain, reader, _unit(reader)
        self._start = len(prompt.text)  # of the unit's text. Without a chat, the prompt may be its beginning
        if self.unit == "ids":  # a token that the tokenizer added is read too
            prompt, tokens = _decoded(tokens.ids.tolist(), 0, reader.tokenizer)
            self._start = 0
        elif reader.kind == "completions" and not prompt.is_chat:
            prompt = replace(prompt, parts=[Part(0, len(prompt.text), "user", False)])
        elif self.unit != "response" and not prompt.is_chat:
            before = reader.around_text()[0]
            self._start = max(0, prompt.text.find(before)) + len(before)
            if self.unit == "line" and reader.has_question:
                self._start = prompt.text.find("\n", self._start) + 1 or len(prompt.text)
        self._prompt, self._n_prompt, self.text, self.tokens = prompt, len(tokens.ids), prompt.text, tokens
        self._reply_start = len(re.sub(r"<think(ing)?>\s*\Z", "", prompt.text))  # a template may open the tag
        self._written = ResponseText(reader.tokenizer, tokens.ids.tolist(), reader.settings.stop or ())
        self._until_stop: Response | None = None
        self._n_text = self._n_certain = 0  # of the written tokens: without padding, and also without doubt
        self.padding, self.is_stopped = {*reader.end_tokens, reader.tokenizer.pad_token_id}, False

    def write(self, token: int) -> None:
        written = self._written
        follows_padding = self._n_text < len(written.ids)
        self._until_stop = self._until_stop or written.add(token)
        if token in self.padding or (follows_padding and decode(self.reader.tokenizer, token).isspace()):
            return
        self.is_stopped = self._until_stop is not None
        self._n_text = self._n_certain = len((self._until_stop or written).ids or ())
        if (stops := self.reader.settings.stop) and not self.is_stopped:
            begun = (n for stop in stops for n in range(1, len(stop)) if written.text.endswith(stop[:n]))
            n_doubtful = max(begun, default=0)
            while self._n_certain and (n_doubtful > 0 or not written.pieces[self._n_certain - 1]):
                self._n_certain -= 1
                n_doubtful -= len(written.pieces[self._n_certain])

    def end(self) -> None:
        """No more is written, so what might have begun a stop string is text."""
        self._n_certain = self._n_text

    @property
    def is_tested_as_it_grows(self) -> bool:
        """Whether each token or line of the response is read, and not only its end or its mean."""
        if self.unit == "response":
            return self.reader.rule == "every" and "response_middle" in self.reader.positions
        return self.unit == "line" or (self.unit != "none" and self.reader.rule == "every")

    @property
    def can_accept(self) -> bool:
        return len(self.tokens.ids) < self._n_prompt + self._n_certain

    def accept(self) -> tuple[int, str]:
        """Add the next token that waits. Returns it, and the text that it adds."""
        index, start = len(self.tokens.ids) - self._n_prompt, len(self.text)
        token, piece = self._written.ids[index], self._written.pieces[index]
        spelling = decode(self.reader.tokenizer, token)
        self.text += piece if piece or spelling else "\ufffd"  # for a token that the tokenizer lacks
        # A token that ends inside a character has no text yet, and is read with that character.
        end = len(self.text) + (not piece.strip() and spelling.endswith("\ufffd"))
        ids, starts, ends = self.tokens.ids, self.tokens.starts, self.tokens.ends
        self.tokens = Tokens(np.append(ids, np.int32(token)), np.append(starts, start), np.append(ends, end))
        return token, piece

    def located(self, skip: int = 0) -> Located:
        """The text as it stands, without its first `skip` read points."""
        prompt, unit, rule = self._prompt, self.unit, self.reader.rule
        text = self.text + ("\ufffd" if self.tokens.ends[-1] > len(self.text) else "")
        bounds = trimmed(text, self._start) if unit in ("whole", "line") else (self._start, len(text))
        regions = [bounds] if unit != "none" and bounds[0] < bounds[1] else []
        if unit == "line":
            spans = as_steps(line_bounds(text, self._start))
        elif prompt.parts:
            spans = as_steps([*((span.start, span.end) for span in prompt.spans), *regions])
        else:
            spans = [Span(*region) for region in regions]
        reply = segments(text, self._reply_start, len(text), "assistant") if prompt.parts else []
        prompt = replace(
            prompt,
            text=text,
            spans=prompt.spans if unit == "none" else spans,
            regions=[*prompt.regions, *regions],
            parts=[*prompt.parts, *reply],
            response=ResponseStart(self._n_prompt, self.reader.positions) if unit == "response" else None,
        )
        # The last token that counts: the prompt's if the reply is not read, and never white space after a text.
        count = self._n_prompt if unit == "none" else None
        if rule == "last" and unit == "whole":
            count = int(self.tokens.over(*bounds)[-1]) + 1 if regions else 0
        points = find_read_points(prompt, _first(self.tokens, count), rule, skip)
        return Located(self.chain, prompt, self.tokens, points)

    def ends_in_tag(self, n_characters: int) -> bool:
        """Whether a tag that opens or closes reasoning ends in this many last characters."""
        start = len(self.text) - n_characters
        tags = (
            tag for kind in (REASONING_START, REASONING_END) for tag in kind.finditer(self.text, start - 40)
        )
        return any(tag.end() > start for tag in tags)

    def is_settled(self, point: ReadPoint) -> bool:
        """Whether no further text, short of a tag of reasoning, can move a read point or change whether it is read."""
        reader = self.reader
        if self.unit == "response":
            stays = self.is_tested_as_it_grows and point.token_index > self._n_prompt
            return point.position != "response" or stays
        if self.unit == "none" or point.char_end <= self._start:
            return True
        if reader.rule != "every":
            return self.unit == "line" and self.text.find("\n", point.char_end - 1) >= 0
        tag = self.text.rfind("<", -len("<thinking"))
        may_be_tag = 0 <= tag < point.char_end and "<thinking".startswith(self.text[tag:])
        return not (may_be_tag and {"reasoning", "turn_reasoning"} & set(reader.probe.token_choice.columns))


def _unit(reader: ProbeReader) -> Literal["whole", "line", "response", "ids", "none"]:
    """A `response` is read at the positions of `ingest generate`, each of `ids` counts, and `none` is not read."""
    settings, kind, rule = reader.settings, reader.kind, reader.rule
    if rule.startswith("regex:"):
        raise Unreadable("--read regex: needs the finished text, and not token ids. Try --read every")
    reader.check_reads_lines()
    if kind == "responses":
        return "response"
    if settings.token_ids and rule in ("every", "mean", "last"):
        return "ids"
    if "assistant" not in reader.roles and not (rule == "last" and reader.has_question):
        return "none"
    ending = (settings.margins or [""])[-1]
    if (rule == "last" and (settings.chat or ending or reader.around_text()[1])) or ending.strip():
        raise Unreadable(
            "the probe reads a token that comes only after the response, such as the template's last. Score the "
            "finished text, or fit a probe on --read every"
        )
    return "line" if kind in STEP_KINDS and rule not in ("every", "last") else "whole"


def from_prompt(chain: Chain, reader: ProbeReader) -> Draft:
    """`chain` has messages, or a text that is given the probe's template."""
    try:
        draft = Draft(chain, *_opening(chain, reader, reader.template), reader)
        check_tokens(draft.tokens.ids, reader.shape, to_follow=1)
    except Unreadable as reason:
        raise InputError(f"The prompt cannot be used: {reason}.") from None
    return draft


def from_ids(chain: Chain, ids: Sequence[int], prompt_tokens: int | None, reader: ProbeReader) -> Draft:
    """The draft in which all the ids are written. The reply may begin before `prompt_tokens`, but not after."""
    draft = Draft(chain, *_opening_of(list(ids[:prompt_tokens]), prompt_tokens is not None, reader), reader)
    for token in ids[len(draft.tokens.ids) :]:
        draft.write(token)
    return draft


def _opening(chain: Chain, reader: ProbeReader, template: ChatTemplate) -> tuple[Prompt, Tokens]:
    """All that comes before the response."""
    settings, kind = reader.settings, reader.kind
    if chain.messages:
        chain, reply = question_and_reply(chain, reader)
        if reply:
            raise Unreadable("its last turn is the assistant's, so there is nothing to respond to")
    before, text = reader.around_text()[0], with_preamble(chain.text, reader)
    if kind == "responses":
        question = chain if chain.messages else evened(chain, settings.margins)
        prompt = question_prompt(question, settings, template)
    elif settings.chat and not reader.has_question:
        prompt = render(chain, settings, template)
    elif settings.chat:
        messages = chain.messages or [{"role": "user", "content": before + text}]
        # Only a probe of whole chats reads earlier replies.
        chain = replace(chain, reply_start=None if kind == "chats" else len(messages))
        prompt = conversation(chain, messages, settings, template, is_open=True)
    else:
        # The response goes on from a line's end, but a space belongs to the word that follows it.
        is_question = kind in STEP_KINDS and reader.has_question and "\n" not in text
        line_end = "\n" if is_question or chain.text.rstrip(" \t").endswith("\n") else ""
        prompt = Prompt(before + (settings.margins or [""])[0] + text + line_end, [], [])
    return prompt, open_ended([prompt], reader.tokenizer)[0]


def _opening_of(ids: list[int], is_all_prompt: bool, reader: ProbeReader) -> tuple[Prompt, Tokens]:
    """The opening that the ids begin with, if the probe's templates could have made it."""
    settings, tokenizer = reader.settings, reader.tokenizer
    if settings.token_ids:
        return _decoded(ids, 0, tokenizer)
    for chain, template in _conversations(ids, reader):
        prompt, usual = _opening(chain, reader, template)
        if tokens := _tokens_of(prompt, usual, ids, tokenizer):
            return prompt, tokens
    if settings.chat:
        raise Unreadable(
            "its token ids are not a conversation as the probe's templates render it. Give the text or messages "
            "instead: to `score`, or to `watch`, and then generate from `watch.inputs`"
        )
    if not is_all_prompt and reader.kind in ("completions", "responses"):
        raise Unreadable("the probe reads only the response. Say where that begins, with --prompt-tokens")
    while not is_all_prompt and len(ids) > 1 and ids[-1] in reader.end_tokens:
        ids.pop()
    prompt, tokens = _decoded(ids, int(ids[0] == tokenizer.bos_token_id), tokenizer)
    _check_start(ids, open_ended([prompt], tokenizer)[0], tokenizer)
    before, after = reader.around_text()
    lead = before + (settings.preamble or "")
    tail = (settings.instruction or after).strip() if reader.kind == "responses" else ""
    if not (prompt.text.lstrip().startswith(lead.strip()) and tail in prompt.text):
        raise Unreadable(
            f"it lacks the probe's template, {lead + '…' + tail!r}. Give the text, or generate from `watch.inputs`"
        )
    return prompt, tokens


def _conversations(ids: list[int], reader: ProbeReader) -> Iterator[tuple[Chain, ChatTemplate]]:
    """What the ids may be. A template that prints the date may have printed today's."""
    tokenizer, settings = reader.tokenizer, replace(reader.settings, chat=True)
    if not (reader.settings.chat or tokenizer.chat_template):
        return
    text = decode(tokenizer, *ids)
    spellings = dict.fromkeys([text, text.removeprefix(tokenizer.bos_token or "")])
    for date in dict.fromkeys([settings.date, datetime.date.today().isoformat()]):
        template = ChatTemplate(tokenizer, replace(settings, date=date))
        with suppress(Unreadable):
            separators = Separators(template, tokenizer)
            if separators.to_user not in text.rpartition(separators.to_reply)[2]:
                guesses = (messages for each in spellings for messages in separators.conversations(each))
                yield from ((Chain("", "", messages=messages), template) for messages in guesses)


def _tokens_of(prompt: Prompt, usual: Tokens, ids: list[int], tokenizer: Any) -> Tokens | None:
    """The prompt's, if the ids begin with its text. They may spell it otherwise than the tokenizer does."""
    if ids[: len(usual.ids)] == usual.ids.tolist():
        return usual
    _check_start(ids, usual, tokenizer)
    for skip in range(1 + (ids[0] == tokenizer.bos_token_id)):
        decoded, tokens = _decoded(ids, skip, tokenizer)
        if decoded.text.startswith(prompt.text) and len(prompt.text) in tokens.ends:
            return _first(tokens, int(np.argmax(tokens.ends == len(prompt.text))) + 1)
    return None


def _check_start(ids: list[int], usual: Tokens, tokenizer: Any) -> None:
    given, expected = (each[:2].count(tokenizer.bos_token_id) for each in (ids, usual.ids.tolist()))
    if given != expected:
        raise Unreadable(
            f"it has {given} beginning-of-text tokens where the probe saw {expected}, which changes every state. "
            "Check add_special_tokens, or give the text"
        )


def _decoded(ids: list[int], skip: int, tokenizer: Any) -> tuple[Prompt, Tokens]:
    """The first `skip` tokens hold no text, like those that a tokenizer adds."""
    text = ResponseText(tokenizer, ids[:skip])
    for token in ids[skip:]:
        text.add(token)
    edges = np.cumsum([0] * (skip + 1) + [len(piece) for piece in text.pieces])
    # A token that ends inside a character has no text yet, and is read with that character.
    ends = np.where(np.arange(len(ids)) < skip, 0, np.maximum(edges[1:], edges[:-1] + 1))
    return Prompt(text.text, [], []), Tokens(np.array(ids, dtype=np.int32), edges[:-1], ends)


def _first(tokens: Tokens, count: int | None) -> Tokens:
    return Tokens(tokens.ids[:count], tokens.starts[:count], tokens.ends[:count])
