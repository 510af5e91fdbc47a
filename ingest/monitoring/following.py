"""A chain's score while the model writes it, from the states that writing computes anyway."""

from __future__ import annotations

import copy
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

from featurestore.probes.saved import flagging
from ingest.monitoring.continuation import Continuation
from ingest.monitoring.openings import Opening
from ingest.monitoring.places import Place, check_finite, scored_chain
from ingest.monitoring.reading import Reading
from ingest.scored import Scored

_libraries = cache(ThreadpoolController)


def _one_thread() -> Any:
    """NumPy's threads spin for a tenth of a second after a product, on the cores that the model's next pass needs."""
    return _libraries().limit(limits=1, user_api="blas")


@dataclass(frozen=True)
class Event:
    """A token just written. `score` is the chain's, had it ended there, and None while the probe has read nothing.

    `flagged` says that the score has passed the live threshold, there or at any earlier token, the prompt's included.
    """

    token: str
    token_id: int
    score: float | None
    flagged: bool


class Follower:
    """Takes a chain's tokens and their states. A token costs the same, however many came before it."""

    def __init__(
        self, opening: Opening, reading: Reading, chain_id: str = "1", padding: Collection[int] = ()
    ) -> None:
        probe, self._reading, self._id = reading.probe, reading, chain_id
        self.probe, self.text, self._running = probe, Continuation(opening, reading, padding), probe.running()
        self.threshold = flagging(probe).threshold if probe.live_threshold is None else probe.live_threshold
        self.warnings = reading.warnings(opening.has_messages) + _live_warnings(opening, reading)
        self.prompt_tokens, self.prompt_flagged = len(self.text.ids), False
        self.events: list[Event] = []
        self.score: float | None = None
        self.highest: float | None = None
        self.finished: Scored | None = None
        self._states: list[Any] = []  # of each token; for `--read mean`, summed up to it
        self._n_settled = 0
        self._settled: float | None = None

    @property
    def flagged(self) -> bool:
        return self.highest is not None and self.highest > self.threshold

    def begin(self, states: Any, reply_so_far: Collection[int] = ()) -> None:
        """`states` are the prompt's. Its last tokens may already be the beginning of the reply."""
        for state in states:
            self._keep(state)
        for token in reply_so_far:
            self.text.add(token)
        self._update()
        self.prompt_flagged, self.prompt_tokens = self.flagged, len(states)

    def add(self, token: int, state: Any) -> None:
        text = self.text
        self._keep(state)
        text.add(token)
        self._update()
        for back in range(len(text.ids) - self.prompt_tokens - len(self.events), 0, -1):
            self.events.append(Event(text.response.pieces[-back], text.ids[-back], self.score, self.flagged))

    def end(self) -> None:
        self.text.end()
        self._update()
        if self.events:
            self.events[-1] = replace(self.events[-1], score=self.score, flagged=self.flagged)
        self.finished, self._states = self.scored(), []
        self.warnings += self._reading.length_warnings([len(self.finished.chains[0]["reads"])])

    def scored(self) -> Scored:
        chain = self.text.placed(self._id, "")
        places = [place for place in chain.places if self._states and self._keeps(place)]
        with _one_thread():
            found = scored_chain(
                self.probe, replace(chain, places=places), self._rows(places), self._reading.rule
            )
        return Scored.of(self.probe, [found], self.warnings)

    def _keeps(self, place: Place) -> bool:
        return self.probe.token_choice.keeps(place._asdict())

    def _keep(self, state: Any) -> None:
        is_summed = self._reading.rule == "mean"
        self._states.append(state.astype(np.float64) + sum(self._states[-1:]) if is_summed else state)

    def _rows(self, places: list[Place]) -> Any:
        states, bounds = self._states, [(place.token_start, place.token_index) for place in places]
        if self._reading.rule == "mean":
            rows = np.array([(states[b] - (states[a - 1] if a else 0)) / (b - a + 1) for a, b in bounds])
        else:
            rows = np.array([states[index] for _, index in bounds])
        check_finite(rows)
        return rows

    def _update(self) -> None:
        """Only settled places are tested, since the threshold was set on such places."""
        new, last = self.text.places[self._n_settled :], self.text.last
        self._n_settled += len(new)
        if kept := list(filter(self._keeps, new)):
            with _one_thread():
                scores = self._running.push(self._rows(kept)).tolist()
            self._settled = scores[-1]
            self.highest = max(scores if self.highest is None else [self.highest, *scores])
        self.score = self._settled
        if last and self._keeps(last):
            trial = copy.copy(self._running)
            trial.aggregate = copy.deepcopy(trial.aggregate)
            with _one_thread():
                self.score = float(trial.push(self._rows([last]))[0])


def _live_warnings(opening: Opening, reading: Reading) -> list[str]:
    probe, notes = (
        reading.probe,
        [f"In the prompt, {remark}." for remark in dict.fromkeys(opening.prompt.remarks)],
    )
    if opening.unit == "none" or (opening.has_messages and not reading.reads("assistant")):
        remedy = " --roles can add the assistant's turn." * (
            opening.unit == "none" and not reading.trained.template
        )
        notes.append(f"The probe reads only the prompt, so the response does not change its score.{remedy}")
    elif reading.rule != "every":
        notes.append(
            f"The probe was fitted at the ends of {'lines' if opening.unit == 'line' else 'texts'}, so it flags only "
            "there, and the scores between are provisional. To flag at any token, fit a probe on --read every."
        )
    reads_reply = opening.unit != "none"
    is_retested = reading.rule == "every" or opening.unit == "line" or len(opening.places) + reads_reply > 1
    if probe.live_threshold is None and (
        is_retested or (opening.unit == "response" and reading.positions[1:])
    ):
        notes.append(
            "The probe has no live threshold, and its usual one flags more clean chains when they are tested "
            "again and again. To set one, fit the probe again, on chains with several rows each."
        )
    return notes


def on_host(states: Any) -> Any:
    return states.float().cpu().numpy()
