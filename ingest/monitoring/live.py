"""A chain's score while the model writes it, from the states that writing computes anyway."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import compress, takewhile
from typing import Any, Self

import numpy as np
from threadpoolctl import ThreadpoolController

from featurestore.errors import InputError, emit
from featurestore.utils.display import visible
from ingest.forward.decoding import Decoder, Hook, Writer
from ingest.forward.sampling import Sampling
from ingest.monitoring import records
from ingest.monitoring.drafts import Draft
from ingest.monitoring.reader import ProbeReader
from ingest.monitoring.results import Scored, paragraphs
from ingest.options import LiveOptions
from ingest.prompts.plan import remarks_on
from ingest.prompts.read_points import Located, ReadPoint

_thread_pools = cache(ThreadpoolController)


def one_blas_thread() -> Any:
    """NumPy's threads spin for a tenth of a second after a product, on the cores that the model's next pass needs."""
    return _thread_pools().limit(limits=1, user_api="blas")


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


class TokenStates:
    """One layer's states of a text that grows."""

    def __init__(self, width: int) -> None:
        self._sums = [np.zeros(width)]  # up to each token, so that a mean is one difference

    def __len__(self) -> int:
        return len(self._sums) - 1

    def hear(self, position: int, states: Any) -> None:
        """Take the (tokens, width) tensor of states from `position` on. Those heard before are passed over."""
        for state in states[len(self) - position :].float().cpu().numpy():
            self._sums.append(self._sums[-1] + state)

    def cut(self, n_kept: int) -> None:
        del self._sums[n_kept + 1 :]

    def at(self, points: list[ReadPoint]) -> Any:
        """(points, width)."""
        sums, bounds = self._sums, [(point.token_start, point.token_index + 1) for point in points]
        means = [(sums[stop] - sums[start]) / (stop - start) for start, stop in bounds]
        return records.finite(np.reshape(means, (-1, len(sums[0]))))


class DraftStates:
    """The states of a draft's tokens. Once it has ended, only their scores are kept, as `final`.

    Drafts of one text under several probes of one layer may share what is `heard`.
    """

    def __init__(self, draft: Draft, heard: TokenStates | None = None) -> None:
        self.draft, self.heard = draft, TokenStates(draft.reader.shape.width) if heard is None else heard
        self.final: records.ScoredChain | None = None

    def read(self, located: Located, points: list[ReadPoint]) -> tuple[Located, Any]:
        """The chain with those of the points that the probe's choice of tokens keeps, and their states."""
        reader = self.draft.reader
        if reader.probe.token_where:
            rows = records.point_rows(located._replace(points=points), reader)
            points = list(compress(points, map(reader.probe.token_choice.keeps, rows)))
        return located._replace(points=points), self.heard.at(points)

    def scored(self) -> records.ScoredChain:
        located = self.draft.located()
        points = located.points if len(self.heard) >= len(located.tokens.ids) else []
        with one_blas_thread():
            return records.scored_chain(*self.read(located, points), self.draft.reader)

    def finish(self) -> records.ScoredChain:
        self.final, self.heard = self.scored(), TokenStates(self.draft.reader.shape.width)
        return self.final


