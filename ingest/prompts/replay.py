"""A log's response as the model wrote it: its reasoning and tool calls as text again, and its tokens."""

from dataclasses import replace
from typing import Any

from ingest.grading.answers import REASONING_START, opens_reasoning
from ingest.layouts.chains import Chain, Logged, Response
from ingest.layouts.messages import REASONING_PARTS, Message
from ingest.prompts.chats.conversation import RenderedChat
from ingest.prompts.chats.template import ChatTemplate
from ingest.prompts.margins import parted
from ingest.prompts.responses import open_ended, question_prompt
from ingest.prompts.settings import Prompt, PromptSettings, Unreadable

_ASKED = {"role": "user", "content": "?"}
_MARK = "5d02b8"  # text that no template has of its own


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
    after = template.attempt({"messages": [_ASKED, {"role": "assistant", "content": _MARK}]}).partition(
        _MARK
    )[2]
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
