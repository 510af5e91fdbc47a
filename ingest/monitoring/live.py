"""What `Monitor.generate` and `Monitor.watch` give for each chain."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import Any, Self

from featurestore.errors import emit
from featurestore.utils.display import visible
from ingest.forward.decoding import Decoder, Hook, Writer
from ingest.forward.sampling import Sampling
from ingest.monitoring import highlighting
from ingest.monitoring.following import Event, Follower
from ingest.monitoring.results import Scored
from ingest.options import LiveOptions


class LiveChain:
    """A prompt and its response, as far as that is written."""

    def __init__(self, follower: Follower) -> None:
        self._follower = follower

    @property
    def events(self) -> list[Event]:
        """One for each token of the response."""
        return self._follower.events

    @property
    def text(self) -> str:
        """The response."""
        return "".join(event.token for event in self.events)

    @property
    def score(self) -> float | None:
        """The latest, or None if the probe has read nothing."""
        return self._follower.score

    @property
    def highest(self) -> float | None:
        """The largest score that was tested against the threshold."""
        return self._follower.highest

    @property
    def threshold(self) -> float | None:
        """The probe's live threshold, or None with other `read` or `roles` than in training."""
        return self._follower.threshold

    @property
    def flagged(self) -> bool | None:
        """Whether any score so far has passed it."""
        return self._follower.flagged

    @property
    def flagged_at(self) -> int | None:
        """How many of the response's tokens came before the first flag."""
        return next(
            (at for at, event in enumerate(self.events) if event.flagged), 0 if self.flagged else None
        )

    @property
    def prompt_flagged(self) -> bool:
        """Whether the prompt alone raised the flag."""
        return self._follower.prompt_flagged

    @property
    def input_ids(self) -> list[int]:
        """Of the prompt and the response, without padding, end token or stop string, for `Monitor.score`."""
        return list(self._follower.text.tokens.ids.tolist())

    @property
    def prompt_tokens(self) -> int:
        """How many of them are the prompt's."""
        return self._follower.prompt_tokens

    @property
    def warnings(self) -> list[str]:
        """What limits the meaning of its scores."""
        return self._follower.warnings

    @property
    def scored(self) -> Scored:
        """What `Monitor.score` gives for these tokens, without another pass. Its flags are those of finished text."""
        return self._follower.scored()

    def to_dict(self) -> dict[str, Any]:
        """As `score --generate --json` gives it."""
        fields = {
            name: getattr(self, name) for name, kind in vars(LiveChain).items() if type(kind) is property
        }
        return fields | {"events": list(map(asdict, self.events)), "scored": self.scored.to_dict()}

    def verdict(self) -> str:
        """Whether and where it was flagged, in words."""
        probe, done = f"Probe {visible(self._follower.reading.probe.name)}", self._follower.finished
        if self.highest is None or self.threshold is None:
            return f"{probe} has tested nothing."
        where = (
            "in the prompt"
            if self.prompt_flagged
            else f"at token {(self.flagged_at or 0) + 1} of the response"
        )
        verdict = (
            f"{probe} {f'flags it {where}' if self.flagged else 'does not flag it'}: the highest tested score is "
            f"{self.highest:.2f}, the last {self.score:.2f}, and the live threshold {self.threshold:.2f}."
        )
        if done and done.scores_chains and done.chains[0].flagged and not self.flagged:
            verdict += f" As a finished text it is flagged, by the threshold {done.threshold:.2f}."
        return verdict

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.events)} tokens. {self.verdict()}>"

    def _repr_html_(self) -> str:
        return self.scored._repr_html_() + highlighting.paragraphs(self.verdict())


class Generation(LiveChain):
    """A response that is written as it is iterated over. Each item is an `Event`."""

    def __init__(self, follower: Follower, decoders: Callable[[], Decoder], asked: LiveOptions) -> None:
        super().__init__(follower)
        self._events = _written(follower, decoders, asked)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        """Write one more token."""
        return next(self._events)


def monitored(follower: Follower, asked: LiveOptions) -> Writer[int]:
    """The decoder's writer of a response, whose states `follower` must hear. Returns the last token chosen."""
    reading, prompt = follower.reading, follower.text.tokens.ids.tolist()
    draw = Sampling(asked.temperature).drawer(asked.seed, prompt)
    logits = yield prompt
    follower.begin()
    room = reading.shape.context - follower.prompt_tokens if reading.shape.context else asked.max_new_tokens
    for _ in range(min(room, asked.max_new_tokens)):
        token = draw(logits)
        follower.write(token)
        if follower.finished or token in reading.end_tokens:
            break
        logits = yield [token]
    follower.end()
    return token


def _written(follower: Follower, decoders: Callable[[], Decoder], asked: LiveOptions) -> Iterator[Event]:
    decoder, probe = decoders(), follower.reading.probe
    n_warned, n_given = len(follower.warnings), 0
    row = decoder.add(monitored(follower, asked), [Hook(probe.layer, probe.site, follower.hear)])
    try:
        while not row.done():
            decoder.step()
            while n_given < follower.n_final:
                n_given += 1
                yield follower.events[n_given - 1]
    finally:
        row.cancel()
    token = row.result()
    if not follower.events:  # an empty response has one event, lest a flag on the prompt go unseen
        follower.events.append(Event("", token, follower.score, follower.flagged))
    yield from follower.events[n_given:]
    emit(follower.warnings[n_warned:])
