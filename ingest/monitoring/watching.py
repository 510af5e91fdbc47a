"""Scoring what the user's own `model.generate` writes.

Hooks hear each pass. A stopping criterion that stops nothing is told each token, one pass before its state exists.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Self
from unittest.mock import patch

import torch

from featurestore.errors import InputError, emit
from ingest.models.anatomy import Anatomy
from ingest.models.inference import evaluating
from ingest.monitoring import openings
from ingest.monitoring.following import Follower, require_threshold
from ingest.monitoring.live import LiveChain
from ingest.monitoring.openings import Opening
from ingest.monitoring.reading import STOPPED, Reading
from ingest.prompts.settings import Unreadable

_CANNOT_FOLLOW = (
    "`watch` follows plain greedy or sampled decoding from token ids. It cannot follow beam search, assisted "
    "decoding, inputs_embeds, or a cache that was filled earlier. Leave those out."
)
_UNUSED = "Nothing was watched. Call monitor.model.generate inside the `with` block."


class Watch:
    """Inside `with`, it scores every call of the model's `generate`. `chains` has each row of each call."""

    chains: list[LiveChain]

    def __init__(self, reading: Reading, anatomy: Anatomy, known: Sequence[Opening]) -> None:
        self._reading, self._anatomy, self._known = reading, anatomy, known
        self._call: _Call | None = None
        self._undo = ExitStack()
        self.chains = []

    @property
    def inputs(self) -> dict[str, Any]:
        """The prompts that `watch` was given, as one batch for `generate`: rendered as in training, and padded."""
        if not self._known:
            raise InputError(
                "This watch was given no prompts. Call monitor.watch(prompts), or make your own inputs."
            )
        rows = [opening.tokens.ids.tolist() for opening in self._known]
        pad, width = self._reading.tokenizer.pad_token_id, max(map(len, rows))
        pad = min(self._reading.end_tokens, default=0) if pad is None else pad
        columns = {
            "input_ids": [[pad] * (width - len(row)) + row for row in rows],
            "attention_mask": [[0] * (width - len(row)) + [1] * len(row) for row in rows],
        }
        return {name: torch.tensor(values, device=self._anatomy.device) for name, values in columns.items()}

    @property
    def scores(self) -> list[float | None]:
        """Each chain's latest score."""
        return [chain.score for chain in self.chains]

    @property
    def flagged(self) -> list[bool | None]:
        """Whether each chain has passed the live threshold."""
        return [chain.flagged for chain in self.chains]

    def stop_on_flag(self, input_ids: Any, scores: Any = None, **kwargs: Any) -> Any:
        """A stopping criterion for `generate`. It ends a row one token after the one that raised its flag."""
        if self._call is None:
            raise InputError(
                "stop_on_flag works only in a call of monitor.model.generate inside `with monitor.watch()`."
            )
        require_threshold(self._reading)
        return torch.tensor([row.flagged for row in self._call.rows], device=input_ids.device)

    def __enter__(self) -> Self:
        model, probe, original = self._anatomy.model, self._reading.probe, self._anatomy.model.generate

        def generate(
            inputs: Any = None,
            generation_config: Any = None,
            logits_processor: Any = None,
            stopping_criteria: Any = None,
            **kwargs: Any,
        ) -> Any:
            call = _Call(self._reading, self._anatomy, self._follower, generation_config, kwargs)
            with (
                evaluating(model),
                torch.inference_mode(False),  # so that the caller gets ordinary tensors
                torch.no_grad(),
                self._anatomy.listening([probe.layer], probe.site, call.hear),
                model.register_forward_hook(call.after_pass, with_kwargs=True),
                patch.object(self, "_call", call),
            ):
                criteria = [call.record, *(stopping_criteria or ())]
                output = original(inputs, generation_config, logits_processor, criteria, **kwargs)
                call.finish(output)
            return output

        self._undo.enter_context(patch.object(model, "generate", generate))
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._undo.close()
        if kind is None:
            notes = dict.fromkeys(note for chain in self.chains for note in chain.warnings)
            emit(notes if self.chains else [_UNUSED])

    def _follower(self, ids: list[int], padding: set[int]) -> Follower:
        fitting = (known for known in self._known if known.tokens.ids.tolist() == ids)
        try:
            opening = next(fitting, None) or openings.from_ids(ids, len(ids), self._reading)
        except Unreadable as reason:
            raise InputError(f"The prompt cannot be watched: {reason}.") from None
        follower = Follower(opening, self._reading, str(len(self.chains) + 1), padding)
        self.chains.append(LiveChain(follower))
        return follower


