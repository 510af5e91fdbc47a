"""How questions are asked where the user does not say."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ingest.grading.answers import REASONING_END
from ingest.layouts.chains import Question
from ingest.options import GenerateOptions
from ingest.prompts.settings import PromptSettings
from ingest.readers import templates

_MOST_TOKENS, _MOST_THINKING_TOKENS = 1024, 8192
_SURVEYED = 20  # questions
_CHAT_MARKUP = re.compile(
    r"<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|\[INST\]|<\|user\|>|<｜User｜>"
)
_ASKS_FOR_A_FORM = re.compile(
    r"\\boxed|####|final answer|\b(?:answer|respond|reply) (?:only )?with\b", re.IGNORECASE
)
_HEADING = re.compile(r"^(?:#+ )?[A-Z][A-Za-z ]{0,20}:", re.MULTILINE)  # such as "Q:"


@dataclass(frozen=True)
class Defaults:
    """A dataset records them, so that its responses are found again whatever the grader, and in any later release.

    The values here are those of a dataset that has no such record.
    """

    chat: bool = False
    instruction: str | None = None
    stop: list[str] | None = None
    max_new_tokens: int = 64
    sampling: dict[str, Any] = field(default_factory=dict)
    reads_reasoning_end: bool = False

    def applied(self, settings: PromptSettings, asked: GenerateOptions) -> PromptSettings:
        chat, stop = self.chat if asked.chat is None else asked.chat, asked.stop or self.stop
        return replace(settings, chat=chat, instruction=self.instruction, stop=sorted(stop) if stop else None)


def choose_defaults(
    asked: GenerateOptions,
    questions: Sequence[Question],
    instruction: str | None,
    tokenizer: Any,
    sampling: dict[str, Any],
) -> Defaults:
    """Today's defaults. `instruction` is the grader's, and `sampling` the model's."""
    some, template = questions[:_SURVEYED], str(tokenizer.chat_template or "")
    is_rendered = any(_CHAT_MARKUP.search(question.text) for question in some)
    chat = asked.chat
    if chat is None:
        chat = bool(
            asked.chat_args or asked.chat_date or (template and not asked.template and not is_rendered)
        )
    chat = chat or any(question.messages for question in some)
    if asked.response:  # whatever else the model was told is not known
        return Defaults(chat, reads_reasoning_end=True)
    n_with_form = sum(bool(_ASKS_FOR_A_FORM.search(f"{q.system}{q.text}")) or _has_cue(q.text) for q in some)
    if asked.template or is_rendered or n_with_form > len(some) / 2:
        instruction = None
    elif instruction:
        instruction = f"\n\n{instruction}" if chat else f"\n{instruction}\nSolution:"
    may_think = (
        chat and bool(REASONING_END.search(template)) and (asked.chat_args or {}).get("enable_thinking", True)
    )
    stop = None if chat or is_rendered else _starts_of_another_example(asked.template, some)
    return Defaults(
        chat, instruction, stop, _MOST_THINKING_TOKENS if may_think else _MOST_TOKENS, sampling, True
    )


def _has_cue(text: str) -> bool:
    """Whether a question is a whole prompt, which ends in a heading such as "Answer:"."""
    return bool(_HEADING.fullmatch(text.rstrip().rpartition("\n")[2])) and "\n" in text.rstrip()


def _starts_of_another_example(template: str | None, questions: Sequence[Question]) -> list[str]:
    """The stop strings that end a base model's response where it would go on to a further example."""
    starts = {"Q:", "Question:"}
    if template:
        filled = [templates.fill(template, "\0", dict.fromkeys(templates.field_names(template), "\0"))[0]]
    else:
        filled = [question.text for question in questions]
    starts |= set.intersection(*map(_opening_headings, filled))
    stops = {line_break + start for start in starts for line_break in ("\n", "\n\n")}
    # Examples with no headings, such as "Rome -> Italy", end at the break before the last.
    if template and (last := re.search(r"(\n+)([^\n\0]*)\0[^\0]*\0?([^\0]*)\Z", filled[0])):
        examples, cue = filled[0][: last.start()], filled[0].rpartition("\0")[2].strip()
        if cue and cue in examples and not _HEADING.match(last[2]):
            stops.add(last[1] + last[2].rstrip())
    return sorted(stops)


def _opening_headings(prompt: str) -> set[str]:
    """The headings that come before an example's answer, whose own heading is the prompt's last."""
    headings = _HEADING.findall(prompt)
    if not _HEADING.match(prompt.rstrip().rpartition("\n")[2]):
        return set()
    *earlier, cue = headings
    if cue not in earlier:
        return set(earlier)
    return set(earlier[: earlier.index(cue)]) & set(earlier[len(earlier) - earlier[::-1].index(cue) :])
