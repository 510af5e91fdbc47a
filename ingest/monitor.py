"""A saved probe with its model: scoring finished text, and text while the model writes it."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, NotFoundError, emit
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.utils.progress import say
from ingest.forward.decoding import Decoder
from ingest.forward.extractor import Extractor
from ingest.models import resolver
from ingest.models.anatomy import require_head
from ingest.monitoring import batch, drafts, inputs
from ingest.monitoring.live import DraftStates, Generation, require_threshold
from ingest.monitoring.reader import ProbeReader, check_applicable
from ingest.monitoring.results import Scored
from ingest.monitoring.watch import Watch
from ingest.options import LiveOptions, MonitorOptions, ScoreOptions


def _saved(probe: str | os.PathLike[str], store: StoreLike) -> SavedProbe:
    path = Path(probe).expanduser()
    if path.suffix in (".safetensors", ".json") and path.is_file():
        return SavedProbe.load(path)
    if not isinstance(probe, str) or path.suffix == ".safetensors" or len(path.parts) > 1:
        raise NotFoundError(
            f"There is no probe's file {probe}. Check the path, which ends in .safetensors or .json."
        )
    return open_local(store).probes[probe]


class Monitor:
    """A saved probe with its model loaded, for scoring many texts. Use one from one thread at a time.

    Args:
        probe: A name in `store`, a file from `probe export`, which needs no store, or a SavedProbe.
        store: Where the probe is saved.
        model: The probe's model, if it has moved or is already loaded. Monitors of one model share its weights.
        tokenizer: That of a loaded model.
        device: cpu, mps, cuda, cuda:N or spread. Default: best.

    Attributes:
        probe: The SavedProbe.
        model: Its loaded model.
        tokenizer: That model's.

    Raises:
        InputError: If the model is not the probe's, or new text cannot be read as the probe's training rows were.
    """

    def __init__(
        self,
        probe: str | os.PathLike[str] | SavedProbe,
        *,
        store: StoreLike = None,
        model: Any = None,
        tokenizer: Any = None,
        device: str | None = None,
    ) -> None:
        self.probe = probe if isinstance(probe, SavedProbe) else _saved(probe, store)
        check_applicable(self.probe)
        self.model, self.tokenizer = resolver.load_for_probe(self.probe, model, tokenizer, device)
        self._extractor = Extractor(self.model, [self.probe.layer], self.probe.site, None, say)
        self._decoder: Decoder | None = None

    @takes(ScoreOptions)
    def score(self, data: Any, **options: Any) -> Scored:
        """Score finished text, read as the probe's training rows were.

        Args:
            data: A text, a conversation, token ids, a list of any one of those, or a file or table.

        Returns:
            The scores, with one chain for each text.

        Raises:
            InputError: If any text cannot be read in that way. The message lists them.
        """
        asked = ScoreOptions.of(options)
        reader = ProbeReader(self.probe, self.model, self.tokenizer, asked)
        source = inputs.read_source(data, asked, reader)
        return batch.score_source(source, reader, self._extractor, asked.prompt_tokens)

    def score_text(self, text: str, read: str | None = None, roles: str | list[str] | None = None) -> Scored:
        """`score` of a text that is never taken for a file's name."""
        return self.score(inputs.Verbatim(text), read=read, roles=roles)

    @takes(LiveOptions)
    def generate(self, prompt: Any, **options: Any) -> Generation:
        """Let the model respond, and score each token as it is written.

        Args:
            prompt: A text or a conversation.

        Returns:
            The response, which is written as you iterate over its events.

        Raises:
            InputError: If the probe's read points are known only afterwards, or it has no live threshold.
        """
        asked = LiveOptions.of(options)
        reader = self._live_reader(asked)
        if asked.stop_on_flag:
            require_threshold(reader)
        draft = drafts.from_prompt(inputs.read_prompt(prompt), reader)
        response = Generation(DraftStates(draft), self._idle_decoder, asked)
        emit(response.warnings)
        return response

    @takes(MonitorOptions)
    def watch(self, prompts: Sequence[Any] = (), **options: Any) -> Watch:
        """Score what `monitor.model.generate` writes inside a `with` block.

        Args:
            prompts: Texts or conversations, which `watch.inputs` renders as in training. Without them, the turns
                of a conversation are found from its token ids.

        Returns:
            The context manager, whose `chains` has each row of each call.
        """
        reader = self._live_reader(MonitorOptions.of(options))
        if not isinstance(prompts, list | tuple) or any(isinstance(p, dict) and "role" in p for p in prompts):
            prompts = [prompts]
        return Watch(reader, self._extractor.anatomy, [inputs.read_prompt(prompt) for prompt in prompts])

    def _idle_decoder(self) -> Decoder:
        """A step writes for all of a decoder's rows, and a response that is not iterated over must wait."""
        if self._decoder is None or self._decoder.n_rows:
            self._decoder = Decoder(self.model, None, say)
        return self._decoder

    def _live_reader(self, options: MonitorOptions) -> ProbeReader:
        self.probe.threshold_for(repeated=False)  # refuses a probe that flags nothing
        require_head(self.model)
        if reason := self.probe.token_choice.why_not(live=True):
            raise InputError(reason)
        return ProbeReader(self.probe, self.model, self.tokenizer, options)


@takes(ScoreOptions)
def score(
    data: Any,
    *,
    probe: str | os.PathLike[str] | SavedProbe,
    store: StoreLike = None,
    model: Any = None,
    tokenizer: Any = None,
    device: str | None = None,
    **options: Any,
) -> Scored:
    """Load a saved probe's model, and score finished text. For many calls, keep a `Monitor`.

    Args:
        data: A text, a conversation, token ids, a list of any one of those, or a file or table.
        probe: A name in `store`, a probe's file, or a SavedProbe. The other arguments are those of `Monitor`.

    Returns:
        The scores, with one chain for each text.

    Raises:
        InputError: If any text cannot be read as the probe's training rows were.
    """
    ScoreOptions.of(options)
    scored = Monitor(probe, store=store, model=model, tokenizer=tokenizer, device=device).score(
        data, **options
    )
    emit(scored.warnings)
    return scored
