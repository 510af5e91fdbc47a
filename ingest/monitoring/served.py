"""A store's models, each with its saved probes, answering conversations in one decoder."""

import datetime
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import InputError, LimitError, NotFoundError, listing
from featurestore.probes import SavedProbe
from featurestore.probes.collection import probe_entries, read_probe
from featurestore.storage.records import ProbeRecord
from featurestore.utils.progress import say
from ingest.forward.decoding import Decoder
from ingest.forward.sampling import Sampling
from ingest.models import identity, loading, resolver
from ingest.monitoring import inputs
from ingest.monitoring.completion import ChatPrompt, Completed, Completion, locate
from ingest.monitoring.reader import ProbeReader, check_applicable
from ingest.monitoring.replies import ReplyOptions
from ingest.options import MonitorOptions
from ingest.prompts.chats.conversation import RenderedChat
from ingest.prompts.plan import check_tokens, template_for
from ingest.prompts.responses import open_ended
from ingest.prompts.settings import Prompt, PromptSettings, Unreadable

_DROPPED = ["reasoning"]  # many templates leave out that of earlier turns, so the model never sees it
_MOST_TOKENS = 8192  # of a reply, if neither the client nor the model's context sets a limit


class Listed(NamedTuple):
    """A model that the store can load."""

    name: str
    weights_id: str
    dtype: str
    source: identity.Source
    created: str


class ServedModel:
    """One thread calls `load` and `step`. Any other may call the rest, and `render` needs no weights."""

    def __init__(self, listed: Listed) -> None:
        ref = identity.recorded(listed.name, listed.source, listed.weights_id)
        if ref.weights_id != listed.weights_id:
            raise InputError(
                f"The weights of {listed.name} have changed since the store's states were made. Put them back, or "
                "ingest with the new ones and fit the probes again."
            )
        self._listed, self._model = listed, loading.Model(ref, listed.dtype)
        self.shape, self._tokenizer = self._model.shape, self._model.tokenizer
        self._tokenizer("")  # a first call may change its settings, which no other thread must be reading
        self._decoder: Any = None
        self._rows: set[Future[Completed]] = set()

    @property
    def is_loaded(self) -> bool:
        return self._decoder is not None

    def load(self) -> None:
        if not self.is_loaded:
            weights = resolver.shared_weights(self._model.ref, self._listed.dtype, None)
            self._decoder = Decoder(weights, None, say)

    def render(self, messages: list[dict[str, Any]], chat_args: dict[str, Any] | None) -> ChatPrompt:
        """The conversation in the model's own chat template, with no probes yet.

        Raises:
            InputError: If the template does not take it whole.
            LimitError: If it leaves no room for a reply.
        """
        chain, today = inputs.read_prompt(messages), datetime.date.today().isoformat()
        settings = PromptSettings("chats", "span", chat=True, chat_args=chat_args, date=today, drop=_DROPPED)
        if not self._tokenizer.chat_template:
            raise InputError(f"{self._listed.name} has no chat template. Choose an instruction-tuned model.")
        template = template_for(self._tokenizer, settings, self._listed.name)
        try:
            text = RenderedChat(chain, chain.messages or [], [], template).text
        except Unreadable as reason:
            raise InputError(
                f"The messages cannot be used: {str(reason).partition('. Choose')[0]}."
            ) from None
        ids = open_ended([Prompt(text, [], [], True)], self._tokenizer)[0].ids
        try:
            check_tokens(ids, self.shape, to_follow=1)
        except Unreadable as reason:
            raise LimitError(f"The messages cannot be used: {reason}.") from None
        return ChatPrompt(chain, ids.tolist(), self._tokenizer, [], [], {})

    def with_probes(self, prompt: ChatPrompt, probes: Sequence[SavedProbe], stop_on_flag: bool) -> ChatPrompt:
        """The prompt, with those of the store's probes that are this model's.

        Raises:
            InputError: With `stop_on_flag`, unless the binary probes of conversations can all test this one.
        """
        listed, weights, readers, unreadable, n_guards = self._listed, self._decoder.model, [], {}, 0
        for probe in probes:
            is_same = (probe.weights_id, probe.dtype) == (listed.weights_id, listed.dtype)
            if not (is_same or probe.model == listed.name):
                continue
            is_guard = stop_on_flag and probe.task == "binary" and bool(probe.prompt.get("chat"))
            n_guards += is_guard
            try:
                check_applicable(probe)
                if not is_same:
                    raise InputError("It was fitted on other weights, or in another dtype, than are served.")
                if not probe.prompt["chat"]:
                    raise InputError("It was fitted on plain text. Fit one on data ingested with --chat.")
                readers.append(ProbeReader(probe, weights, self._tokenizer, MonitorOptions(drop=_DROPPED)))
                if is_guard:
                    locate(prompt.chain, "Yes.", readers[-1])
            except (InputError, Unreadable) as reason:
                if is_guard:
                    raise InputError(
                        f"This server stops on a flag, and probe {probe.name!r} cannot test this conversation: "
                        f"{str(reason).rstrip('.')}. `featurestore probe rm` removes a probe."
                    ) from None
                unreadable[probe.name] = str(reason)
        if stop_on_flag and not n_guards:
            raise InputError(
                f"This server stops on a flag, and {listed.name} has no binary probe of conversations to raise one. "
                "Fit one on data ingested with --chat, or serve without --stop-on-flag."
            )
        return prompt._replace(end_tokens=self._model.end_tokens, readers=readers, unreadable=unreadable)

    def options(
        self, prompt: ChatPrompt, sampling: dict[str, Any], max_tokens: int | None, **others: Any
    ) -> ReplyOptions:
        """What `sampling` leaves open is as the model's makers ask, but the temperature is then 1 and not 0."""
        usual, vocabulary = Sampling.of(self._model.generation_config), self.shape.vocabulary
        room = self.shape.context - len(prompt.ids) if self.shape.context else max_tokens or _MOST_TOKENS
        sampling = {"temperature": usual.temperature or 1.0, **sampling}
        options = ReplyOptions(replace(usual, **sampling), max_tokens=min(max_tokens or room, room), **others)
        if not all(0 <= token < vocabulary for token in options.logit_bias):
            raise InputError(f"logit_bias: its keys must be token ids from 0 to {vocabulary - 1}.")
        return options

    def add(self, completion: Completion) -> Future[Completed]:
        """Queue it for `step`. Cancelling the future frees its place."""
        row = self._decoder.add(completion.writer(), completion.hooks)
        self._rows.add(row)
        row.add_done_callback(self._rows.discard)
        return row

    def step(self) -> bool:
        """Make one pass for all replies, which all fail if it does. Returns whether any is left."""
        try:
            self._decoder.step()
        except Exception as error:
            for row in list(self._rows):
                with suppress(InvalidStateError):
                    row.set_exception(error)
        return bool(self._decoder.n_rows)


