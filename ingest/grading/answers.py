"""The parts of a response: its reasoning, its answer, and the statement that it marks as final."""

import re
from collections.abc import Iterator
from typing import NamedTuple

_NAMES = "(?:seed:)?(?:think|thinking|thought|reasoning)"
REASONING_START = re.compile(
    rf"<{_NAMES}>|\[THINK\]|◁think▷|<\|begin_of_thought\|>|<\|channel\|>analysis|<\|START_THINKING\|>"
)
REASONING_END = re.compile(
    rf"</{_NAMES}>|\[/THINK\]|◁/think▷|<\|end_of_thought\|>|<\|channel\|>final<\|message\|>|<\|END_THINKING\|>"
)
END_TOKEN = re.compile(
    r"<\|(?:im_end|endoftext|end_of_text|eot_id|eom_id|end|return|end_of_turn|END_OF_TURN_TOKEN)\|>"
    r"|</s>|<eos>|<end_of_turn>|<｜end▁of▁sentence｜>"
)
_NEXT_QUESTION = re.compile(
    r"\n[ \t#*]*(?:Q|Question|Problem|Exercise|User|Human|Instruction)(?: ?\d+)?\**:|\n\[Question\]"
    r"|(?<=[.!])[ ]*(?:Q|Question|Human):|<\|im_start\|>|<\|user\|>|\[INST\]"
)
# A base model gives its letter, and goes on to a further question with choices.
_NEXT_QUIZ = re.compile(r"(?:Answer: ?)?\(?[A-J](?:[.):][^\n]*)?(?=\n\n[^\n]+\n\(?A[.)] [^\n]*\n\(?B[.)] )")
_MARK = re.compile(
    r"(?P<box>\\(?:boxed|fbox)\s*\{(?!\}))|(?P<tag><answer>)|(?<!#)####(?=[^\n]*\s*\Z|[ $-]*[\d,./]+[ \t]*$)"
    r"|(?i:\b(?:answer|(?:correct|right|best) (?:option|choice))\b"
    r"(?: to (?:the|this|your|that) (?:question|problem))?[ *]*(?:(?:is|would be|should be|must be|will be)\b|[:=])"
    r"|\bfinal answer\b[ *]*$)|^A:(?=[^\n]*\s*\Z)",
    re.MULTILINE,
)
_MOST_MARKS = 12
_BETWEEN_BOXES = re.compile(r"[ $\\()]*(?:,|,? ?and|,? ?or)[ $\\()]*(?:\w ?= ?)?")
SENTENCE_END = re.compile(r"(?<=[.!?])(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)\s+|\n")
_GOING_ON = re.compile(
    r"\b(?:wait|but|however|actually|let me|let's|hmm|step \d+|next|then|now)\b", re.IGNORECASE
)
# Just before a mark, these make it an aside.
_ASIDE = re.compile(r"\b(?:(?:if|otherwise)\b[^.\n]*|(?:wrong|incorrect|tempting|common) )\Z", re.IGNORECASE)
_MOST_FINAL_WORDS = 8


class Statement(NamedTuple):
    """What follows a mark such as `\\boxed` or "the answer is"."""

    text: str
    rest: str | None  # what comes after it; None if the text ends before the statement is known to


def reasoning_end(text: str, starts_in_reasoning: bool = False) -> int | None:
    """The character after the reasoning's closing tag: 0 if there is no reasoning, and None if it never closes.

    The opening tag may be missing, since some chat templates write it themselves.
    """
    start = max((tag.end() for tag in REASONING_END.finditer(text)), default=0)
    is_open = REASONING_START.match(text[start:].lstrip()) or (starts_in_reasoning and not start)
    return None if is_open else start


def opens_reasoning(prompt: str) -> bool:
    """Whether a prompt ends in an opening tag, so that its response begins as reasoning."""
    return any(not prompt[tag.end() :].strip() for tag in REASONING_START.finditer(prompt))


def answer_of(response: str, cut_off: bool = False, starts_in_reasoning: bool = False) -> tuple[str, bool]:
    """A response without its reasoning, end tokens and invented questions, and whether it reached its final answer."""
    start = reasoning_end(response, starts_in_reasoning)
    if start is None:
        return "", False
    answer = response[start:].lstrip()
    if letter := _NEXT_QUIZ.match(answer):
        return letter[0], True
    for ending in (END_TOKEN.search(answer), _invented_question(answer)):
        if ending:
            answer, cut_off = answer[: ending.start()], False
    if cut_off:
        last = next(marked_statements(answer), None)
        cut_off = (
            last is None or last.rest is None or bool(_GOING_ON.search(last.rest)) or opens_working(last)
        )
    return answer.strip(), not cut_off


def opens_working(statement: Statement) -> bool:
    """Whether a mark only introduces a solution, as in "Answer: 16 - 7 = 9 are left. Then 9 * 2 = 18"."""
    text, rest = statement.text, statement.rest or ""
    is_list = text == "1." and re.search(r"^2\. ", rest, re.MULTILINE)
    is_sum = re.search(r"^step \d|\d ?[-+*/×x] ?\$?\d.*=", text, re.IGNORECASE)
    return bool(is_list or is_sum) or (len(text.split()) > _MOST_FINAL_WORDS and "\\" not in text)


def _invented_question(answer: str) -> re.Match[str] | None:
    """A question that comes after an answer. One that a response repeats under its opening heading is not invented."""
    for question in _NEXT_QUESTION.finditer(answer):
        before = answer[: question.start()].strip()
        if "\n" in before or not (re.match(r"#+ *[A-Z]", before) or before.endswith(":")):
            return question
    return None


def marked_statements(answer: str) -> Iterator[Statement]:
    """The last few statements that are marked as the answer, from the last to the first."""
    marks = list(_MARK.finditer(answer))[-_MOST_MARKS:]
    # "If she ate none, the answer would be 32" does not overrule an earlier mark.
    marks[1:] = [
        mark for mark in marks[1:] if not _ASIDE.search(answer, max(0, mark.start() - 120), mark.start())
    ]
    while marks:
        mark = marks.pop()
        rest = answer[mark.end() :].lstrip(" :*\n")
        if mark["box"]:
            box = _box(answer[mark.end() :])
            # Boxes that are listed together, as in "\boxed{1} and \boxed{2}", are one statement.
            while marks and marks[-1]["box"]:
                earlier = _box(answer[marks[-1].end() : mark.start()])
                if not _BETWEEN_BOXES.fullmatch(earlier.rest or ""):
                    break
                mark, box = marks.pop(), box._replace(text=f"{earlier.text}, {box.text}")
            yield box
        elif display := re.match(r"(?s)\$\$.*?\$\$|\\\[.*?\\\]", rest):
            yield Statement(display[0], rest[display.end() :])
        elif end := (re.search("</answer>", rest) if mark["tag"] else SENTENCE_END.search(rest)):
            yield Statement(rest[: end.start()].strip(), rest[end.end() :])
        elif rest:
            yield Statement(rest.strip(), None)


def _box(text: str) -> Statement:
    """What precedes the brace that closes a box."""
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return Statement(text[: brace.start()].strip(), text[brace.end() :])
    return Statement(text.strip(), None)
