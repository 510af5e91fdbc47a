"""What `Monitor.generate` and `Monitor.watch` give for each chain."""

from __future__ import annotations

import html
import warnings
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any, Self

from featurestore.errors import FeatureStoreWarning
from featurestore.probes.saved import flagging
from featurestore.utils.display import visible
from ingest import highlighting
from ingest.forward.decoding import Decoder
from ingest.forward.sampling import drawing
from ingest.layouts.responses import Response
from ingest.models.anatomy import Anatomy
from ingest.models.inference import evaluating
from ingest.monitoring.following import Event, Follower, on_host
from ingest.monitoring.reading import Reading
from ingest.options import LiveOptions
from ingest.prompts.responses import ResponseText
from ingest.scored import Scored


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
    def threshold(self) -> float:
        """The probe's live threshold."""
        return self._follower.threshold

    @property
    def flagged(self) -> bool:
        """Whether any score so far has passed it."""
        return self._follower.flagged

    @property
    def flagged_at(self) -> int | None:
        """How many of the response's tokens came before the first flag."""
        first = 0 if self.flagged else None
        return next((at for at, event in enumerate(self.events) if event.flagged), first)

    @property
    def prompt_flagged(self) -> bool:
        """Whether the prompt alone raised the flag."""
        return self._follower.prompt_flagged

    @property
    def input_ids(self) -> list[int]:
        """Of the prompt and the response, without padding or an end token. `Monitor.score` takes them."""
        return list(self._follower.text.ids)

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
        return self._follower.finished or self._follower.scored()

    def to_dict(self) -> dict[str, Any]:
        """As `score --generate --json` gives it."""
        names = [name for name, value in vars(LiveChain).items() if isinstance(value, property)]
        own = {name: getattr(self, name) for name in names}
        return own | {"events": list(map(asdict, self.events)), "scored": self.scored.to_dict()}

    def verdict(self) -> str:
        """Whether and where it was flagged, in words."""
        probe = f"Probe {visible(self._follower.probe.name)}"
        if self.highest is None:
            return f"{probe} has tested nothing."
        at = (self.flagged_at or 0) + 1
        where = "in the prompt" if self.prompt_flagged else f"at token {at} of the response"
        done = self._follower.finished
        is_late = done and done.scores_chains and done.chains[0]["flagged"] and not self.flagged
        late = (
            f" As a finished text it is flagged, by the threshold {done.threshold:.2f}."
            if done and is_late
            else ""
        )
        return (
            f"{probe} {f'flags it {where}' if self.flagged else 'does not flag it'}: the highest tested score is "
            f"{self.highest:.2f}, the last {self.score:.2f}, and the live threshold {self.threshold:.2f}.{late}"
        )

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self.events)} tokens. {self.verdict()}>"

    def _repr_html_(self) -> str:
        scored = self.scored
        lines = [self.verdict(), highlighting.legend(scored.scores_chains), *self.warnings]
        notes = "".join(f"<p>{html.escape(line)}</p>" for line in lines)
        return highlighting.as_html(scored.chains[0], flagging(self._follower.probe).threshold) + notes


class Generation(LiveChain):
    """A response that is written as it is iterated over. Each item is an `Event`."""

    def __init__(self, follower: Follower, steps: Iterator[Event]) -> None:
        super().__init__(follower)
        self._steps = steps

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        """Write one more token."""
        return next(self._steps)


def write(
    follower: Follower, reading: Reading, anatomy: Anatomy, decoder: Decoder, asked: LiveOptions
) -> Iterator[Event]:
    """A token is given out after its own pass, which also chooses the next one."""
    probe, context, steps = reading.probe, reading.shape.context, decoder.steps(follower.text.ids)
    draw = drawing(asked.temperature, asked.seed, decoder.device)
    most = min(asked.max_new_tokens, context - follower.prompt_tokens if context else asked.max_new_tokens)

    def step(advance: Callable[[], Any], count: int) -> tuple[int, Any]:
        # Nothing stays on the model between tokens, so the caller may use it meanwhile, or leave the loop.
        heard: list[Any] = []

        def listener(_: int, states: Any) -> None:
            heard.append(states.reshape(-1, probe.width)[-count:].clone())

        with evaluating(anatomy.model), anatomy.listening([probe.layer], probe.site, listener):
            return draw(advance()), on_host(heard[-1])

    written = ResponseText(reading.tokenizer, follower.text.ids, reading.trained.stop or ())
    stopped: Response | None = None

    def is_past_the_end(token: int) -> bool:
        """A response ends where those of the probe's training did."""
        nonlocal stopped
        if stopped or token in reading.end_tokens:
            return True
        stopped = written.add(token)
        return stopped is not None and stopped.ids != written.ids

    token, states = step(steps.__next__, follower.prompt_tokens)
    follower.begin(states)
    if is_past_the_end(token):  # an empty response has one event, lest a flag on the prompt go unseen
        follower.end()
        follower.events.append(Event("", token, follower.score, follower.flagged))
        yield follower.events[-1]
    while follower.finished is None:
        following, states = step(partial(steps.send, token), 1)
        follower.add(token, states[0])
        token, is_stopped = following, asked.stop_on_flag and follower.flagged
        if is_past_the_end(token) or len(follower.events) == most or is_stopped:
            known = len(follower.warnings)
            follower.end()
            steps.close()
            for message in follower.warnings[known:]:
                warnings.warn(message, FeatureStoreWarning, stacklevel=3)
        yield follower.events[-1]
