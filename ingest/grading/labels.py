"""Labelling each response, and showing the user what came of it."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from featurestore.errors import listing
from featurestore.utils.display import visible
from ingest.grading import answers
from ingest.grading.attempt import Attempt
from ingest.grading.graders import Grader
from ingest.layouts.chains import Logged, Question, Response

# Each outcome in words. All but the first two leave a response without a label, and are its `grade_note`.
OUTCOMES = {
    "right": "right",
    "wrong": "wrong",
    "cut_off": "cut off",
    "empty": "empty",
    "undecided": "undecided",
    "no_reference": "with no reference",
    "partly_right": "partly right",
    "error": "failed",
}
OF_LOGS = ("partly_right", "error")  # which no grader gives
_REMEDIES = {
    "cut_off": "Raise --max-new-tokens to let them finish",
    "empty": "Check --template and --stop",
    "no_reference": "`ingest judge {name} --judge MODEL_OR_URL` or `featurestore relabel` can label them",
    "undecided": "`ingest judge {name} --judge MODEL_OR_URL --undecided` has a model label them",
}
_SHOWN, _SHOWN_CHARACTERS = 3, 90


def grade(questions: Sequence[Question], grader: Grader, starts_in_reasoning: bool) -> list[dict[str, Any]]:
    """Set each question's label, and return the fields to store with it."""
    responses = [question.response or Response("") for question in questions]
    # Where a template that we do not see wrote the opening tag, the other responses show it.
    n_unopened = sum(
        bool(answers.reasoning_end(r.text)) and not answers.REASONING_START.search(r.text) for r in responses
    )
    fields = []
    for question, response in zip(questions, responses, strict=True):
        is_opened = starts_in_reasoning or n_unopened > (0 if response.cut_off else len(responses) / 2)
        answer, is_final = answers.answer_of(response.text, response.cut_off, is_opened)
        references, verdict, note = list(question.references), None, None
        if isinstance(question, Logged) and question.outcome:
            verdict = {"right": True, "wrong": False}.get(question.outcome)
            note = question.outcome if verdict is None else None
        elif not is_final:
            note = "cut_off"
        elif not answer:
            note = "empty"
        elif grader.needs_references and not references:
            note = "no_reference"
        elif grader.judge:
            verdict = grader.judge(Attempt(answer, references, question.choices, question.stem))
            note = "undecided" if verdict is None else None
        question.label = None if verdict is None else int(not verdict)
        fields.append(
            {
                "response_text": response.text,
                "answer_text": answer,
                "reference": references[0] if len(references) == 1 else references or None,
                "cut_off": response.cut_off,
                "grade_note": note,
            }
        )
    return fields


def by_outcome(questions: Sequence[Question]) -> dict[str, list[Question]]:
    """The graded questions, each under at most one outcome."""
    groups: dict[str, list[Question]] = {outcome: [] for outcome in OUTCOMES}
    for question in questions:
        outcome = (question.extra or {})["grade_note"] or {0: "right", 1: "wrong", None: None}[question.label]
        if outcome:
            groups[outcome].append(question)
    return groups


def summary(counts: Mapping[str, int]) -> str:
    reasons = [f"{counts[name]} {words}" for name, words in list(OUTCOMES.items())[2:] if counts.get(name)]
    n_unlabelled = sum(counts.values()) - counts["right"] - counts["wrong"]
    text = f"Responses: {counts['right']} right, {counts['wrong']} wrong, {n_unlabelled} unlabelled"
    return f"{text} ({', '.join(reasons)})." if reasons else f"{text}."


def examples(groups: Mapping[str, Sequence[Question]], name: str) -> str:
    """A few of each outcome: the references, and the end of what was graded."""
    lines = []
    for outcome, members in groups.items():
        if members:
            remedy = f" {_REMEDIES[outcome].format(name=shlex.quote(name))}." if outcome in _REMEDIES else ""
            if outcome == "cut_off" and isinstance(members[0], Logged):
                remedy = " The run that was logged needed a higher token limit."
            lines.append(f"{OUTCOMES[outcome].capitalize()}: {len(members)}.{remedy}")
        for question in members[:: max(1, len(members) // _SHOWN)][:_SHOWN]:
            fields = question.extra or {}
            text = fields["answer_text"] or fields["response_text"]
            text = text if len(text) <= _SHOWN_CHARACTERS else "…" + text[-_SHOWN_CHARACTERS:]
            lines.append(f"  {reference_line(question.id, question.references)}; answered {text!r}")
    return "\n".join(lines)


def reference_line(chain_id: str, references: Sequence[str]) -> str:
    return f"chain {visible(chain_id)}: {listing((f'{text!r:.60}' for text in references), 4)}"