class LiveChain:
    """A prompt and its response, as far as that is written.

    Attributes:
        events: One for each token of the response.
        score: The latest, or None if the probe has read nothing.
        highest: The largest score that was tested against the threshold.
        threshold: The probe's live threshold, or None with other `read` or `roles` than in training.
        prompt_flagged: Whether the prompt alone raised the flag.
        prompt_tokens: How many of `input_ids` are the prompt's.
        warnings: What limits the meaning of its scores.
    """

    def __init__(self, states: DraftStates) -> None:
        draft, reader, prompt = states.draft, states.draft.reader, states.draft.located()
        self._states, self.threshold = states, _live_threshold(draft, prompt.points)
        self.prompt_tokens, self.prompt_flagged = len(draft.tokens.ids), False
        self.events: list[Event] = []
        self.score: float | None = None
        self.highest: float | None = None
        self.warnings = reader.warnings() + remarks_on([prompt])
        if draft.unit == "none" or (reader.kind == "chats" and not reader.reads("assistant")):
            self.warnings.append(
                "The probe reads only the prompt, so the response does not change its score."
            )

    @property
    def text(self) -> str:
        """The response."""
        return "".join(event.token for event in self.events)

    @property
    def flagged(self) -> bool | None:
        """Whether any score so far has passed the threshold."""
        return None if self.threshold is None else self.highest is not None and self.highest > self.threshold

    @property
    def flagged_at(self) -> int | None:
        """How many of the response's tokens came before the first flag."""
        flags = (at for at, event in enumerate(self.events) if event.flagged)
        return next(flags, 0) if self.flagged else None

    @property
    def input_ids(self) -> list[int]:
        """Of the prompt and the response, without padding, end token or stop string, for `Monitor.score`."""
        return list(self._states.draft.tokens.ids.tolist())

    @property
    def scored(self) -> Scored:
        """What `Monitor.score` gives for these tokens, without another pass. Its flags are those of finished text."""
        states = self._states
        return Scored.of(states.draft.reader, [states.final or states.scored()], self.warnings)

    def to_dict(self) -> dict[str, Any]:
        """As `score --generate --json` gives it."""
        names = ("text", "score", "highest", "threshold", "flagged", "flagged_at", "prompt_flagged")
        nested = {"events": list(map(asdict, self.events)), "scored": self.scored.to_dict()}
        return {
            name: getattr(self, name) for name in (*names, "input_ids", "prompt_tokens", "warnings")
        } | nested

    def verdict(self) -> str:
        """Whether and where it was flagged, in words."""
        probe, final = self._states.draft.reader.probe, self._states.final
        if self.highest is None or self.threshold is None:
            return f"Probe {visible(probe.name)} has tested nothing."
        where = (
            "in the prompt"
            if self.prompt_flagged
            else f"at token {(self.flagged_at or 0) + 1} of the response"
        )
        verdict = (
            f"Probe {visible(probe.name)} {f'flags it {where}' if self.flagged else 'does not flag it'}: the highest "
            f"tested score is {self.highest:.2f}, the last {self.score:.2f}, and the live threshold "
            f"{self.threshold:.2f}."
        )
        if final and probe.scores_chains and final.flagged and not self.flagged:
            verdict += f" As a finished text it is flagged, by the threshold {probe.threshold:.2f}."
        return verdict

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.events)} tokens. {self.verdict()}>"

    def _repr_html_(self) -> str:
        return self.scored._repr_html_() + paragraphs(self.verdict())


class Follower:
    """Keeps a `LiveChain` up to date. It is told each token when that is chosen, and has its state one pass later.

    A token gets its event once it has a state and is known to be part of the response.

    Attributes:
        n_clean: The tokens, the prompt's too, up to the last tested one at which the chain could have ended unflagged.
    """

    def __init__(self, states: DraftStates, chain: LiveChain, stop_on_flag: bool = False) -> None:
        self.states, self.draft, self.chain, self._stop_on_flag = states, states.draft, chain, stop_on_flag
        self.n_clean = 0
        self._restart()

    def _restart(self) -> None:
        self._running, self._n_settled = self.draft.reader.probe.running(), 0
        self._settled_score: float | None = None

    def begin(self) -> None:
        """Score the prompt, once it is heard. Its last tokens may already be the beginning of the reply."""
        self.chain.prompt_tokens = len(self.states.heard)
        while self.draft.can_accept:
            self.draft.accept()
        self._update()
        self.chain.prompt_flagged = bool(self.chain.flagged)

    def write(self, token: int) -> None:
        """Take the token that was just chosen."""
        self.draft.write(token)
        self._advance()
        if self.draft.is_stopped and not self.draft.can_accept:
            self.end()

    def end(self) -> None:
        self.draft.end()
        self._advance()
        if not self.states.final:
            self._finish()

    def _advance(self) -> None:
        chain, draft = self.chain, self.draft
        while draft.can_accept and not self.states.final and len(draft.tokens.ids) < len(self.states.heard):
            token, piece = draft.accept()
            if draft.ends_in_tag(len(piece)):  # which may change what the earlier read points are
                self._restart()
            self._update()
            if len(draft.tokens.ids) > chain.prompt_tokens:
                chain.events.append(Event(piece, token, chain.score, chain.flagged))
            if self._stop_on_flag and chain.flagged:
                self._finish()

    def _finish(self) -> None:
        chain = self.chain
        self._update(is_over=True)
        if chain.events:
            chain.events[-1] = replace(chain.events[-1], score=chain.score, flagged=chain.flagged)
        notes = self.draft.reader.warnings(len(self.states.finish().reads))
        chain.warnings += [note for note in notes if note not in chain.warnings]

    def _update(self, is_over: bool = False) -> None:
        """Only settled read points are tested, since the threshold was set on such."""
        chain, located = self.chain, self.draft.located(self._n_settled)
        settled = located.points if is_over else list(takewhile(self.draft.is_settled, located.points))
        self._n_settled += len(settled)
        tested, states = self.states.read(located, settled)
        with one_blas_thread():
            if scores := self._running.push(states).tolist():
                self._settled_score = scores[-1]
                chain.highest = max(scores if chain.highest is None else [chain.highest, *scores])
                if not chain.flagged and scores[-1] <= self.draft.reader.probe.threshold_for(repeated=False):
                    self.n_clean = tested.points[-1].token_index + 1
            unsettled = located.points[len(settled) :]
            rest = self.states.read(located, unsettled)[1] if unsettled else ()
            chain.score = float(copy.copy(self._running).push(rest)[-1]) if len(rest) else self._settled_score


