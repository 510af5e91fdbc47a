"""What any tool's log comes down to, and the choice among its scorers."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from featurestore.errors import InputError, listing
from ingest.readers.table import Ambiguity

TIMESTAMP = re.compile(r"\d{4}-\d\d-\d\dT\d\d-\d\d-\d\d[\d.]*")  # in the name of a log's file


@dataclass
class Exchange:
    """One prompt with one response. Messages and tools are in OpenAI's form."""

    id: str
    prompt: str | list[dict[str, Any]] = ""
    reply: str | dict[str, Any] = ""  # a message, where the prompt is messages
    tools: Sequence[Any] = ()
    n_own_turns: int = 0  # the last of the prompt's assistant turns, which the model wrote
    cut_off: bool = False
    has_failed: bool = False
    score: float | None = None  # 1 is right and 0 is wrong
    target: Any = None
    group: str | None = None  # by default, the question
    fields: Mapping[str, Any] = field(default_factory=dict)  # kept as columns
    fault: str | None = None  # why it is a bad row


@dataclass
class Log:
    form: str  # as in "Read run.eval as …"
    exchanges: list[Exchange]
    title: str = "The log's"
    model: str | None = None  # a hub id or a folder, if it is known as one
    task: str | None = None  # a batch has none, and so no targets or scorers
    scorer: str | None = None  # whose verdicts the scores are
    chat_args: dict[str, Any] | None = None
    stop: list[str] | None = None
    date: str | None = None
    warnings: list[str] = field(default_factory=list)


def choose_scorer(given: Sequence[tuple[str, float | None]], wanted: str | None) -> str | None:
    """Return the one scorer whose values are verdicts, or None if the log has no scorer.

    Args:
        given: Every score with its scorer, and None for one that is no number. A name's parts are joined by commas.
        wanted: A name, or a part that only one name has.
    """
    names = scores = list(dict(given))
    unusable = {name for name, value in given if value is None or not 0 <= value <= 1}
    usable = [name for name in scores if name not in unusable]
    if wanted:
        names = [wanted] if wanted in scores else [name for name in scores if wanted in name.split(",")]
        if not names:
            raise InputError(f"The log has no scorer {wanted!r}. It has: {listing(scores) or 'none'}.")
    verdicts = [name for name in names if name in usable]
    if len(verdicts) > 1:
        raise Ambiguity(
            "The log has several scorers or filters, whose verdicts may differ.",
            *({"scorer": name} for name in verdicts),
        )
    if names and not verdicts:
        others = f", or choose {listing(usable)} with --scorer" if usable else ""
        raise InputError(
            f"The scores of {listing(names)} do not run from 0 for wrong to 1 for right. Name a grader with --grade, "
            f"pass --grade none and label the dataset later{others}."
        )
    return verdicts[0] if verdicts else None


def model_names(names: Iterable[Any]) -> str | None:
    return " and ".join(sorted({str(name) for name in names if name})) or None
