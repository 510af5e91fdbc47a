"""`ingest steer`: push the states along a probe's direction, and ask the model whether the step is right."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch

from featurestore.disk.entries import to_parquet
from featurestore.disk.writing import write_derived
from featurestore.errors import ConflictError, InputError, NotFiniteError
from featurestore.opening import open_local
from featurestore.options import takes
from featurestore.probes import Doubles, SavedProbe
from featurestore.progress import progress
from featurestore.selection import LocalSelection, select
from featurestore.snapshot import Snapshot
from ingest import loading, probed_model
from ingest.anatomy import Anatomy
from ingest.options import SteerOptions
from ingest.prompts import Prompt
from ingest.tokens import tokenise, tokens_hash


class _Push(NamedTuple):
    direction: str  # probe, or random and a number
    unit: Doubles
    strength: float | None  # None projects the direction out


@takes(SteerOptions)
def steer(*, store: Any = None, model: Any = None, tokenizer: Any = None, **options: Any) -> pa.Table:
    """Add a saved probe's direction at its layer and read token, or project it out, and store the effect.

    The effect is on the log-odds of "no" against "yes". Returns every measurement, with a null strength for
    projecting out; `analyses.steering` makes
    the curve from them.
    """
    asked, opened = SteerOptions.of(options), open_local(store)
    entry, probe = opened.probes._entry(asked.probe), opened.probes[asked.probe]
    snapshot = opened._snapshot()
    settings = asked.model_dump(exclude={"device", "model", "replace"})
    earlier = snapshot.entries(kind="steering", of=entry).values()
    if any(record["options"] != settings for record in earlier) and not asked.replace:
        raise ConflictError(
            f"Probe {probe.name!r} has a steering measurement with other options, and a probe keeps one. "
            "Pass --replace, or save the probe under a second name."
        )
    selection = _rows(snapshot, probe, asked)
    pushes = _pushes(probe, asked)
    weights, tokenizer = probed_model.load(probe, model, tokenizer, asked.device)
    loading.require_head(weights)
    steerer = _Steerer(weights, tokenizer, probe)
    question = tokenizer(f"\nQuestion: {asked.question}\nAnswer:", add_special_tokens=False)["input_ids"]
    places = np.sort(np.random.default_rng([asked.seed, 0]).permutation(len(selection))[: asked.n])
    examples = selection.meta.take(places).to_pylist()
    inputs = [[*ids, *question] for ids in _prefixes(snapshot, selection, examples, tokenizer)]
    if (context := loading.shape_of(weights.config).context) and max(map(len, inputs)) > context:
        raise InputError(
            f"With the question, a chain is past the model's context of {context} tokens. Use --test-where."
        )
    measured = []
    with loading.evaluating(weights), progress("Steering", len(examples), "rows") as advance:
        for example, ids in zip(examples, inputs, strict=True):
            about = {key: example[key] for key in ("dataset", "row", "group_id", "label")}
            tokens = slice(example["token_start"], example["token_index"] + 1)
            measured += [{**about, **found} for found in steerer.measure(ids, tokens, pushes)]
            advance(1)
    table = pa.Table.from_pylist(measured)
    if not np.isfinite(table["log_odds"].to_numpy()).all():
        raise NotFiniteError("The steered model's answers are NaN or infinite. Choose smaller --strengths.")
    record = {
        "options": settings,
        "test": asked.test or probe.training["query"]["train"],
        "datasets": [item.provenance() for item in selection.datasets],
    }
    files = {"steering.parquet": to_parquet(table)}
    write_derived(snapshot.storage, f"the steering of probe {probe.name!r}", "steering", entry, record, files)
    opened._committed()
    return table


def _rows(snapshot: Snapshot, probe: SavedProbe, asked: SteerOptions) -> LocalSelection:
    own = {} if asked.test else probe.training["query"]
    conditions = [f"({sql}\n)" for sql in (own.get("train_where"), asked.test_where) if sql]
    selection = select(
        snapshot,
        asked.test or own["train"],
        dataset=None if asked.test else ",".join(item["dataset"] for item in probe.training["datasets"]),
        model=probe._model_in(snapshot.datasets),
        where=" AND ".join(conditions) or None,
    )
    for dataset in selection.datasets:
        probe._check_model(dataset.model, dataset.states["weights_id"], dataset.states["site"])
        if not dataset.states["prompt"]:
            raise InputError(
                f"{dataset.title} was made elsewhere, so the model cannot run it. Choose another --test."
            )
    if len(selection) < 2:
        raise InputError(
            f"Steering needs at least two rows, and {len(selection)} are chosen. Loosen --test-where."
        )
    if probe.site == "residual" and probe.layer == selection.datasets[0].states["last_layer"]:
        raise InputError(
            f"Layer {probe.layer} is the model's last, so no later token can see a change there. "
            "Fit the probe at a lower layer."
        )
    return selection


def _pushes(probe: SavedProbe, asked: SteerOptions) -> list[_Push]:
    if not probe.direction.any():
        raise InputError(
            f"Probe {probe.name!r} has no direction: its training states were all equal. Use another layer."
        )
    drawn = np.random.default_rng([asked.seed, 1]).normal(size=(asked.directions, len(probe.direction)))
    directions = {
        "probe": probe.direction,
        **{f"random {i}": vector for i, vector in enumerate(drawn, start=1)},
    }
    strengths = [*sorted({0.0, *asked.strengths}), None]
    return [
        _Push(name, vector / np.linalg.norm(vector), strength)
        for name, vector in directions.items()
        for strength in strengths
        if strength != 0 or name == "probe"
    ]


def _prefixes(
    snapshot: Snapshot, selection: LocalSelection, examples: list[dict[str, Any]], tokenizer: Any
) -> Iterator[list[int]]:
    """Each example's tokens up to its read point, exactly as they were when it was stored."""
    chains = {
        (dataset.name, chain["chain_id"]): (chain, dataset.states["prompt"]["chat"])
        for dataset in selection.datasets
        for chain in snapshot.chains(dataset).select(["chain_id", "prompt", "tokens_hash"]).to_pylist()
    }
    for example in examples:
        chain, is_chat = chains[example["dataset"], example["chain_id"]]
        ids = tokenise([Prompt(chain["prompt"], [], [], is_chat)], tokenizer)[0].ids
        if tokens_hash(ids) != chain["tokens_hash"]:
            raise InputError(
                f"Chain {example['chain_id']} of {example['dataset']} does not tokenise as it did when it was "
                "stored. Steer data that was given as text, with the same tokenizer."
            )
        yield ids[: example["token_index"] + 1].tolist()


