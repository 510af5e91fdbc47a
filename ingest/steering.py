"""`ingest steer`: push the states along a probe's direction, and ask the model whether the step is right."""

from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from featurestore.catalog.snapshot import Snapshot
from featurestore.errors import ConflictError, InputError, NotFiniteError
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.probes import SavedProbe
from featurestore.probes.checks import check_space, direction_of, model_in
from featurestore.probes.collection import probe_entry, read_probe
from featurestore.selection import LocalSelection, select
from featurestore.storage.commits import now
from featurestore.storage.records import SteeringRecord
from featurestore.storage.tables import to_parquet
from featurestore.utils.progress import progress, say
from featurestore.writing.small_entries import write_derived
from ingest.forward.decoding import Decoder, Hook, Rewind, Writer
from ingest.models import resolver
from ingest.models.anatomy import Anatomy
from ingest.options import SteerOptions
from ingest.prompts.plan import portions
from ingest.prompts.settings import Prompt
from ingest.prompts.tokens import tokenise, tokens_hash
from ingest.prompts.yes_no import answer_logprobs, answer_tokens
from ingest.workers.responding import stored_ids

_TOKENS_AT_ONCE = 2048


class _Push(NamedTuple):
    direction: str  # untouched, probe, or random and a number
    strength: float | None  # None projects the direction out
    unit: Any  # of shape (width,), or None for untouched


@takes(SteerOptions)
def steer(*, store: StoreLike = None, model: Any = None, tokenizer: Any = None, **options: Any) -> pa.Table:
    """Add a saved probe's direction at its layer and read token, or project it out, and store the effect.

    Args:
        store: Where the probe and its rows are.
        model: The probe's model, if it has moved or is already loaded.
        tokenizer: That of a loaded model.

    Returns:
        The log-odds of "no" against "yes" for each row, direction and strength. The strength is null for
        projecting out. `analyses.steering` makes the curve from them.

    Raises:
        InputError: If the probe has no one direction or scores whole chains, or its layer is the model's last.
        ConflictError: If the probe has a measurement with other options, and `replace` is not set.
    """
    asked, repository = SteerOptions.of(options), open_local(store)
    snapshot = repository.snapshot()
    entry, probe = probe_entry(snapshot, asked.probe), read_probe(snapshot, asked.probe)
    settings = asked.model_dump(exclude={"device", "model", "replace"})
    earlier = snapshot.derived(SteeringRecord, entry).values()
    if any(record.options != settings for record in earlier) and not asked.replace:
        raise ConflictError(
            f"Probe {probe.name!r} has a steering measurement with other options, and a probe keeps one. "
            "Pass --replace, or save the probe under a second name."
        )
    selection, pushes = _rows(snapshot, probe, asked), _pushes(probe, asked)
    weights, tokenizer = resolver.load_for_probe(probe, model, tokenizer, asked.device)
    anatomy, answers = Anatomy(weights), answer_tokens(tokenizer)
    if (anatomy.depth(probe.layer) if probe.site == "residual" else probe.layer) == anatomy.last_layer:
        raise InputError(
            f"Layer {probe.layer} is an output of the model's last decoder layer, so no later token can see "
            "a change there. Fit the probe at a lower layer."
        )
    question = tokenizer(f"\nQuestion: {asked.question}\nAnswer:", add_special_tokens=False)["input_ids"]
    places = np.sort(np.random.default_rng([asked.seed, 0]).permutation(len(selection))[: asked.n])
    examples = selection.meta.take(places).to_pylist()
    inputs = [[*ids, *question] for ids in _prefixes(snapshot, selection, examples, tokenizer)]
    longest, context = max(map(len, inputs)), anatomy.shape.context
    if context and longest > context:
        raise InputError(
            f"With the question, a chain is past the model's context of {context} tokens. Use --test-where."
        )
    # A batch's prompts fit one pass, so all its later passes have one shape, and differ only by their pushes.
    decoder, measured = Decoder(weights, _TOKENS_AT_ONCE + longest, say), []
    with progress("Steering", len(examples), "rows") as advance:
        for batch in portions(zip(examples, inputs, strict=True), lambda row: len(row[1]), _TOKENS_AT_ONCE):
            futures = [_add_row(decoder, probe, example, ids, pushes, answers) for example, ids in batch]
            while decoder.n_rows:
                decoder.step()
            measured += [row for future in futures for row in future.result()]
            advance(len(batch))
    table = pa.Table.from_pylist(measured)
    if not np.isfinite(table["log_odds"].to_numpy()).all():
        raise NotFiniteError("The steered model's answers are NaN or infinite. Choose smaller --strengths.")
    record = SteeringRecord(
        kind="steering",
        of=entry,
        created=now(),
        options=settings,
        test=asked.test or probe.training["query"]["train"],
        datasets=[item.provenance() for item in selection.datasets],
    )
    files = {"steering.parquet": to_parquet(table)}
    write_derived(snapshot.storage, f"the steering of probe {probe.name!r}", record, files)
    repository.refresh()
    return table


