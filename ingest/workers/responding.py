"""Generating the responses that are still missing, in this process or on a cluster."""

from __future__ import annotations

import json
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from featurestore.errors import ConflictError, FeatureStoreError
from featurestore.opening import open_local
from featurestore.utils.hashing import digest
from featurestore.utils.progress import say
from ingest.forward.decoding import Decoder, Writer
from ingest.forward.sampling import Sampling
from ingest.layouts.responses import Question, Response
from ingest.models.handle import ModelHandle
from ingest.prompts.request import Request
from ingest.prompts.responses import ResponseText
from ingest.prompts.stored_responses import held_responses
from ingest.prompts.tokens import tokens_hash
from ingest.workers import cluster
from ingest.workers.checkpoints import Checkpoints

_TASK_PROMPTS = 512
_SAVED_EVERY_SECONDS = 2


class Wanted(NamedTuple):
    prompt: Any  # token ids
    seed: int


Prompts = dict[str, Wanted]  # by a hash of all that decides the response


@dataclass(frozen=True)
class Decoding:
    """All that decides a response, beside the model, its prompt and its seed."""

    max_new_tokens: int
    sampling: Sampling
    stops: Sequence[str]
    end_tokens: Sequence[int]
    context: int | None

    def record(self) -> dict[str, Any]:
        """Stored responses are found by a hash of this, so it leaves out the filters that have no effect."""
        settings, plain = asdict(self), asdict(Sampling())
        sampling = settings.pop("sampling")
        effective = (
            sampling if self.sampling.temperature else {"repetition_penalty": sampling["repetition_penalty"]}
        )
        filters = {name: value for name, value in effective.items() if value != plain[name]}
        return settings | filters | {"temperature": self.sampling.temperature}

    def describe(self) -> str:
        shown = {
            name: value for name, value in self.record().items() if name not in ("end_tokens", "context")
        }
        return f"Decoding: {', '.join(f'{name} {value!r}' for name, value in shown.items() if value != [])}."


@dataclass(frozen=True)
class Responder:
    model: ModelHandle
    decoding: Decoding
    checkpoints: Checkpoints

    def __call__(
        self, tasks: Iterable[Prompts], advance: cluster.Advance, say: cluster.Say
    ) -> dict[str, Response]:
        """Finished responses are saved every few seconds, and when it is interrupted."""
        prompts = {key: wanted for task in tasks for key, wanted in task.items()}
        keys, responses, unsaved = list(prompts), dict[str, Response](), dict[str, Any]()
        decoder, saved_at = Decoder(self.model.weights, self.model.batch_tokens, say), time.monotonic()

        def save() -> None:
            if unsaved:
                self.checkpoints.put(min(unsaved), json.dumps(unsaved).encode())
                unsaved.clear()

        try:
            for results in decoder.run(
                [partial(self._write, ids.tolist(), seed) for ids, seed in prompts.values()]
            ):
                responses |= {keys[at]: response for at, response in results.items()}
                unsaved |= {keys[at]: asdict(response) for at, response in results.items()}
                if time.monotonic() - saved_at >= _SAVED_EVERY_SECONDS:
                    save()
                    saved_at = time.monotonic()
                advance(len(results))
        finally:
            save()
        return responses

    def _write(self, prompt: list[int], seed: int) -> Writer[Response]:
        logits = yield prompt
        decoding = self.decoding
        draw = decoding.sampling.drawer(seed, prompt)
        text = ResponseText(self.model.tokenizer, prompt, decoding.stops)
        while (token := draw(logits)) not in decoding.end_tokens:
            if stopped := text.add(token):
                return stopped
            if len(text.ids) == decoding.max_new_tokens or len(prompt) + len(text.ids) == decoding.context:
                return text.ended(cut_off=True)
            logits = yield [token]
        return text.ended(cut_off=False)


@dataclass(frozen=True)
class Written:
    """What is known of the responses that the model wrote."""

    keyed: Sequence[tuple[str, Response]] = ()
    mark: str = "given"  # a hash of all that decided them
    n_generated: int = 0
    checkpoints: Checkpoints | None = None  # to release once the dataset is committed


def write_responses(
    request: Request, questions: list[Question], prompts: list[Any], decoding: Decoding
) -> Written:
    """Give each question its response: from the store, from an interrupted run, or from the model."""
    old, before, is_hooked = request.old, request.before, request.model.ref.is_hooked
    wanted = wanted_responses(request, prompts, decoding)
    keys = [key for key, _ in wanted]
    mark, checkpoints = digest(keys), None
    if old and old.states.responses != mark and not request.options.replace:
        raise ConflictError(
            f"{old.title} is already stored with other questions or settings. Pass --replace (replace=True) to "
            "replace it, or choose another --name. Responses that the store holds are not generated again."
        )
    # What a hook does cannot be hashed, so responses made under one are never used again. Its own come last, and win.
    donors = [item for item in before.datasets if not (is_hooked or item.states.hooks)]
    responses = held_responses(before, sorted(donors, key=lambda item: item.name == request.name), keys)
    if not responses.keys() >= set(keys):
        storage, about = open_local(before.storage.url, create=True).storage, f"responses of {request.name!r}"
        checkpoints = Checkpoints.claim(storage, about, uuid.uuid4().hex if is_hooked else mark)
        saved = {
            key: Response(**fields)
            for data in checkpoints.read().values()
            for key, fields in json.loads(data).items()
        }
        if saved:
            say(f"Resuming: {len(saved)} responses are already generated.")
        responses = saved | responses
    missing = {key: item for key, item in wanted if key not in responses}
    if missing and checkpoints:
        try:
            responder, tasks = Responder(request.model, decoding, checkpoints), partial(_tasks, missing)
            for part in cluster.results(request, responder, tasks, "Generating", len(missing), "responses"):
                responses |= part
        except FeatureStoreError:
            if not checkpoints.read():
                checkpoints.release()
            raise
    for question, key in zip(questions, keys, strict=True):
        question.response = responses[key]
    return Written([(key, responses[key]) for key in keys], mark, len(missing), checkpoints)


def wanted_responses(request: Request, prompts: list[Any], decoding: Decoding) -> list[tuple[str, Wanted]]:
    """Each response's key. Its seed depends on its prompt and how many equal ones came before, not on its place."""
    settings, seen = (
        digest(request.model.ref.weights_id, request.model.dtype, decoding.record()),
        Counter[str](),
    )
    wanted = []
    for prompt in prompts:
        seen[identity := tokens_hash(prompt)] += 1
        seed = (
            int(digest(request.options.seed, identity, seen[identity])[:15], 16)
            if decoding.sampling.temperature
            else 0
        )
        wanted.append((digest(settings, identity, seed), Wanted(prompt, seed)))
    return wanted


def _tasks(prompts: Prompts, workers: int) -> Iterator[Prompts]:
    """Prompts with a common prefix stay together."""
    keys = sorted(prompts, key=lambda key: prompts[key].prompt.tobytes())
    size = min(_TASK_PROMPTS, -(-len(keys) // workers))
    for start in range(0, len(keys), size):
        yield {key: prompts[key] for key in keys[start : start + size]}
