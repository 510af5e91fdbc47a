"""Labelling each response, and counting those that a user should know of."""

from __future__ import annotations

from collections.abc import Sequence

from featurestore.errors import listing
from ingest.grading.graders import Grader
from ingest.layouts.chains import Source
from ingest.layouts.own_fields import moved_aside, warning
from ingest.layouts.responses import Question, Response

OUTCOMES = ("right", "wrong", "cut_off", "empty", "ungradable")
_SHOWN = 3


def grade(source: Source, questions: Sequence[Question], grader: Grader) -> dict[str, int]:
    """Set the labels and fields. Returns how many had each outcome; a response that is cut off may have two."""
    found: dict[str, list[Question]] = {outcome: [] for outcome in OUTCOMES}
    moved: dict[str, str] = {}
    for question in questions:
        response, references = question.response or Response(""), question.references
        verdict, outcomes = None, ["cut_off"] * response.cut_off
        if not response.text.strip():
            outcomes.append("empty")
        elif grader.judge and not (response.cut_off and grader.needs_ending):
            if references or not grader.needs_references:
                verdict = grader.judge(response.text, references, question.choices)
            outcomes.append({True: "right", False: "wrong", None: "ungradable"}[verdict])
        for outcome in outcomes:
            found[outcome].append(question)
        question.label = None if verdict is None else int(not verdict)
        fields = {
            "response_text": response.text,
            "reference": references[0] if len(references) == 1 else list(references) or None,
            "cut_off": response.cut_off,
        }
        question.extra = moved_aside(question.extra or {}, fields, moved) | fields
    counts = {outcome: len(members) for outcome, members in found.items()}
    told = ", ".join(f"{count} {outcome.replace('_', ' ')}" for outcome, count in counts.items())
    source.notes.append(f"Of {len(questions)} responses: {told}.")
    source.warnings += warning(moved) + _warnings(found, len(questions), grader)
    return counts


def _warnings(found: dict[str, list[Question]], total: int, grader: Grader) -> list[str]:
    fate = "left unlabelled" if grader.needs_ending or not grader.judge else "graded as they stand"
    endings = {
        "cut_off": f"were cut off at the limit of tokens, and are {fate}. Raise --max-new-tokens, or add --stop",
        "empty": "are empty, and are left unlabelled. Check --template and --stop, or add --chat",
        "ungradable": "cannot be graded, for lack of a clear answer or of a reference, and are left unlabelled",
    }
    return [
        f"{len(members)} of {total} responses {ending}. For example: "
        + listing(f"chain {item.id} ({_end_of(item)!r})" for item in members[:_SHOWN])
        + "."
        for outcome, ending in endings.items()
        if (members := found[outcome])
    ]


def _end_of(question: Question) -> str:
    text = question.response.text if question.response else ""
    return text if len(text) <= 40 else "…" + text[-40:]
