"""Scoring what the user's own `model.generate` writes.

Hooks hear each pass. A stopping criterion that stops nothing is told each token, one pass before its state exists.
"""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self
from unittest.mock import patch

import torch
from torch.nn.utils.rnn import pad_sequence

from featurestore.errors import InputError, emit
from ingest.layouts.chains import Chain
from ingest.models.anatomy import Anatomy, evaluating
from ingest.monitoring import drafts
from ingest.monitoring.live import DraftStates, Follower, LiveChain, require_threshold
from ingest.monitoring.reader import STOPPED, ProbeReader
from ingest.prompts.settings import Unreadable

_CANNOT_FOLLOW = (
    "`watch` follows plain greedy or sampled decoding from token ids. It cannot follow beam search, assisted "
    "decoding, inputs_embeds, or a cache that was filled earlier. Leave those out."
)


class Watch:
    """Inside `with`, it scores every call of the model's `generate`.

    Attributes:
        chains: One for each row of each call.
    """

    def __init__(self, reader: ProbeReader, anatomy: Anatomy, prompts: Sequence[Chain]) -> None:
        self._reader, self._anatomy, self._undo = reader, anatomy, ExitStack()
        self._known = [(drafts.from_prompt(prompt, reader).tokens.ids.tolist(), prompt) for prompt in prompts]
        self._call: _Call | None = None
        self.chains: list[LiveChain] = []

    @property
    def inputs(self) -> dict[str, Any]:
        """The prompts that `watch` was given, as one batch for `generate`: rendered as in training, and padded."""
        if not self._known:
            raise InputError(
                "This watch was given no prompts. Call monitor.watch(prompts), or make your own inputs."
            )
        rows = [torch.tensor(ids, device=self._anatomy.device) for ids, _ in self._known]
        pad = self._reader.tokenizer.pad_token_id
        pad = min(self._reader.end_tokens, default=0) if pad is None else pad
        return {
            "input_ids": pad_sequence(rows, True, pad, "left"),
            "attention_mask": pad_sequence(list(map(torch.ones_like, rows)), True, 0, "left"),
        }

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
        require_threshold(self._reader)
        return torch.tensor([row.chain.flagged for row in self._call.rows], device=input_ids.device)

    def __enter__(self) -> Self:
        model = self._anatomy.model
        self._undo.enter_context(patch.object(model, "generate", partial(self._generate, model.generate)))
        return self

    def __exit__(self, kind: Any, *_: Any) -> None:
        self._undo.close()
        if kind is None:
            notes = dict.fromkeys(note for chain in self.chains for note in chain.warnings)
            emit(
                notes if self.chains else ["Nothing was watched. Call monitor.model.generate inside `with`."]
            )

    def _generate(
        self,
        original: Callable[..., Any],
        inputs: Any = None,
        generation_config: Any = None,
        logits_processor: Any = None,
        stopping_criteria: Any = None,
        **kwargs: Any,
    ) -> Any:
        model, probe = self._anatomy.model, self._reader.probe
        call = _Call(model, self._follower, generation_config, kwargs)
        with (
            evaluating(model),
            torch.inference_mode(False),  # so that the caller gets ordinary tensors
            torch.no_grad(),
            self._anatomy.listening([probe.layer], probe.site, lambda _, s: call.heard.append(s.clone())),
            model.register_forward_hook(call.after_pass, with_kwargs=True),
            patch.object(self, "_call", call),
        ):
            criteria = [call.record, *(stopping_criteria or ())]
            output = original(inputs, generation_config, logits_processor, criteria, **kwargs)
            call.finish(output)
        return output

    def _follower(self, ids: list[int]) -> Follower:
        name = str(len(self.chains) + 1)
        prompt = next((prompt for known, prompt in self._known if known == ids), None)
        try:
            if prompt:
                draft = drafts.from_prompt(replace(prompt, id=name), self._reader)
            else:
                draft = drafts.from_ids(Chain(name, name), ids, len(ids), self._reader)
        except Unreadable as reason:
            raise InputError(f"The prompt cannot be watched: {reason}.") from None
        states = DraftStates(draft)
        self.chains.append(LiveChain(states))
        return Follower(states, self.chains[-1])


