"""A question's prompt, its response from tokens or from a log, and the two together."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from ingest.grading.answers import REASONING_START, opens_reasoning, reasoning_end
from ingest.layouts.chains import Chain, Logged, Question, Response
from ingest.layouts.messages import REASONING_PARTS, Message
from ingest.prompts.chats.conversation import RenderedChat
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.margins import parted
from ingest.prompts.rendering import refuse_chat_columns
from ingest.prompts.settings import Prompt, PromptSettings, ResponseStart, Unreadable
from ingest.prompts.tokens import Tokens, decode, tokenise

_CONTEXT = 4  # tokens before one that is decoded, on which its text may depend
_TAG_TOKENS = 16  # enough to hold a tag that opens reasoning


def question_prompt(question: Chain, settings: PromptSettings, chat_template: ChatTemplate) -> Prompt:
    """All that comes before the response."""
    *earlier, last = question.messages or [{"role": "user", "content": settings.filled(question)[0]}]
    text, instruction = last["content"], settings.instruction
    if instruction and not text.endswith(instruction):
        text = text.rstrip() + instruction
    if settings.chat:
        chat = RenderedChat(question, [*earlier, {**last, "content": text}], [], chat_template)
        return Prompt(chat.text, [], [], True, remarks=chat.remarks)
    refuse_chat_columns(question)
    # Most tokenizers join a space to the word that follows it.
    return Prompt(text if isinstance(question, Logged) else text.rstrip(" "), [], [])


def open_ended(prompts: Sequence[Prompt], tokenizer: Any) -> list[Tokens]:
    """The tokens, without an end token that the tokenizer would add."""
    return tokenise([replace(prompt, is_chat=True) for prompt in prompts], tokenizer)


class ResponseText:
    """A response's text as it grows by a token at a time. A token that ends inside a character adds none yet."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str] = ()) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._window = [int(token) for token in prompt[-_CONTEXT:]]
        self._seen = len(decode(tokenizer, *self._window))
        self.starts_in_reasoning = opens_reasoning(decode(tokenizer, *prompt[-_TAG_TOKENS:]))
        self.ids: list[int] = []
        self.pieces: list[str] = []
        self.text = ""

    def add(self, token: int) -> Response | None:
        """The response, if this token completes a stop string."""
        self.ids.append(token)
        self._window.append(token)
        piece = decode(self._tokenizer, *self._window)[self._seen :]
        whole = piece.rstrip("\ufffd")
        self._seen += len(whole)
        if whole and whole == piece and len(self._window) > 4 * _CONTEXT:
            context = decode(self._tokenizer, *self._window[-_CONTEXT:])
            # Some tokenizers decode no character of a run of bytes that begins inside one.
            if not context.startswith("\ufffd"):
                self._window, self._seen = self._window[-_CONTEXT:], len(context)
        self.pieces.append(whole)
        before, self.text = len(self.text), self.text + whole
        if not any(stop in self.text[max(0, before - len(stop) + 1) :] for stop in self._stops):
            return None
        stop = _first_stop(self.text, self._stops, self.starts_in_reasoning)
        return None if stop is None else self._until(stop)

    def _until(self, stop: int) -> Response:
        """A token that the stop string begins in is kept only if the response has visible text in it."""
        text, count = self.text[:stop], 0
        for index, end in enumerate(accumulate(map(len, self.pieces))):
            start = end - len(self.pieces[index])
            if start < end and (end <= stop or text[start:].strip()):
                count = index + 1
        return Response(text, self.ids[:count])

    def ended(self, cut_off: bool) -> Response:
        return Response(self.text, self.ids, cut_off)


def _first_stop(text: str, stops: Sequence[str], starts_in_reasoning: bool = False) -> int | None:
    """Where a stop string first occurs. None counts in reasoning, or in the white space that follows it."""
    start = reasoning_end(text, starts_in_reasoning)
    if start is None:
        return None
    if start:
        start = len(text) - len(text[start:].lstrip())
    return min((at for stop in stops if (at := text.find(stop, start)) >= 0), default=None)


def settled(response: Response, stops: Sequence[str], ends: Sequence[int], tokenizer: Any) -> Response:
    """A response that was made elsewhere, up to its first stop string or end token."""
    if response.ids is None:
        stop = _first_stop(response.text, stops)
        return response if stop is None else Response(response.text[:stop])
    # Some tokenizers drop the space that a text begins with, so this one does not begin with the response.
    text = ResponseText(tokenizer, tokenizer(":", add_special_tokens=False)["input_ids"], stops)
    for token in response.ids:
        if token in ends:
            return text.ended(False)
        if stopped := text.add(token):
            return stopped
    return text.ended(response.cut_off)


