"""What every judge has: a name, and verdicts that are cached as they come."""

import json
import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from featurestore.utils.hashing import digest
from featurestore.utils.machine import cache_dir
from featurestore.utils.progress import progress, say
from ingest.judges.rubrics import Case, Rubric


class Verdict(NamedTuple):
    p_yes: float | None
    note: str | None = None  # why there is none
    n_tokens: int = 0  # read and written
    detail: str = ""  # the reply or the error in place of a verdict. It is shown, and never kept

    def probability(self, rubric: Rubric) -> float | None:
        """That of label 1."""
        return self.p_yes if self.p_yes is None or rubric.yes_label else 1 - self.p_yes


_NOTES = {
    "refused": "refused",
    "unparsable": "with a reply that is not yes or no",
    "too_long": "longer than the judge's context",
    "no_reference": "without a reference, which an entailment model needs unless it has a --rubric",
    "failed": "whose request failed, and is tried again by the same command",
}


def lacking_verdicts(verdicts: Sequence[Verdict]) -> str | None:
    """A sentence on the texts that got none, with an example of each kind."""
    counts = Counter(verdict.note for verdict in verdicts if verdict.note)
    shown = {verdict.note: f" ({verdict.detail})" for verdict in verdicts if verdict.detail}
    reasons = ", ".join(f"{count} {_NOTES[note]}{shown.get(note, '')}" for note, count in counts.items())
    return (
        f"The judge gave no verdict on {counts.total()} of {len(verdicts)} texts: {reasons}."
        if counts
        else None
    )


Keep = Callable[[Case, Verdict], None]


class Judge(ABC):
    """Making one loads no weights.

    Attributes:
        identity: Its `model`, with the `weights_id` of a local one or the address of its `server`.
        n_asked: How many cases the model has been asked about, and not the cache.
    """

    identity: dict[str, str]
    n_asked = 0

    def _request(self, case: Case, rubric: Rubric) -> Any:
        """All that decides a verdict beside the judge's identity."""
        return rubric.messages(case)

    @abstractmethod
    def _ask(self, cases: list[Case], rubric: Rubric, keep: Keep, is_known_to_work: bool) -> None:
        """Give `keep` each case's verdict, in any order and from any thread."""

    def verdicts(self, cases: Iterable[Case], rubric: Rubric, ask_again: bool = False) -> dict[Case, Verdict]:
        """Each distinct case's verdict.

        The cache is a file of lines on this machine, each a request's hash and its verdict. It holds no text.
        """
        keys = {case: digest(self._request(case, rubric)) for case in dict.fromkeys(cases)}
        path, lock = cache_dir("judges") / f"{digest(self.identity)}.jsonl", threading.Lock()
        with path.open("a+b", buffering=0) as file:
            cached = {} if ask_again else dict(_entries(path.read_bytes()))
            verdicts = {case: cached[key] for case, key in keys.items() if key in cached}
            missing = [case for case in keys if case not in verdicts]
            if verdicts:
                say(f"The cache has {len(verdicts)} of the {len(keys)} verdicts.")
            if not missing:
                return verdicts
            with progress("Judging", len(missing), "texts") as advance:

                def keep(case: Case, verdict: Verdict) -> None:
                    with lock:
                        verdicts[case] = verdict
                        if verdict.note != "failed":  # which cost nothing, and may not happen again
                            file.write(f"\n{json.dumps([keys[case], *verdict[:3]])}".encode())
                        self.n_asked += 1
                        advance(1)

                self._ask(missing, rubric, keep, bool(verdicts))
        return verdicts


def _entries(data: bytes) -> Iterable[tuple[str, Verdict]]:
    for line in data.splitlines():
        with suppress(ValueError, TypeError):  # a line that a kill cut short
            key, *fields = json.loads(line)
            yield key, Verdict(*fields)
