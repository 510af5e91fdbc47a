"""Each question's response: from the store, from an interrupted run, or from the model.

Text does not always tokenise back to the tokens that a model chose, so the states' entry keeps each chain's tokens in
`responses.parquet`. A response that the model wrote also has the key under which it need not be written again.
"""

from __future__ import annotations

import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, DamageError, InputError, NotFoundError
from featurestore.storage import datasets
from featurestore.storage.tables import to_parquet
from featurestore.store import Store
from featurestore.utils.hashing import digest
from ingest.forward.decoding import Decoder, Writer
from ingest.forward.p_true import PTrue
from ingest.forward.recording import Recording, Recordings
from ingest.forward.sampling import Sampling
from ingest.layouts.chains import Question, Response
from ingest.models.loading import Model
from ingest.options import GenerateOptions
from ingest.prompts.plan import Plan
from ingest.prompts.question_defaults import Defaults
from ingest.prompts.request import Request
from ingest.prompts.responses import ResponseText
from ingest.prompts.tokens import tokens_hash
from ingest.workers import jobs

_FILE = "responses.parquet"

Prompts = dict[str, tuple[Any, int]]  # token ids and a seed, by a hash of all that decides the response


@dataclass(frozen=True)
class Decoding:
    """All that decides a response, beside the model, its prompt and its seed."""

    max_new_tokens: int
    sampling: Sampling
    stops: Sequence[str]
    end_tokens: Sequence[int]
    context: int | None

    @classmethod
    def of(cls, model: Model, asked: GenerateOptions, defaults: Defaults) -> Decoding:
        given = asked.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
        return cls(
            asked.max_new_tokens or defaults.max_new_tokens,
            Sampling(**defaults.sampling | given),
            sorted(asked.stop or defaults.stop or ()),
            model.end_tokens,
            model.shape.context,
        )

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
    """A `Compute` of `Prompts`. Each result has the fields of a `Response` and, if that is asked for, `p_true`."""

    model: Model
    decoding: Decoding
    p_true: PTrue | None = None
    recordings: Recordings | None = None

    def __call__(self, prompts: Prompts, say: jobs.Say) -> Iterator[tuple[str, dict[str, Any]]]:
        keys, decoder = list(prompts), Decoder(self.model.weights, self.model.batch_tokens, say)
        recordings = self.recordings if self.recordings and Recordings.suit(decoder.model) else None
        writers, taps = [], []
        for ids, seed in prompts.values():
            recording = Recording(len(ids), recordings) if recordings else None
            writers.append(self._write(ids.tolist(), seed, recording))
            taps.append(recording.tap if recording else None)
        for at, fields in decoder.run(writers, taps):
            yield keys[at], fields

    def _write(self, prompt: list[int], seed: int, recording: Recording | None) -> Writer[dict[str, Any]]:
        decoding, response, n_taken = self.decoding, None, 0
        logits = yield prompt
        draw = decoding.sampling.drawer(seed, prompt)
        text = ResponseText(self.model.tokenizer, prompt, decoding.stops)
        if recording:
            recording.begin(logits)
        while (token := draw(logits)) not in decoding.end_tokens:
            response = text.add(token)
            if recording:
                recording.follow(text, logits)
            if response:
                break
            if len(text.ids) == decoding.max_new_tokens or len(prompt) + len(text.ids) == decoding.context:
                break
            logits, n_taken = (yield [token]), n_taken + 1
        response = response or text.ended(cut_off=token not in decoding.end_tokens)
        chain = prompt + (response.ids or [])
        if recording:
            if len(chain) > len(prompt) + n_taken:  # the last token has no state yet
                _, n_taken = (yield [token]), n_taken + 1
            recording.finish(chain)
        if self.p_true is None:
            return asdict(response)
        p_true = yield from self.p_true.after(chain, min(len(chain), len(prompt) + n_taken))
        return asdict(response) | {"p_true": p_true}


@dataclass(frozen=True)
class Written:
    """The responses that the model wrote, in the questions' order. There are none if they were made elsewhere."""

    keyed: Sequence[tuple[str, Response]] = ()
    mark: str = "given"  # a hash of all that decided them
    n_generated: int = 0
    checkpoints: jobs.Checkpoints | None = None  # to release once the dataset is committed
    p_true: Mapping[str, float | None] = field(default_factory=dict)  # of the new ones, by `tokens_hash`
    recordings: Recordings | None = None

    def files(self, plan: Plan) -> dict[str, bytes]:
        """For the states' entry."""
        columns = {
            "tokens_hash": plan.chains["tokens_hash"],
            "input_ids": pa.LargeListArray.from_arrays(plan.ids.edges, plan.ids.flat),
        }
        if self.keyed:
            keys, responses = zip(*self.keyed, strict=True)
            columns |= {
                "key": pa.array(keys),
                "n_response_tokens": pa.array([len(item.ids) for item in responses], pa.int32()),
                "response_text": pa.array([item.text for item in responses]),
                "cut_off": pa.array([item.cut_off for item in responses]),
            }
        return {_FILE: to_parquet(pa.table(columns))}


