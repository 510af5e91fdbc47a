"""A chain of any layout, put into that of the probe's training rows."""

from __future__ import annotations

import re
from dataclasses import replace

from ingest.layouts.chains import Chain, Span
from ingest.layouts.messages import usual_role
from ingest.layouts.responses import Question, Response
from ingest.monitoring.reading import STEP_KINDS, Reading
from ingest.prompts.margins import evened, parted
from ingest.prompts.settings import Unreadable

_LINE = re.compile(r"\S(.*\S)?")
_NOT_PLAIN = (
    "it is a conversation, and the probe was fitted on plain text. Give the text alone, or fit a probe on data that "
    "was ingested with --chat"
)


def as_trained(chain: Chain, layout: str, reading: Reading) -> Chain:
    """`layout` is the kind of its source, or `text` for a plain text."""
    kind = reading.kind
    if chain.messages and not reading.settings.chat:
        raise Unreadable(_NOT_PLAIN)
    if isinstance(chain, Question):
        return replace(chain, positions=reading.positions)
    if chain.messages:
        if kind in ("chats", "completions") and _takes_messages(reading):
            is_whole = kind == "chats" or layout == kind
            return chain if is_whole else replace(chain, reply_start=len(chain.messages) - 1)
        return _with_reply(*question_of(chain, reading), reading)
    if layout == kind or (layout in STEP_KINDS and kind in STEP_KINDS):
        return chain
    if not chain.fields:
        reading.around_text()
    if kind == "statements":
        return replace(chain, spans=(), reply_start=None)
    if chain.reply_start:
        question, reply = chain.text[: chain.reply_start], chain.text[chain.reply_start :]
        return _with_reply(replace(chain, text=question.strip()), reply, reading)
    if layout != "text" and kind != "spans" and not reading.reads("user"):
        option = "--steps" if kind == "steps" else "--completion"
        raise Unreadable(
            f"the probe reads what follows a question. Name the column that has it with {option}"
        )
    return _from_text(chain, reading)


def question_of(chain: Chain, reading: Reading) -> tuple[Chain, str]:
    """A conversation without its last reply, and that reply. The rest is a text if the probe's questions were."""
    if not reading.settings.chat:
        raise Unreadable(_NOT_PLAIN)
    messages, reply = list(chain.messages or ()), ""
    if len(messages) > 1 and usual_role(messages[-1]["role"]) == "assistant":
        last = messages.pop()
        if parts := [key for key in last if last[key] and ("reasoning" in key or key == "tool_calls")]:
            raise Unreadable(
                f"the probe reads a reply's text, and this has {parts[0]}. Put it into the content"
            )
        reply = last["content"]
    if _takes_messages(reading):
        return replace(chain, messages=messages), reply
    system = messages.pop(0)["content"] if usual_role(messages[0]["role"]) == "system" else chain.system
    if [usual_role(message["role"]) for message in messages] != ["user"]:
        raise Unreadable("the probe was fitted on one user's turn in each text. Give it no earlier turns")
    text = messages[0]["content"].removesuffix(reading.settings.instruction or "")
    before, after = reading.around_text()
    if text.startswith(before.lstrip()) and text.rstrip().endswith(after.rstrip()):
        text = text.removeprefix(before.lstrip()).rstrip().removesuffix(after.rstrip())
    return replace(chain, text=text, messages=None, system=system, spans=(), reply_start=None), reply


def line_spans(text: str, start: int) -> list[Span]:
    """One step for each line from `start` on."""
    return numbered([line.span() for line in _LINE.finditer(text, start)])


def numbered(bounds: list[tuple[int, int]]) -> list[Span]:
    return [
        Span(*bound, step=step, position="final" if step == len(bounds) else "intermediate")
        for step, bound in enumerate(bounds, start=1)
    ]


def with_preamble(text: str, preamble: str | None) -> str:
    return f"{preamble}\n{text}" if preamble and text.partition("\n")[0].strip() != preamble else text


def _takes_messages(reading: Reading) -> bool:
    return reading.kind in ("chats", "completions", "responses") and not reading.settings.template


def _from_text(chain: Chain, reading: Reading) -> Chain:
    """The first line is the question, if the probe's texts had one and it reads what follows."""
    text = with_preamble(parted(chain.text)[1], reading.settings.preamble)
    question, _, reply = text.partition("\n")
    if reading.kind == "chats" and not (reply and reading.reads("assistant")):
        role = next(
            filter(reading.reads, ("user", "system", "tool")), "user" if reading.rule == "last" else None
        )
        if role:
            return replace(chain, spans=(), messages=[{"role": role, "content": text}])
    if not (reading.has_question or (reading.kind == "completions" and reply)):
        question, reply = "", text
    return _with_reply(replace(chain, text=question.strip()), reply.lstrip(), reading)


def _with_reply(question: Chain, reply: str, reading: Reading) -> Chain:
    kind, text = reading.kind, question.text
    if kind == "responses":
        question = question if question.messages else evened(question, reading.settings.margins)
        given = {name: getattr(question, name) for name in ("text", "messages", "system", "tools", "origin")}
        return Question(
            question.id, question.group, **given, response=Response(reply), positions=reading.positions
        )
    if kind == "statements":
        if reply:
            raise Unreadable(
                "the probe was fitted on the user's turn alone. Leave the reply out, or add --roles"
            )
        return question
    if not reply.strip():
        raise Unreadable(
            "the probe reads what follows a question. Put that on the first line, and the rest below it"
        )
    if kind == "chats":
        turns = [{"role": "user", "content": text}, {"role": "assistant", "content": reply}]
        return replace(question, spans=(), reply_start=None, messages=turns)
    if kind == "completions":
        # Without a line break in the training texts, a space stood between prompt and completion.
        lead = text and text + ("\n" if reading.probe.training["has_line_breaks"] else " ")
        return replace(question, text=lead + reply, spans=(), reply_start=len(lead))
    lead = text and text + "\n"
    text = lead + "\n".join(line.rstrip() for line in parted(reply)[1].split("\n"))
    return replace(question, text=text, spans=line_spans(text, len(lead)), reply_start=len(lead) or None)