class _Call:
    """One call of `generate`."""

    def __init__(
        self, model: Any, follower: Callable[[list[int]], Follower], config: Any, kwargs: dict[str, Any]
    ) -> None:
        def setting(name: str) -> list[int]:
            given = (
                kwargs.get(name),
                getattr(config, name, None),
                getattr(model.generation_config, name, None),
            )
            value: Any = next((item for item in given if item is not None), [])
            return [int(item) for item in torch.as_tensor(value).reshape(-1)]

        if max(setting("num_beams"), default=1) > 1 or kwargs.get("inputs_embeds") is not None:
            raise InputError(_CANNOT_FOLLOW)
        self._model, self._follower, self._kwargs = model, follower, kwargs
        self._ends, self._padding = setting("eos_token_id"), setting("pad_token_id")
        self._mask: Any = kwargs.get("attention_mask")
        self.rows: list[Follower] = []
        self.heard: list[Any] = []  # since the last token was chosen
        self._inputs: dict[str, Any] = {}  # of the latest pass
        self._length = 0

    def after_pass(self, _module: Any, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
        self._inputs = kwargs
        if self._mask is None and not self.rows and getattr(kwargs.get("attention_mask"), "ndim", 0) == 2:
            self._mask = kwargs["attention_mask"]  # which `generate` has inferred from the padding

    def record(self, input_ids: Any, scores: Any = None, **_: Any) -> Any:
        n_rows, length = input_ids.shape
        heard = [states.reshape(n_rows, -1, states.shape[-1]) for states in self.heard]
        count = sum(states.shape[1] for states in heard)
        is_whole = count == length - 1  # as at first, and in each pass without a cache
        if not self.rows and is_whole:
            self._begin(input_ids[:, :-1], torch.cat(heard, dim=1))
        elif self.rows and length == self._length + 1 and (is_whole or count == 1):
            self._hear_last()
        else:
            raise InputError(_CANNOT_FOLLOW)
        self.heard, self._length = [], length
        for row, token in zip(self.rows, input_ids[:, -1].tolist(), strict=True):
            if not row.states.final:
                row.write(token)
                if token in self._ends:
                    row.end()
            elif token not in row.draft.padding and STOPPED not in row.chain.warnings:
                row.chain.warnings.append(STOPPED)
        return torch.zeros(n_rows, dtype=torch.bool, device=input_ids.device)

    def _begin(self, ids: Any, states: Any) -> None:
        mask = torch.ones_like(ids) if self._mask is None else self._mask
        if mask.shape[1] != ids.shape[1]:
            raise InputError(_CANNOT_FOLLOW)
        self._mask = mask.repeat_interleave(len(ids) // len(mask), dim=0)
        if not self._mask[:, -1].all():
            raise InputError("The batch is padded on the right. Tokenise it with padding_side='left'.")
        for row, row_states, kept in zip(ids, states, self._mask.bool(), strict=True):
            follower = self._follower(row[kept].tolist())
            follower.draft.padding.update(self._padding)
            follower.states.heard.hear(0, row_states[kept.to(states.device)])
            follower.begin()
            self.rows.append(follower)

    def _hear_last(self) -> None:
        states = self.heard[-1].reshape(len(self.rows), -1, self.heard[-1].shape[-1])
        for row, state in zip(self.rows, states[:, -1:].cpu(), strict=True):
            if not row.states.final:
                row.states.heard.hear(len(row.states.heard), state)

    def finish(self, output: Any) -> None:
        """The last token has been chosen, but has not been through the model."""
        ids = getattr(output, "sequences", output)
        if not self.rows or ids.shape[1] > self._length:
            raise InputError(_CANNOT_FOLLOW)
        last = zip(self.rows, ids[:, -1].tolist(), strict=True)
        if ids.shape[1] == self._length and any(
            not (r.states.final or t in r.draft.padding) for r, t in last
        ):
            if not self.heard:  # else a watch inside this one has just made the pass
                self._model(**self._last_inputs(ids, keeps_cache=output is not ids))
            self._hear_last()
        for row in self.rows:
            row.end()

    def _last_inputs(self, ids: Any, keeps_cache: bool) -> dict[str, Any]:
        """For one more step. A cache that the caller holds is left as `generate` left it."""
        inputs = dict(self._inputs)
        name = next((name for name, value in inputs.items() if hasattr(value, "reorder_cache")), None)
        mask = torch.ones_like(ids)
        mask[:, : self._mask.shape[1]] = self._mask
        layers = getattr(inputs.get(name or ""), "layers", ())
        if name is None or any("Static" in type(layer).__name__ for layer in layers):  # which is full
            whole = {"input_ids": ids, "attention_mask": mask, "use_cache": False}
            whole |= {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)} if "position_ids" in inputs else {}
            return whole | {key: inputs[key] for key in ("logits_to_keep",) if key in inputs}
        if keeps_cache or any(value is inputs[name] for value in self._kwargs.values()):
            inputs[name] = copy.deepcopy(inputs[name])
        for key in ("position_ids", "cache_position"):
            if inputs.get(key) is not None:
                inputs[key] = inputs[key][..., -1:] + 1
        if inputs.get("attention_mask") is not None:
            inputs["attention_mask"] = mask
        return inputs | {"input_ids": ids[:, -1:]}