def response_prompt(
    question: Question, settings: PromptSettings, tokenizer: Any, chat_template: ChatTemplate
) -> tuple[Prompt, Tokens]:
    """A question with its response."""
    prompt, response = question_prompt(question, settings, chat_template), question.response or Response("")
    whole, tokens, first = _joined(prompt, response, tokenizer)
    if not first:
        raise Unreadable("its prompt has no token of its own")
    start = ResponseStart(first, question.positions)
    return replace(prompt, text=whole, regions=[(len(prompt.text), len(whole))], response=start), tokens


def _joined(prompt: Prompt, response: Response, tokenizer: Any) -> tuple[str, Tokens, int]:
    """The text and tokens of the prompt with its response, and where the response's tokens begin."""
    # White space and end tokens that were left after a text are no part of it.
    if response.ids is None and (reply := "".join(parted(response.text)[:2])):
        is_apart = prompt.is_chat or prompt.text[-1].isspace() or reply[0].isspace()
        whole = prompt.text + ("" if is_apart else " ") + reply
        (tokens,) = open_ended([replace(prompt, text=whole)], tokenizer)
        in_reply = np.flatnonzero(tokens.ends > len(prompt.text))
        return whole, tokens, int(in_reply[0]) if len(in_reply) else len(tokens.ids)
    (tokens,) = open_ended([prompt], tokenizer)
    text = ResponseText(tokenizer, tokens.ids.tolist())
    for token in response.ids or ():
        text.add(token)
    edges = np.cumsum([len(prompt.text), *map(len, text.pieces)])
    ids = np.concatenate([tokens.ids, np.array(text.ids, dtype=np.int32)])
    joined = Tokens(ids, np.append(tokens.starts, edges[:-1]), np.append(tokens.ends, edges[1:]))
    return prompt.text + text.text, joined, len(tokens.ids)


_ASKED = {"role": "user", "content": "?"}


def replayed(chain: Logged, settings: PromptSettings, tokenizer: Any, template: ChatTemplate) -> Response:
    """Return the chain's response, with the tokens that follow the very tokens of its prompt.

    Raises:
        Unreadable: If the chat template cannot show the prompt or the response.
    """
    prompt, response = question_prompt(chain, settings, template), chain.response or Response("")
    text = response.text
    if chain.reply:
        text = _written(chain.reply, response.cut_off, opens_reasoning(prompt.text), template)
    return Response(text, _ids_after(prompt, "".join(parted(text)[:2]), tokenizer), response.cut_off)


def _written(reply: Message, cut_off: bool, is_opened: bool, template: ChatTemplate) -> str:
    """A server parts a response into reasoning, text and calls. The template shows how they were joined."""
    reasoning = reply.get(REASONING_PARTS, "").strip()
    if reasoning and template.reasoning_key:
        text = _rendered(reply, template)
    else:
        rest = {key: value for key, value in reply.items() if key != REASONING_PARTS}
        text = _rendered(rest, template) if reply.get("tool_calls") else reply["content"]
        if reasoning:
            opening = "" if is_opened else "<think>\n"
            text = f"{opening}{reasoning}\n</think>\n\n{text.lstrip()}"
    if cut_off and reasoning and not (reply["content"].strip() or reply.get("tool_calls")):
        return text[: text.rindex(reasoning) + len(reasoning)]  # it never wrote the closing tag
    return text


def _rendered(reply: Message, template: ChatTemplate) -> str:
    """What the template writes for a reply, between its prompt and its end token."""
    whole = RenderedChat(Chain("", ""), [_ASKED, reply], [], template, calls_read=[1]).text
    before = template.apply({"messages": [_ASKED]})
    if opens_reasoning(before) and not whole.startswith(before):
        before = before[: [*REASONING_START.finditer(before)][-1].start()]
    if not whole.startswith(before):
        raise Unreadable(
            "the chat template writes its reasoning or tool calls where no response could have them"
        )
    after = template.around(["user", "assistant"])[-1]
    return "".join(parted(whole[len(before) :].removesuffix(after))[:2]).removesuffix("<|call|>")


def _ids_after(prompt: Prompt, text: str, tokenizer: Any) -> list[int]:
    """Tokenised together, the two may share a token or part the prompt's end anew, which the model never saw."""
    alone, joined = (
        tokens.ids.tolist()
        for tokens in open_ended([prompt, replace(prompt, text=prompt.text + text)], tokenizer)
    )
    if joined[: len(alone)] == alone:
        return list(joined[len(alone) :])
    # Some tokenizers put a space before a text's first word, so the response is tokenised behind another text.
    for lead in ("\n", "\0"):
        first, both = tokenizer([lead, lead + text], add_special_tokens=False, verbose=False)["input_ids"]
        if both[: len(first)] == first:
            return list(both[len(first) :])
    return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