def _first_tokens(tokenizer: Any, word: str) -> set[int]:
    """The tokens with which the word's usual spellings begin."""
    spellings = [space + form for space in ("", " ") for form in (word, word.title(), word.upper())]
    firsts = {tokenizer(text, add_special_tokens=False)["input_ids"][0] for text in spellings}
    whole = {token for token in firsts if tokenizer.decode([token]).strip().lower() == word}
    return whole or {token for token in firsts if tokenizer.decode([token]).strip()}


class _Steerer:
    """Every pass over a row has the same shape, so that strength zero gives the untouched model's very bits."""

    def __init__(self, model: Any, tokenizer: Any, probe: SavedProbe) -> None:
        self.anatomy, self.probe = Anatomy(model), probe
        self.device = model.get_input_embeddings().weight.device
        yes, no = _first_tokens(tokenizer, "yes"), _first_tokens(tokenizer, "no")
        self.yes, self.no = sorted(yes - no), sorted(no - yes)
        if not (self.yes and self.no):
            raise InputError(
                "This tokenizer begins yes and no with the same tokens, so the answer cannot be read."
            )
        self._below = list(self.anatomy.blocks)[: probe.layer - (probe.site != "residual")]

    def _answer(self, ids: Any) -> dict[str, float]:
        logits = self.anatomy.model(input_ids=ids, use_cache=False, logits_to_keep=1).logits
        logs = logits[0, -1].cpu().double().log_softmax(-1)
        yes, no = logs[self.yes].logsumexp(0), logs[self.no].logsumexp(0)
        return {"log_odds": float(no - yes), "answer_share": float(yes.exp() + no.exp())}

    def _pushed(self, ids: Any, tokens: slice, push: _Push) -> dict[str, float]:
        def change(_: int, states: Any) -> Any:
            states = states.clone()
            own = states.view(-1, states.shape[-1])[tokens]
            unit = torch.tensor(push.unit, dtype=torch.float32, device=states.device)
            amount = (
                -(own.float() @ unit)[:, None] if push.strength is None else push.strength * self.probe.spread
            )
            own.copy_(own.float() + amount * unit)
            return states

        with self.anatomy.listening([self.probe.layer], self.probe.site, change):
            return self._answer(ids)

    @contextmanager
    def _replaying(self, outputs: list[Any]) -> Iterator[None]:
        """Blocks below the change give what they gave the untouched model, and cost nothing."""
        with ExitStack() as patches:
            for block, output in zip(self._below, outputs, strict=True):
                patches.enter_context(patch.object(block, "forward", lambda *_, kept=output, **__: kept))
            yield

    def measure(self, input_ids: list[int], tokens: slice, pushes: list[_Push]) -> list[dict[str, Any]]:
        ids, outputs = torch.tensor([input_ids], device=self.device), []
        with ExitStack() as hooks:
            for block in self._below:
                hooks.enter_context(
                    block.register_forward_hook(lambda _m, _a, output: outputs.append(output))
                )
            untouched = self._answer(ids)
        with ExitStack() as replay:
            replay.enter_context(self._replaying(outputs))
            try:
                is_same = self._answer(ids) == untouched
            except (KeyError, IndexError, TypeError):
                is_same = False
            if not is_same:  # as where upper blocks share lower ones' keys and values
                replay.close()
            found = [self._pushed(ids, tokens, push) for push in pushes]
        rows = [
            {"direction": p.direction, "strength": p.strength, **own}
            for p, own in zip(pushes, found, strict=True)
        ]
        return [{"direction": "untouched", "strength": 0.0, **untouched}, *rows]
