"""The usual names of columns. Each is a list of tiers: an earlier tier wins, and two in one tier clash."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence

from ingest.options import ReadOptions
from ingest.templates import field_names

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
]
MESSAGES: Tiers = [["messages"], ["conversations", "conversation"]]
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


def expected(options: ReadOptions) -> set[str]:
    """Names that mark a line of a file as its header."""
    given = [options.text, options.label, options.group, options.steps, *field_names(options.template or "")]
    usual = flat(TEXT, QUESTION, STEPS, MESSAGES, INPUT_IDS, SPANS)
    return {"label", *usual, *(normal(name) for name in given if name)}