def write_responses(
    request: Request, questions: list[Question], prompts: list[Any], decoding: Decoding
) -> Written:
    """Give each question the response to its prompt's tokens."""
    old, before, is_hooked = request.old, request.before, request.ref.is_hooked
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
    missing = {key: item for key, item in wanted if key not in responses}
    p_true, n_generated, recordings = {}, 0, None
    if missing:
        storage, about = Store(before.storage.url, create=True).storage, f"responses of {request.name!r}"
        checkpoints = jobs.Checkpoints.claim(storage, about, uuid.uuid4().hex if is_hooked else mark)
        n_generated = len(missing.keys() - checkpoints.values().keys())
        options = request.options
        # A user's hook may treat the last token of a pass apart, and a worker's temporary files are its own.
        if not (is_hooked or options.workers or options.scheduler or request.settings.read == "every"):
            with suppress(OSError):  # there is no place for temporary files
                recordings = Recordings(request.layers, options.site)
        responder = Responder(request.model, decoding, p_true_of(request), recordings)
        written = jobs.resumed(
            jobs.Work.of(request), responder, by_prefix(missing), checkpoints, "Generating", "responses"
        )
        for key, fields in written.items():
            if "p_true" in fields:
                p_true[tokens_hash(np.array([*missing[key][0], *fields["ids"]]))] = fields.pop("p_true")
            responses[key] = Response(**fields)
    for question, key in zip(questions, keys, strict=True):
        question.response = responses[key]
    return Written(
        [(key, responses[key]) for key in keys], mark, n_generated, checkpoints, p_true, recordings
    )


def p_true_of(request: Request) -> PTrue | None:
    """None for a tokenizer that cannot tell yes from no, which is no reason to store nothing."""
    with suppress(InputError):
        return PTrue.of(request.model, request.settings)
    return None


def wanted_responses(
    request: Request, prompts: list[Any], decoding: Decoding
) -> list[tuple[str, tuple[Any, int]]]:
    """Each response's key. Its seed depends on its prompt and how many equal ones came before, not on its place."""
    settings = digest(request.ref.weights_id, request.dtype, decoding.record())
    seen, wanted = Counter[str](), []
    for prompt in prompts:
        identity = tokens_hash(prompt)
        seen[identity] += 1
        drawn = int(digest(request.options.seed, identity, seen[identity])[:15], 16)
        seed = drawn if decoding.sampling.temperature else 0
        wanted.append((digest(settings, identity, seed), (prompt, seed)))
    return wanted


def by_prefix(prompts: Prompts) -> Prompts:
    """In an order in which prompts with a common prefix share a task."""
    return dict(sorted(prompts.items(), key=lambda item: item[1][0].tobytes()))


def held_responses(
    snapshot: Snapshot, donors: Sequence[datasets.Dataset], keys: Collection[str]
) -> dict[str, Response]:
    """Those of these responses that any of the donors has."""
    responses = {}
    for dataset in donors:
        with suppress(DamageError, NotFoundError):  # then they are generated
            for row in _stored_rows(snapshot, dataset, "key", keys):
                ids = row["input_ids"][len(row["input_ids"]) - row["n_response_tokens"] :]
                responses[row["key"]] = Response(row["response_text"], ids, row["cut_off"])
    return responses


def stored_ids(
    snapshot: Snapshot, dataset: datasets.Dataset, hashes: Collection[str]
) -> dict[str, list[int]]:
    """The tokens of these chains by their `tokens_hash`, if the dataset keeps them."""
    return {
        row["tokens_hash"]: row["input_ids"] for row in _stored_rows(snapshot, dataset, "tokens_hash", hashes)
    }


def _stored_rows(snapshot: Snapshot, dataset: datasets.Dataset, column: str, values: Collection[str]) -> Any:
    table = (
        snapshot.table(dataset.states_id, _FILE, dataset.title)
        if _FILE in dataset.states.files
        else pa.table({})
    )
    if column not in table.column_names:
        return []
    return table.filter(pc.is_in(table[column], pa.array(list(values), pa.string()))).to_pylist()