class Generation(LiveChain):
    """A response that is written as it is iterated over. Each item is an `Event`."""

    def __init__(self, states: DraftStates, decoders: Callable[[], Decoder], options: LiveOptions) -> None:
        super().__init__(states)
        self._stream = _stream(Follower(states, self, options.stop_on_flag), decoders, options)

    def __iter__(self) -> Self:
        """Each step writes one more token. A loop that is left can be taken up again."""
        return self

    def __next__(self) -> Event:
        """Write one more token."""
        return next(self._stream)


def monitored(follower: Follower, options: LiveOptions) -> Writer[int]:
    """The decoder's writer of a response, whose states `follower.states` must hear. Returns the last token chosen."""
    reader, prompt = follower.draft.reader, follower.chain.input_ids
    draw = Sampling(options.temperature).drawer(options.seed, prompt)
    logits = yield prompt
    follower.begin()
    room = reader.shape.context - len(prompt) if reader.shape.context else options.max_new_tokens
    for _ in range(min(room, options.max_new_tokens)):
        token = draw(logits)
        follower.write(token)
        if follower.states.final or token in reader.end_tokens:
            break
        logits = yield [token]
    follower.end()
    return token


def _stream(follower: Follower, decoders: Callable[[], Decoder], options: LiveOptions) -> Iterator[Event]:
    decoder, chain, probe = decoders(), follower.chain, follower.draft.reader.probe
    n_warned, n_given = len(chain.warnings), 0
    hook = Hook(probe.layer, probe.site, follower.states.heard.hear, only_reads=True)
    row = decoder.add(monitored(follower, options), [hook])
    try:
        while not row.done():
            # The last event is tested again if the response turns out to end there.
            n_final = max(n_given, len(chain.events) - (not follower.draft.can_accept))
            yield from chain.events[n_given:n_final]
            n_given = n_final
            decoder.step()
    finally:
        row.cancel()
    token = row.result()
    if not chain.events:  # an empty response has one event, lest a flag on the prompt go unseen
        chain.events.append(Event("", token, chain.score, chain.flagged))
    yield from chain.events[n_given:]
    emit(chain.warnings[n_warned:])


def require_threshold(reader: ProbeReader) -> None:
    if reader.overridden:
        raise InputError(
            f"The probe was fitted with {' and '.join(reader.overridden)}, and has no threshold for this reading, so "
            "nothing can stop on a flag. Leave out --read and --roles, or fit a probe on text that is read so."
        )


def _live_threshold(draft: Draft, in_prompt: list[ReadPoint]) -> float | None:
    """The usual threshold holds only for a chain that is tested once."""
    reader = draft.reader
    if draft.unit == "response":
        is_repeated = len(reader.positions) > 1 or "response_middle" in reader.positions
    else:
        n_tests = sum(map(draft.is_settled, in_prompt)) + (draft.unit != "none")
        is_repeated = reader.rule == "every" or draft.unit == "line" or n_tests > 1
    return None if reader.overridden else reader.probe.threshold_for(is_repeated)
