"""Batching for any model, with its own cache: all rows of a batch are always at the same position.

While a long prompt is still being fed, a token a pass, the shorter ones are already answered. Nothing is padded, so
recurrent layers and position biases need no special care.
"""

import inspect
from typing import Any

import torch

from ingest.forward.batching.rows import Batcher, Limits, Output, Row, Span
from ingest.models.anatomy import Anatomy
from ingest.models.shapes import rescaled_past

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by version and architecture
_SPREAD = 32  # tokens by which the prompts of a batch may differ in length


class Lockstep(Batcher):
    def __init__(self, anatomy: Anatomy, limits: Limits) -> None:
        super().__init__(anatomy, limits)
        config, takes = anatomy.config, inspect.signature(anatomy.model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        heads = getattr(config, "num_attention_heads", None) or 1
        width = config.hidden_size * (getattr(config, "num_key_value_heads", None) or heads) // heads
        # Keys and values, as if every layer were attention, and as much again for the cache's own copying.
        self._token_bytes = 4 * anatomy.last_layer * width * anatomy.model.dtype.itemsize
        self.forget()

    def forget(self) -> None:
        self._cache: dict[str, Any] = {}  # under its argument's name, if the model has a usual one
        self._slots: dict[Row, int] = {}

    def step(self) -> list[Output]:
        if not self.running:
            self._gather()
        length = self.running[0].n_cached + 1 if self._slots else min(len(row.ids) for row in self.running)
        while len(self.running) > self._n_fitting(length):
            self.waiting.appendleft(self.running.pop())
        if length - 1 == rescaled_past(self.anatomy.config):
            self._cache = {}
        start = length - 1 if self._cache else 0
        # Several samples of one prompt share its pass.
        texts = {
            row: (tuple(row.ids[start:length]), row if start or row.hooks else None) for row in self.running
        }
        slots = {text: slot for slot, text in enumerate(dict.fromkeys(texts.values()))}
        before = [self._slots.get(row) for row in self.running]
        if self._cache and before != sorted(set(self._slots.values())):
            for cache in self._cache.values():
                cache.reorder_cache(torch.tensor(before, device=self.anatomy.device))
        self._slots = {row: slots[text] for row, text in texts.items()}
        count = length - start
        spans = [Span(row, start, slice(at * count, (at + 1) * count)) for row, at in self._slots.items()]
        ids = torch.tensor([ids for ids, _ in slots], device=self.anatomy.device)
        with self.hooked(spans) as states:
            output = self.anatomy.model(input_ids=ids, use_cache=True, **self._last_only, **self._cache)
        # Not `name in output`: some versions answer to all the names, and one cache would be reordered thrice.
        self._cache = {
            name: cache
            for name, cache in output.items()
            if name in _CACHE_NAMES and hasattr(cache, "reorder_cache")
        }
        for row in self.running:
            row.n_cached = length
        logits = output.logits[:, -1].float()
        return [
            Output(row, logits[self._slots[row]].clone(), states.get((row, places.stop - 1)))
            for row, _, places, _ in spans
            if len(row.ids) == length
        ]

    def _n_fitting(self, length: int) -> int:
        return max(1, min(self.limits.rows, self.limits.cache_bytes // (self._token_bytes * length)))

    def _gather(self) -> None:
        """The row that has waited longest, and others of like length."""
        self.forget()
        length = len(self.waiting[0].ids)
        most = min(self._n_fitting(2 * length), max(1, 16 * self.limits.prompt_tokens // length))
        self.running = [row for row in list(self.waiting) if abs(len(row.ids) - length) <= _SPREAD][:most]
        for row in self.running:
            self.waiting.remove(row)

    def rewound(self, row: Row, n_kept: int) -> None:
        if n_kept < row.n_cached:  # a recurrent state cannot be cut back
            self.running.remove(row)
            self.waiting.append(row)
