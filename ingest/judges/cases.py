"""What a judge is shown of each row of a stored dataset."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal

from featurestore.catalog.snapshot import Snapshot
from featurestore.storage.datasets import Dataset
from ingest.readers import templates

_ONE_ROW_A_SPAN = ("span", "step-end", "mean")


@dataclass(frozen=True)
class Case:
    """One text to judge. Rows with equal cases share a verdict."""

    subject: Literal["response", "text"]
    text: str
    context: str = ""  # a response's question, or what comes before a step, a turn or a span
    references: tuple[str, ...] = ()

    def fields(self) -> dict[str, Any]:
        """Its parts, by the names under which a judge sees them."""
        before = "question" if self.subject == "response" else "preceding_text"
        parts = {before: self.context, "right_answers": list(self.references), self.subject: self.text}
        return {name: value for name, value in parts.items() if value}


def cases_of(snapshot: Snapshot, dataset: Dataset, with_references: bool) -> list[Case | None]:
    """Each row's case, or None where it has no text to judge.

    All rows of a response or a statement have one case. A step, a turn or a span is shown with nothing that follows it.
    """
    settings, rows = dataset.states.prompt, snapshot.examples(dataset).to_pylist()
    chains = {chain["chain_id"]: chain for chain in snapshot.chains(dataset).to_pylist()}
    # What a template takes from other columns, such as a passage, is only in the prompt.
    needs_prompt = bool(set(templates.field_names(settings.get("template") or "")) - {"text"})
    is_whole = settings.get("kind") in (None, "statements", "responses") or settings["read"] == "last"
    with_steps = {row["chain_id"] for row in rows if row["step"] is not None}
    units: dict[tuple[str, int | None], list[int]] = defaultdict(list)
    for at, row in enumerate(rows):
        part = None if is_whole else at if settings["read"] in _ONE_ROW_A_SPAN else row["step"]
        units[row["chain_id"], part].append(at)
    cases: list[Case | None] = [None] * len(rows)
    for (chain_id, part), places in units.items():
        chain, members = chains[chain_id], [rows[at] for at in places]
        if settings.get("kind") == "responses":
            case = _response(chain, members[0], needs_prompt, with_references)
        elif part is not None:
            start, end = min(row["char_start"] for row in members), max(row["char_end"] for row in members)
            case = Case("text", chain["prompt"][start:end], chain["prompt"][:start])
        elif is_whole or chain_id not in with_steps:
            case = Case("text", chain["prompt" if needs_prompt else "text"] or "")
        else:  # tokens between steps
            continue
        for at in places:
            cases[at] = case if case.text.strip() else None
    return cases


def _response(
    chain: dict[str, Any], first_row: dict[str, Any], needs_prompt: bool, with_references: bool
) -> Case:
    """A chain's first row is the last token of its prompt."""
    extra = json.loads(first_row["extra"])
    response, references = extra["response_text"].strip(), extra.get("reference") if with_references else None
    question = (
        chain["prompt"][: first_row["char_end"]] if needs_prompt else chain["text"].removesuffix(response)
    )
    references = [references] if isinstance(references, str) else references or []
    return Case("response", extra.get("answer_text", response), question.strip(), tuple(references))
