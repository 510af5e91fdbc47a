"""Generating the responses that are still missing, in this process or on a cluster."""

from __future__ import annotations

import json
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, FeatureStoreError
from featurestore.store import Store
from featurestore.utils.hashing import digest
from featurestore.utils.progress import progress, say
from ingest.forward.decoding import Decoder, Writer
from ingest.forward.sampling import Sampling
from ingest.layouts.responses import Question, Response
from ingest.models.anatomy import has_hooks
from ingest.models.identity import ModelRef
from ingest.models.loading import load_model, load_tokenizer
from ingest.options import RunOptions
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
class Job:
    model: ModelRef
    dtype: str
    device: str | None
    attention: str | None
    batch_tokens: int | None
    decoding: Decoding
    checkpoints: Checkpoints


class Responder:
    def __init__(self, job: Job, say: Callable[[str], None]) -> None:
        self.job, self._tokenizer = job, load_tokenizer(job.model)
        self.model = load_model(job.model, job.device, job.dtype, job.attention)
        self._decoder = Decoder(self.model, job.batch_tokens, say)

    def respond(
        self, prompts: Prompts, advance: Callable[[int], None] = lambda _: None
    ) -> dict[str, Response]:
        """Finished responses are saved every few seconds, and when it is interrupted."""
        keys, responses, unsaved = list(prompts), dict[str, Response](), dict[str, Any]()
        saved_at = time.monotonic()

        def save() -> None:
            if unsaved:
                self.job.checkpoints.put(min(unsaved), json.dumps(unsaved).encode())
                unsaved.clear()

        try:
            for results in self._decoder.run(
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
        decoding = self.job.decoding
        draw = decoding.sampling.drawer(seed, prompt)
        text = ResponseText(self._tokenizer, prompt, decoding.stops)
        while (token := draw(logits)) not in decoding.end_tokens:
            if stopped := text.add(token):
                return stopped
            if len(text.ids) == decoding.max_new_tokens or len(prompt) + len(text.ids) == decoding.context:
                return text.ended(cut_off=True)
            logits = yield [token]
        return text.ended(cut_off=False)


def _on_worker(job: Job, prompts: Prompts) -> tuple[dict[str, Response], list[str]]:
    cluster.check_visible(job.checkpoints.location)
    key = (job.checkpoints.location, job.checkpoints.entry, job.device, job.attention, job.batch_tokens)
    with cluster.kept(key, partial(Responder, job)) as (responder, messages):
        return responder.respond(prompts), messages


@dataclass(frozen=True)
class Written:
    """What is known of the responses that the model wrote."""

    keys: Sequence[str] = ()
    mark: str = "given"  # a hash of all that decided them
    n_generated: int = 0
    weights: Any = None  # if they were loaded in this process
    checkpoints: Checkpoints | None = None  # to release once the dataset is committed


def write_responses(
    request: Request, questions: list[Question], prompts: list[Any], decoding: Decoding, before: Snapshot
) -> Written:
    """Give each question its response: from the store, from an interrupted run, or from the model."""
    ref, options = request.model, request.options
    wanted = wanted_responses(request, prompts, decoding)
    keys = [key for key, _ in wanted]
    mark, old = digest(keys), before.find(request.name, ref.name)
    if old and old.states.responses != mark and not options.replace:
        raise ConflictError(
            f"{old.title} is already stored with other questions or settings. Pass --replace (replace=True) to "
            "replace it, or choose another --name. Responses that the store holds are not generated again."
        )
    # What a hook does cannot be hashed, so responses made under one are found only by a repeat of their dataset.
    is_hooked = ref.loaded is not None and has_hooks(ref.loaded[0])
    donors = [item for item in before.datasets if not (is_hooked or item.states.hooks)]
    found = held_responses(before, [old] if old and not options.replace else donors, keys)
    missing = {key: item for key, item in wanted if key not in found}
    if not missing:
        for question, key in zip(questions, keys, strict=True):
            question.response = found[key]
        return Written(keys, mark)
    storage, about = Store(before.storage.url, create=True).storage, f"responses of {request.name!r}"
    checkpoints = Checkpoints.claim(storage, about, uuid.uuid4().hex if is_hooked else mark)
    job = Job(
        ref, request.dtype, options.device, options.attention, options.batch_tokens, decoding, checkpoints
    )
    try:
        made, n_generated, weights = _respond(job, missing, options)
    except FeatureStoreError:
        if not checkpoints.read():
            checkpoints.release()
        raise
    for question, key in zip(questions, keys, strict=True):
        question.response = found.get(key) or made[key]
    return Written(keys, mark, n_generated, weights, checkpoints)


def wanted_responses(request: Request, prompts: list[Any], decoding: Decoding) -> list[tuple[str, Wanted]]:
    """Each response's key. Its seed depends on its prompt and how many equal ones came before, not on its place."""
    settings, seen = digest(request.model.weights_id, request.dtype, decoding.record()), Counter[str]()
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


def _respond(job: Job, prompts: Prompts, options: RunOptions) -> tuple[dict[str, Response], int, Any]:
    """The responses, how many had to be generated, and the model if it was loaded in this process."""
    saved = (json.loads(data) for data in job.checkpoints.read().values())
    found = {key: Response(**fields) for batch in saved for key, fields in batch.items() if key in prompts}
    missing = {key: prompt for key, prompt in prompts.items() if key not in found}
    if found:
        say(f"Resuming: {len(found)} of {len(prompts)} responses are already generated.")
    if not missing:
        return found, 0, None
    model = None
    try:
        with progress("Generating", len(missing), "responses") as advance:
            if options.workers or options.scheduler:
                with cluster.connected(options, job.model) as client:
                    work = _tasks(missing, max(2, len(client.nthreads())))
                    for responses in cluster.results(client, partial(_on_worker, job), work, say):
                        found |= responses
                        advance(len(responses))
            else:
                responder = Responder(job, say)
                found |= responder.respond(missing, advance)
                model = responder.model
    except KeyboardInterrupt:
        say("Interrupted. Finished responses are kept, and the same command goes on from them.")
        raise
    return found, len(missing), model


def _tasks(prompts: Prompts, workers: int) -> Iterator[Prompts]:
    """Prompts of like length, the longest first."""
    keys = sorted(prompts, key=lambda key: (-len(prompts[key].prompt), prompts[key].prompt.tobytes()))
    size = min(_TASK_PROMPTS, -(-len(keys) // workers))
    for start in range(0, len(keys), size):
        yield {key: prompts[key] for key in keys[start : start + size]}