class ServedModels:
    """Follows a store as probes are saved and removed. Any thread may call it."""

    def __init__(self, snapshot: Callable[[], Snapshot]) -> None:
        self._snapshot, self._lock = snapshot, threading.RLock()
        self._probes: dict[str, SavedProbe] = {}  # by entry
        self._models: dict[tuple[str, str, str], ServedModel] = {}

    def listed(self, needed: str | None = None) -> dict[str, Listed]:
        """By name. A name means the weights and dtype of its newest probe, or without one of its newest dataset.

        Raises:
            NotFoundError: If `needed` is not among them.
        """
        snapshot = self._snapshot()
        with self._lock:
            self._probes = {
                entry: self._probes.get(entry) or read_probe(snapshot, name)
                for name, entry in probe_entries(snapshot).items()
            }
            records = snapshot.commit.records(ProbeRecord)
            of_probes = [(p.model, p, records[entry].created) for entry, p in self._probes.items()]
        of_datasets = [(item.model, item.states, item.metadata.created) for item in snapshot.datasets]
        origins: list[tuple[str, Any, str]] = [
            origin
            for each in (of_datasets, of_probes)
            for origin in sorted(each, key=lambda origin: origin[2])
        ]
        listed = {
            name: Listed(name, states.weights_id, states.dtype, states.source, created)
            for name, states, created in origins
            if states.source
        }
        if needed is not None and needed not in listed:
            raise NotFoundError(f"No model is named {needed!r}. The store has: {listing(listed)}.")
        return listed

    def named(self, name: str) -> tuple[ServedModel, list[SavedProbe]]:
        """The model, and all of the store's probes."""
        with self._lock:
            listed = self.listed(name)
            keys = {each.name: (each.name, each.weights_id, each.dtype) for each in listed.values()}
            self._models = {key: model for key, model in self._models.items() if key in keys.values()}
            if keys[name] not in self._models:
                self._models[keys[name]] = ServedModel(listed[name])
            return self._models[keys[name]], list(self._probes.values())
