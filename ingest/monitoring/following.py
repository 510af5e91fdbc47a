"""A chain's score while the model writes it, from the states that writing computes anyway."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from featurestore.errors import InputError
from ingest.layouts.chains import Chain
from ingest.monitoring.continuation import Continuation, Holdback, Piece
from ingest.monitoring.openings import Opening
from ingest.monitoring.reading import Reading
from ingest.monitoring.records import check_finite, scored_chain
from ingest.monitoring.results import Scored
from ingest.prompts.plan import remarks_on
from ingest.prompts.read_points import ReadPoint
from ingest.prompts.tokens import decode

_libraries = cache(ThreadpoolController)


def _one_thread() -> Any:
    """NumPy's threads spin for a tenth of a second after a product, on the cores that the model's next pass needs."""
    return _libraries().limit(limits=1, user_api="blas")


@dataclass(frozen=True)
class Event:
    """A token just written. `score` is the chain's, had it ended there, and None while the probe has read nothing.

    `flagged` says that the score has passed the live threshold, there or at any earlier token, the prompt's included.
    It is None if there is no threshold for the `read` or `roles` that were asked for.
    """

    token: str
    token_id: int
    score: float | None
    flagged: bool | None


class Follower:
    """Is told each token when it is chosen, and hears its state one pass later.

    A token gets its event once it has a state and is known to be part of the response.
    """

    def __init__(
        self,
        opening: Opening,
        reading: Reading,
        chain_id: str = "1",
        padding: Collection[int] = (),
        stop_on_flag: bool = False,
    ) -> None:
        self.reading, self._stop_on_flag, self._running = reading, stop_on_flag, reading.probe.running()
        self.text = Continuation(opening, reading, Chain(chain_id, chain_id))
        self._holdback, self._waiting = Holdback(opening, reading, padding), deque[Piece]()
        prompt = self.text.located()
        self.threshold = _live_threshold(opening, reading, len(prompt.points))
        if stop_on_flag:
            require_threshold(reading)
        self.warnings = reading.warnings() + remarks_on([prompt])
        if opening.unit == "none" or (reading.kind == "chats" and not reading.reads("assistant")):
            self.warnings.append(
                "The probe reads only the prompt, so the response does not change its score."
            )
        self.prompt_tokens, self.prompt_flagged = len(opening.tokens.ids), False
        self.events: list[Event] = []
        self.score: float | None = None
        self.highest: float | None = None
        self.finished: Scored | None = None
        self._states: list[Any] = []  # of each token; for `--read mean`, summed up to it
        self._n_settled, self._settled_score = 0, self.score

    @property
    def flagged(self) -> bool | None:
        return None if self.threshold is None else self.highest is not None and self.highest > self.threshold

    @property
    def n_final(self) -> int:
        """How many events can no longer change. The last is tested again if the response turns out to end there."""
        return len(self.events) if self.finished or self._waiting else max(0, len(self.events) - 1)

    @property
    def n_heard(self) -> int:
        return len(self._states)

    def hear(self, position: int, states: Any) -> None:
        """Take the (tokens, width) tensor of states from `position` on. Those heard before are passed over."""
        for state in states[self.n_heard - position :].float().cpu().numpy():
            is_summed = self.reading.rule == "mean"
            self._states.append(
                state.astype(np.float64) + sum(self._states[-1:]) if is_summed else state.copy()
            )

    def begin(self, reply_so_far: Collection[int] = ()) -> None:
        """Score the prompt, once it is heard. Its last tokens may already be the beginning of the reply."""
        self.prompt_tokens += len(reply_so_far)
        for piece in [piece for token in reply_so_far for piece in self._holdback.add(token)]:
            self.text.append(*piece)
        self._update()
        self.prompt_flagged = bool(self.flagged)

    def write(self, token: int) -> None:
        """Take the token that was just chosen."""
        self._waiting += self._holdback.add(token)
        self._advance()
        if self._holdback.is_stopped and not self._waiting:
            self.end()

    def end(self) -> None:
        self._waiting += self._holdback.rest()
        self._advance()
        if not self.finished:
            self._finish()

    def scored(self) -> Scored:
        if self.finished:
            return self.finished
        located = self.text.located()
        points = self._kept(located.points) if self._states else []
        with _one_thread():
            chain = scored_chain(located._replace(points=points), self._rows(points), self.reading)
        return Scored.of(self.reading, [chain], self.warnings)

    def _advance(self) -> None:
        while self._waiting and not self.finished and len(self.text.tokens.ids) < self.n_heard:
            token, piece = self._waiting.popleft()
            self.text.append(token, piece)
            self._update()
            if len(self.text.tokens.ids) > self.prompt_tokens:
                self.events.append(Event(piece, token, self.score, self.flagged))
            if self._stop_on_flag and self.flagged:
                self._finish()

    def _finish(self) -> None:
        self._update(is_over=True)
        if self.events:
            self.events[-1] = replace(self.events[-1], score=self.score, flagged=self.flagged)
        self.finished, self._states = self.scored(), []
        notes = self.reading.warnings(len(self.finished.chains[0].reads))
        self.warnings += [note for note in notes if note not in self.warnings]

    def _kept(self, points: list[ReadPoint]) -> list[ReadPoint]:
        choice, tokenizer, ids = self.reading.probe.token_choice, self.reading.tokenizer, self.text.tokens.ids
        return [
            point
            for point in points
            if not choice.where
            or choice.keeps({**point._asdict(), "token": decode(tokenizer, int(ids[point.token_index]))})
        ]

    def _rows(self, points: list[ReadPoint]) -> Any:
        states, bounds = self._states, [(point.token_start, point.token_index) for point in points]
        if self.reading.rule == "mean":
            rows = np.array([(states[b] - (states[a - 1] if a else 0)) / (b - a + 1) for a, b in bounds])
        else:
            rows = np.array([states[index] for _, index in bounds])
        check_finite(rows)
        return rows

    def _update(self, is_over: bool = False) -> None:
        """Only settled read points are tested, since the threshold was set on such."""
        points = self.text.located(self._n_settled).points
        settled = points if is_over else list(takewhile(self.text.is_settled, points))
        self._n_settled += len(settled)
        with _one_thread():
            if kept := self._kept(settled):
                scores = self._running.push(self._rows(kept)).tolist()
                self._settled_score = scores[-1]
                self.highest = max(scores if self.highest is None else [self.highest, *scores])
            self.score = self._settled_score
            if kept := self._kept(points[len(settled) :]):
                self.score = float(copy.copy(self._running).push(self._rows(kept))[-1])


def require_threshold(reading: Reading) -> None:
    if reading.changes:
        raise InputError(
            f"The probe was fitted with {' and '.join(reading.changes)}, and has no threshold for this reading, so "
            "nothing can stop on a flag. Leave out --read and --roles, or fit a probe on text that is read so."
        )


def _live_threshold(opening: Opening, reading: Reading, n_in_prompt: int) -> float | None:
    """The usual threshold holds only for a chain that is tested once."""
    if opening.unit == "response":
        is_repeated = len(reading.positions) > 1 or "response_middle" in reading.positions
    else:
        is_more = opening.unit != "none" and opening.open_from == len(opening.prompt.text)
        is_repeated = reading.rule == "every" or opening.unit == "line" or n_in_prompt + is_more > 1
    return None if reading.changes else reading.probe.threshold_for(is_repeated)
