"""A saved probe with its model: scoring finished text, and text while the model writes it."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

from featurestore.errors import FeatureStoreWarning, InputError
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.probes.saved import flagging
from featurestore.utils.progress import say
from ingest.forward.decoding import Decoder
from ingest.forward.extractor import Extractor
from ingest.models import probed_model
from ingest.models.inference import require_head
from ingest.models.loading import end_tokens
from ingest.models.shapes import shape_of
from ingest.monitoring import openings, texts
from ingest.monitoring.finished import score_source
from ingest.monitoring.following import Follower
from ingest.monitoring.live import Generation, write
from ingest.monitoring.reading import Reading
from ingest.monitoring.watching import Watch
from ingest.options import LiveOptions, MonitorOptions, ScoreOptions
from ingest.scored import Scored


class Monitor:
    """A saved probe with its model loaded, for scoring many texts. Use one from one thread at a time.

    `probe` is a name in `store`, or a SavedProbe. `model` is needed only if the probe's own has moved, or was a
    model in memory. Monitors of one model share its weights.
    """

    probe: SavedProbe
    model: Any
    tokenizer: Any

    def __init__(
        self,
        probe: str | SavedProbe,
        *,
        store: StoreLike = None,
        model: Any = None,
        tokenizer: Any = None,
        device: str | None = None,
    ) -> None:
        self.probe = probe if isinstance(probe, SavedProbe) else open_local(store).probes[probe]
        if not self.probe.prompt:
            raise InputError(
                f"Probe {self.probe.name!r} was fitted on states made elsewhere, so it is not known where to read "
                "new text. Make the states in the same way, and give them to store.probes[name].score."
            )
        self.model, self.tokenizer = probed_model.load(self.probe, model, tokenizer, device)
        self._extractor = Extractor(self.model, [self.probe.layer], self.probe.site, None, say)

    @takes(ScoreOptions)
    def score(self, data: Any, **options: Any) -> Scored:
        """Score a text, a conversation, token ids, a list of any one of those, or a file or table."""
        asked = ScoreOptions.of(options)
        reading = self._reading(asked)
        return score_source(
            texts.source_of(data, asked, reading), reading, self._extractor, asked.prompt_tokens
        )

    def score_text(self, text: str, read: str | None = None, roles: str | list[str] | None = None) -> Scored:
        """Score a text, never taken for a file's name. For a probe of one-line statements, each line is one."""
        reading = self._reading(MonitorOptions.of({"read": read, "roles": roles}))
        return score_source(texts.from_text(text, reading), reading, self._extractor, None)

    @takes(LiveOptions)
    def generate(self, prompt: Any, **options: Any) -> Generation:
        """Let the model respond to a text or a conversation. Iterate over the result for each token and its score."""
        asked = LiveOptions.of(options)
        reading = self._live_reading(asked)
        follower = Follower(openings.from_prompt(texts.prompt_of(prompt, reading), reading), reading)
        for message in follower.warnings:
            warnings.warn(message, FeatureStoreWarning, stacklevel=2)
        steps = write(follower, reading, self._extractor.anatomy, Decoder(self.model, None, say), asked)
        return Generation(follower, steps)

    @takes(MonitorOptions)
    def watch(self, prompts: Sequence[Any] = (), **options: Any) -> Watch:
        """Score what `monitor.model.generate` writes inside a `with` block.

        The turns of a conversation are found from its token ids. Where they cannot be, give the list of `prompts`,
        each a text or a conversation, and generate from `watch.inputs`.
        """
        reading = self._live_reading(MonitorOptions.of(options))
        if not isinstance(prompts, list | tuple) or any(isinstance(p, dict) and "role" in p for p in prompts):
            prompts = [prompts]
        known = [openings.from_prompt(texts.prompt_of(prompt, reading), reading) for prompt in prompts]
        return Watch(reading, self._extractor.anatomy, known)

    def _reading(self, asked: MonitorOptions) -> Reading:
        config = self.model.config
        ends = end_tokens(getattr(self.model, "generation_config", None), config, self.tokenizer)
        return Reading(self.probe, self.tokenizer, shape_of(config), frozenset(ends), asked)

    def _live_reading(self, asked: MonitorOptions) -> Reading:
        flagging(self.probe)  # live scores are there to be flagged
        require_head(self.model)
        if reason := self.probe.token_choice.why_not(live=True):
            raise InputError(reason)
        return self._reading(asked)


@takes(ScoreOptions)
def score(
    data: Any,
    *,
    probe: str | SavedProbe,
    store: StoreLike = None,
    model: Any = None,
    tokenizer: Any = None,
    device: str | None = None,
    **options: Any,
) -> Scored:
    """Load a saved probe's model, and score a text, a conversation, a list, a file or a table. See also `Monitor`."""
    ScoreOptions.of(options)
    scored = Monitor(probe, store=store, model=model, tokenizer=tokenizer, device=device).score(
        data, **options
    )
    for message in scored.warnings:
        warnings.warn(message, FeatureStoreWarning, stacklevel=2)
    return scored
