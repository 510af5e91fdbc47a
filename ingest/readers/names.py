"""The usual names of columns. Each is a list of tiers: an earlier tier wins, and two in one tier clash."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from ingest.options import ReadOptions
from ingest.readers.templates import field_names

Tiers = Sequence[Sequence[str]]

TEXT: Tiers = [["text"], ["statement", "sentence", "claim"], ["prompt", "input", "content", "question"]]
LABEL: Tiers = [
    ["label"],
    ["labels", "is_true", "is_correct", "is_error", "correct", "truth"],
    ["target", "class", "y"],
]
QUESTION: Tiers = [["question", "problem"], ["input", "prompt"], ["text"]]
STEPS: Tiers = [["steps"], ["completions"]]
STEP_LABELS: Tiers = [
    ["step_labels", "mistake_index", "error_index", "first_error", "first_mistake", "first_wrong"],
    ["labels"],
    ["label"],
    ["first_error_step", "first_error_index", "first_wrong_step", "first_mistake_step", "error_step"],
]
MESSAGES: Tiers = [["messages"], ["conversations", "conversation"]]
SYSTEM: Tiers = [["system"], ["system_prompt"], ["system_message"]]
TOOLS: Tiers = [["tools"], ["functions"]]
PROMPT: Tiers = [["prompt", "question", "problem", "query", "instruction", "input"], *MESSAGES, ["text"]]
COMPLETION: Tiers = [["completion"]]
PAIR = ("chosen", "rejected")
CHOICES: Tiers = [
    ["choices"],
    ["options"],
    ["endings"],
    ["answer_choices"],
    ["mc1_targets"],
    ["target_scores"],
]
RIGHT_CHOICE: Tiers = [
    ["label"],
    ["answer_key", "answerkey", "answer_index", "answer_idx"],
    ["answer", "correct_answer", "gold", "target"],
    ["correct", "correct_option", "cop", "labels"],
]
# Words that end the name of a column with an answer in it, such as `model_response`.
ANSWER_WORDS = {
    *("answer", "response", "completion", "output", "reply", "generation", "continuation"),
    *("solution", "prediction", "summary", "hypothesis", "translation", "ending", "assistant"),
    *("generated", "rollout"),
}
# A text that a question or a claim is about.
PASSAGE: Tiers = [
    ["context", "contexts", "ctx"],
    ["passage", "passages", "article", "document", "documents", "paragraph", "story"],
    ["knowledge", "evidence", "premise"],
]
# Words in the name of an answer that is the right one, and so not what a label judges.
REFERENCE_WORDS = {"correct", "right", "gold", "golden", "reference", "best", "true", "expected", "target"}
BEFORE_ANSWER = {"input", "reasoning", "thinking", "scratchpad", "cot", "thought", "thoughts"}
MEDIA = {
    "image",
    "images",
    "image_url",
    "audio",
    "audios",
    "video",
    "videos",
}  # of columns, and of messages' keys
INPUT_IDS: Tiers = [["input_ids"]]
SPANS: Tiers = [["spans"]]
ID: Tiers = [["id"], ["chain_id"]]
GROUP: Tiers = [["group"], ["group_id"]]
FORMAT: Tiers = [["format"]]


def flat(*tiers: Tiers) -> list[str]:
    return [name for each in tiers for tier in each for name in tier]


def normal(name: str) -> str:
    """A column's name in lower case, with underscores between its words."""
    words = unicodedata.normalize("NFKC", name).replace("\ufeff", "").strip().lower()
    return re.sub(r"\s+|(?<=\w)-(?=\w)", "_", words)


def several(given: str | Sequence[str] | None) -> list[str]:
    """The names in an option that takes several, parted by commas or given one by one."""
    items = [given] if isinstance(given, str) else given or []
    return [name.strip() for item in items for name in item.split(",")]


def expected(options: ReadOptions) -> set[str]:
    """Names that mark a line of a file as its header."""
    given = [
        options.text,
        options.label,
        *several(options.label),
        options.steps,
        options.completion,
        options.spans,
    ]
    given += [*several(options.group), *several(options.pair), *several(options.choices)]
    given += field_names(options.template or "")
    usual = flat(TEXT, QUESTION, STEPS, MESSAGES, INPUT_IDS, SPANS, COMPLETION, [PAIR])
    return {"label", *usual, *(normal(name) for name in given if name)}
