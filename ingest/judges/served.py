"""A judge behind an OpenAI-compatible server."""

import math
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from featurestore.errors import InputError
from ingest.grading.answers import REASONING_END
from ingest.judges.base import Judge, Keep, Verdict
from ingest.judges.rubrics import Case, Rubric, verdict_in
from ingest.models.remote import ChatServer, RejectedError, RequestFailedError

_MOST_TOKENS = 2048  # room for a model that reasons
_SETTINGS: list[dict[str, Any]] = [
    {"temperature": 0, "max_tokens": _MOST_TOKENS, "logprobs": True, "top_logprobs": 20},
    {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    {"temperature": 0, "max_tokens": _MOST_TOKENS},
    {},
]
_TRIED = 5  # cases, before a server that takes none is given up
_SHOWN_CHARACTERS = 80


class ServedJudge(Judge):
    """Servers differ in what they reject, so ever plainer requests are tried, and the first form taken is kept."""

    def __init__(self, url: str, model: str | None, concurrency: int) -> None:
        self._server, self._concurrency = ChatServer(url, model), concurrency
        self.identity = {"model": self._server.model, "server": self._server.url}
        self._forms = [(with_system, settings) for with_system in (True, False) for settings in _SETTINGS]

    def _ask(self, cases: list[Case], rubric: Rubric, keep: Keep, is_known_to_work: bool) -> None:
        # The shortest go first, so that a form is not rejected for a text's length.
        waiting, n_tried = sorted(cases, key=lambda case: len(case.context) + len(case.text)), 0
        while waiting and len(self._forms) > 1 and n_tried < _TRIED:
            keep(case := waiting.pop(0), verdict := self._verdict(case, rubric))
            is_known_to_work, n_tried = is_known_to_work or verdict.note != "failed", n_tried + 1
        if n_tried and not is_known_to_work:
            raise InputError(
                f"{self._server.url} takes none of the requests: {verdict.detail} Check the address, which often "
                "ends in /v1, and --judge-model."
            )
        # A reply is kept by its own thread, so what was paid for is cached whatever ends the run.
        with ThreadPoolExecutor(self._concurrency) as pool:
            try:
                for future in as_completed(
                    [
                        pool.submit(lambda case: keep(case, self._verdict(case, rubric)), case)
                        for case in waiting
                    ]
                ):
                    future.result()
            except BaseException:
                self._server.stop()
                pool.shutdown(cancel_futures=True)
                raise

    def _verdict(self, case: Case, rubric: Rubric) -> Verdict:
        for with_system, settings in self._forms:
            try:
                reply = self._server.complete(rubric.messages(case, with_system), settings)
            except RejectedError as error:
                failure = str(error)
                continue
            except RequestFailedError as error:
                return Verdict(None, "failed", detail=str(error))
            if reply is None:
                return Verdict(None, "refused")
            self._forms = [(with_system, settings)]
            is_still_reasoning = reply.is_cut_off and REASONING_END.search(reply.text)
            word = (
                "refused"
                if reply.is_refusal
                else "unparsable"
                if is_still_reasoning
                else verdict_in(reply.text, case)
            )
            if word not in ("yes", "no"):
                return Verdict(None, word, reply.n_tokens, repr(reply.text[:_SHOWN_CHARACTERS]))
            return Verdict(_p_yes(word, reply.tokens), None, reply.n_tokens)
        return Verdict(None, "failed", detail=failure)


def _p_yes(word: str, tokens: list[tuple[str, dict[str, float]]]) -> float:
    """P(yes) / (P(yes) + P(no)) at the verdict's token, over their spellings. Without log-probabilities, 1 or 0."""
    written = "".join(token for token, _ in tokens)
    start, position = max((tag.end() for tag in REASONING_END.finditer(written)), default=0), 0
    for token, rivals in tokens:
        position += len(token)
        if position > start and token.strip().lower() == word:
            yes, no = (
                sum(math.exp(logprob) for text, logprob in rivals.items() if text.strip().lower() == wanted)
                for wanted in ("yes", "no")
            )
            return yes / (yes + no) if yes + no > 0 else float(word == "yes")
    return float(word == "yes")