def _add_row(
    decoder: Decoder,
    probe: SavedProbe,
    example: dict[str, Any],
    ids: list[int],
    pushes: list[_Push],
    answers: list[list[int]],
) -> Future[list[dict[str, Any]]]:
    """Queue one example. For each push, its tokens from the read point on are computed again."""
    start, stop, push = example["token_start"], example["token_index"] + 1, pushes[0]

    def change(position: int, states: Any) -> Any:
        if push.unit is not None:
            read = states[max(0, start - position) : max(0, stop - position)]
            unit = torch.tensor(push.unit, dtype=torch.float32, device=states.device)
            amount = (
                -(read.float() @ unit)[:, None] if push.strength is None else push.strength * probe.spread
            )
            read.copy_(read.float() + amount * unit)
        return states

    def writer() -> Writer[list[dict[str, Any]]]:
        nonlocal push
        about, rows = {key: example[key] for key in ("dataset", "row", "group_id", "label")}, []
        yield ids
        for push in pushes:
            logits = yield Rewind(start, ids[start:])
            yes, no = answer_logprobs(logits, answers)
            answer = {"log_odds": float(no - yes), "answer_share": float(yes.exp() + no.exp())}
            rows.append({**about, "direction": push.direction, "strength": push.strength, **answer})
        return rows

    return decoder.add(writer(), [Hook(probe.layer, probe.site, change)])


def _rows(snapshot: Snapshot, probe: SavedProbe, asked: SteerOptions) -> LocalSelection:
    trained = probe.training["query"]
    conditions = [
        f"({sql}\n)" for sql in (None if asked.test else trained["train_where"], asked.test_where) if sql
    ]
    selection = select(
        snapshot,
        asked.test or trained["train"],
        dataset=None if asked.test else ",".join(item["dataset"] for item in probe.training["datasets"]),
        model=model_in(probe, snapshot.datasets),
        where=" AND ".join(conditions) or None,
    )
    for dataset in selection.datasets:
        check_space(probe, dataset.model, dataset.space)
        if not dataset.states.prompt:
            raise InputError(
                f"{dataset.title} was made elsewhere, so the model cannot run it. Choose another --test."
            )
    if len(selection) < 2:
        raise InputError(
            f"Steering needs at least two rows, and {len(selection)} are chosen. Loosen --test-where."
        )
    return selection


def _pushes(probe: SavedProbe, asked: SteerOptions) -> list[_Push]:
    probe.threshold_for(repeated=False)  # the question that is put to the model has two answers
    if probe.scores_chains:
        raise InputError(
            f"Probe {probe.name!r} scores whole chains, and steering pushes one read point. Use a probe of rows."
        )
    if not (direction := direction_of(probe)).any():
        raise InputError(
            f"Probe {probe.name!r} has no direction: its training states were all equal. Use another layer."
        )
    drawn = np.random.default_rng([asked.seed, 1]).normal(size=(asked.directions, probe.width))
    directions = {
        "probe": direction,
        **{f"random {i}": vector for i, vector in enumerate(drawn, start=1)},
    }
    strengths = [*sorted({0.0, *asked.strengths}), None]
    return [_Push("untouched", 0.0, None)] + [
        _Push(name, strength, vector / np.linalg.norm(vector))
        for name, vector in directions.items()
        for strength in strengths
        if strength != 0 or name == "probe"
    ]


def _prefixes(
    snapshot: Snapshot, selection: LocalSelection, examples: list[dict[str, Any]], tokenizer: Any
) -> Iterator[list[int]]:
    """Each example's tokens up to its read point, exactly as they were when it was stored."""
    chains = {
        (dataset.name, chain["chain_id"]): (chain, dataset.states.prompt["chat"])
        for dataset in selection.datasets
        for chain in snapshot.chains(dataset).select(["chain_id", "prompt", "tokens_hash"]).to_pylist()
    }
    hashes = {chains[example["dataset"], example["chain_id"]][0]["tokens_hash"] for example in examples}
    stored = {
        key: ids for item in selection.datasets for key, ids in stored_ids(snapshot, item, hashes).items()
    }
    for example in examples:
        chain, is_chat = chains[example["dataset"], example["chain_id"]]
        if chain["tokens_hash"] in stored:
            ids = np.array(stored[chain["tokens_hash"]], dtype=np.int32)
        else:
            ids = tokenise([Prompt(chain["prompt"], [], [], is_chat)], tokenizer)[0].ids
        if tokens_hash(ids) != chain["tokens_hash"]:
            raise InputError(
                f"Chain {example['chain_id']} of {example['dataset']} does not tokenise as it did when it was "
                "stored. Steer data that was given as text, with the same tokenizer."
            )
        yield ids[: example["token_index"] + 1].tolist()