class _Call:
    """One call of `generate`."""

    def __init__(
        self,
        reading: Reading,
        anatomy: Anatomy,
        follower: Callable[[list[int], set[int]], Follower],
        config: Any,
        kwargs: dict[str, Any],
    ) -> None:
        def setting(name: str) -> list[int]:
            given = (
                kwargs.get(name),
                *(getattr(c, name, None) for c in (config, anatomy.model.generation_config)),
            )
            value: Any = next((item for item in given if item is not None), [])
            return [int(item) for item in torch.as_tensor(value).reshape(-1)]

        if max(setting("num_beams"), default=1) > 1 or kwargs.get("inputs_embeds") is not None:
            raise InputError(_CANNOT_FOLLOW)
        self._anatomy, self._width, self._follower = anatomy, reading.probe.width, follower
        self._ends, self._mask = set(setting("eos_token_id")), kwargs.get("attention_mask")
        self._padding = {*setting("pad_token_id"), *reading.end_tokens}
        self._given = [id(value) for value in kwargs.values()]
        self.rows: list[Follower] = []
        self._heard: list[Any] = []
        self._inputs: dict[str, Any] = {}  # of the latest pass
        self._tokens: list[int] = []  # chosen, and not yet through the model
        self._length = 0

    def hear(self, _: int, states: Any) -> None:
        self._heard.append(states.clone())

    def after_pass(self, _module: Any, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
        self._inputs = kwargs
        if self._mask is None and not self.rows and getattr(kwargs.get("attention_mask"), "ndim", 0) == 2:
            self._mask = kwargs["attention_mask"]  # which `generate` has inferred from the padding

    def record(self, input_ids: Any, scores: Any = None, **_: Any) -> Any:
        n_rows, length = input_ids.shape
        heard = [states.reshape(n_rows, -1, self._width) for states in self._heard]
        count, self._heard = sum(states.shape[1] for states in heard), []
        is_whole = count == length - 1  # as at first, and in each pass without a cache
        if not self.rows and is_whole:
            self._begin(input_ids[:, :-1], torch.cat(heard, dim=1))
        elif self.rows and length == self._length + 1 and (is_whole or count == 1):
            self._add(heard[-1][:, -1:])
        else:
            raise InputError(_CANNOT_FOLLOW)
        self._tokens, self._length = input_ids[:, -1].tolist(), length
        for row, token in zip(self.rows, self._tokens, strict=True):
            if not row.finished:
                row.write(token)
                if token in self._ends:
                    row.end()
            elif token not in self._padding and STOPPED not in row.warnings:
                row.warnings.append(STOPPED)
        return torch.zeros(n_rows, dtype=torch.bool, device=input_ids.device)

    def _begin(self, ids: Any, states: Any) -> None:
        mask = torch.ones_like(ids) if self._mask is None else self._mask
        if mask.shape[1] != ids.shape[1]:
            raise InputError(_CANNOT_FOLLOW)
        masks = mask.repeat_interleave(len(ids) // len(mask), dim=0).bool()
        if not masks[:, -1].all():
            raise InputError("The batch is padded on the right. Tokenise it with padding_side='left'.")
        for row, row_states, kept in zip(ids, states, masks, strict=True):
            prompt = row[kept].tolist()
            follower = self._follower(prompt, self._padding)
            follower.hear(0, row_states[kept.to(states.device)])
            follower.begin(prompt[follower.prompt_tokens :])
            self.rows.append(follower)

    def _add(self, states: Any) -> None:
        for row, state in zip(self.rows, states.cpu(), strict=True):
            if not row.finished:
                row.hear(row.n_heard, state)

    def finish(self, output: Any) -> None:
        """The last token has been chosen, but has not been through the model."""
        ids = getattr(output, "sequences", output)
        if not self.rows or ids.shape[1] > self._length:
            raise InputError(_CANNOT_FOLLOW)
        tokens = zip(self.rows, self._tokens, strict=True)
        if ids.shape[1] == self._length and any(not r.finished and t not in self._padding for r, t in tokens):
            if not self._heard:  # else a watch inside this one has just made the pass
                self._anatomy.model(**self._last_inputs(ids, keeps_cache=output is not ids))
            self._add(self._heard[-1].reshape(len(ids), -1, self._width)[:, -1:])
        for row in self.rows:
            row.end()

    def _last_inputs(self, ids: Any, keeps_cache: bool) -> dict[str, Any]:
        """For one more step. A cache that the caller holds is left as `generate` left it."""
        inputs = dict(self._inputs)
        name = next((name for name, value in inputs.items() if hasattr(value, "reorder_cache")), None)
        mask = torch.ones_like(ids)
        if self._mask is not None:
            mask[:, : self._mask.shape[1]] = self._mask.repeat_interleave(len(ids) // len(self._mask), dim=0)
        layers = getattr(inputs.get(name or ""), "layers", ())
        if name is None or any("Static" in type(layer).__name__ for layer in layers):  # which is full
            whole = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
            whole |= {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if "position_ids" in inputs else {}
            return whole | {key: inputs[key] for key in ("logits_to_keep",) if key in inputs}
        if keeps_cache or id(inputs[name]) in self._given:
            inputs[name] = copy.deepcopy(inputs[name])
        for key in ("position_ids", "cache_position"):
            if inputs.get(key) is not None:
                inputs[key] = inputs[key][..., -1:] + 1
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = mask
        return inputs | {"input_ids": ids[:, -1:]}
