"""Generating tokens for many prompts at once.

All rows of a batch are always at the same position: while a long prompt is still being fed, a token a pass, the
shorter ones are already answered. Nothing is padded, so recurrent layers and sliding windows need no special care.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from featurestore.errors import InputError
from ingest.forward.packing import shared_length
from ingest.models.devices import device_of, is_out_of_memory
from ingest.models.inference import evaluating, require_head

T = TypeVar("T")

# Yields the tokens that the model is to take next, first the prompt, and is sent the logits that follow them.
Writer = Generator[Sequence[int], Any, T]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by version and architecture
_PLAIN_CACHE_LAYERS = {"DynamicLayer", "DynamicSlidingWindowLayer"}
_CACHED_BATCHES = 16  # a batch's cache may hold this many times the tokens of a forward pass
_MOST_ROWS_ON_CPU, _MOST_ROWS_ON_GPU = 128, 512
_LEAST_SPREAD = 8  # tokens by which the prompts of a batch may differ in length, however short the responses


class Decoder:
    def __init__(self, model: Any, batch_tokens: int | None, say: Callable[[str], None]) -> None:
        require_head(model)
        self.model, self.say = model, say
        self.device = device_of(model.get_input_embeddings())
        self._budget = _CACHED_BATCHES * (batch_tokens or (768 if self.device.type == "cpu" else 4096))
        self._most_rows = _MOST_ROWS_ON_CPU if self.device.type == "cpu" else _MOST_ROWS_ON_GPU
        takes_keep = "logits_to_keep" in inspect.signature(model.forward).parameters
        self._last_only = {"logits_to_keep": 1} if takes_keep else {}
        rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
        # Past this length the rotary scale changes, and what is cached no longer holds.
        is_long = rope.get("rope_type") == "longrope"
        self._rescaled_at = rope.get("original_max_position_embeddings", 0) if is_long else None
        self._prefix: tuple[bytes, dict[str, Any]] = (b"", {})

    def run(self, work: Sequence[Callable[[], Writer[T]]], most_tokens: int) -> Iterator[dict[int, T]]:
        """What the writers return, by their place in `work`, a batch at a time.

        `work` makes the writers, so that a batch can begin again. `most_tokens` are expected to follow a prompt.
        """
        prompts = [np.array(next(make()), dtype=np.int32) for make in work]
        waiting = sorted(range(len(work)), key=lambda at: (-len(prompts[at]), prompts[at].tobytes()))
        shared = min((shared_length(prompts[0], prompt[:-1]) for prompt in prompts), default=0)
        while waiting:
            longest = len(prompts[waiting[0]])
            count = max(1, min(self._most_rows, self._budget // (longest + most_tokens)))
            batch = [
                at for at in waiting[:count] if longest - len(prompts[at]) <= max(_LEAST_SPREAD, most_tokens)
            ]
            try:
                with evaluating(self.model):
                    results = self._drive([work[at]() for at in batch], shared)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                self._make_room(len(batch), longest)
                continue
            del waiting[: len(batch)]
            yield dict(zip(batch, results, strict=True))

    def steps(self, prompt: Sequence[int]) -> Generator[Any, int, None]:
        """One chain at its caller's pace: yields logits, and is sent the next token. Advance it in `evaluating`."""
        ids, memory = list(prompt), dict[str, Any]()
        while True:
            logits, memory = self._pass([ids[-1:] if memory else ids], memory)
            if len(ids) == self._rescaled_at:
                memory = {}
            ids.append((yield logits[0]))

    def _make_room(self, n_rows: int, length: int) -> None:
        if n_rows == 1:
            raise InputError(
                f"The device runs out of memory on a single prompt of {length} tokens. Try --dtype bfloat16, "
                "--device spread or a lower --max-new-tokens. Finished responses are kept."
            )
        self._most_rows = n_rows // 2
        self.say(f"Out of memory. Going on with {self._most_rows} responses a batch.")

    def _drive(self, writers: list[Writer[T]], shared: int) -> list[T]:
        chains = [list(next(writer)) for writer in writers]
        results: dict[int, T] = {}
        length = min(map(len, chains))
        # Several samples of one prompt share its pass. `rows` says which row of the batch each writer has.
        distinct, inverse = np.unique([chain[:length] for chain in chains], axis=0, return_inverse=True)
        rows = dict(enumerate(inverse.ravel().tolist()))
        memory = self._after_prefix(distinct[0, :shared], len(distinct))
        logits, memory = self._pass(distinct[:, shared if memory else 0 :], memory)
        while True:
            for index, row in list(rows.items()):
                if len(chains[index]) == length:
                    try:
                        chains[index] += writers[index].send(logits[row])
                    except StopIteration as stop:
                        results[index] = stop.value
                        del rows[index]
            if not rows:
                return [results[index] for index in range(len(writers))]
            if length == self._rescaled_at:
                memory = {}
            if list(rows.values()) != list(range(len(logits))):
                self._select(memory, list(rows.values()))
            rows, length = {index: row for row, index in enumerate(rows)}, length + 1
            ids = [chains[index][length - 1 if memory else 0 : length] for index in rows]
            logits, memory = self._pass(ids, memory)

    def _after_prefix(self, prefix: Any, n_rows: int) -> dict[str, Any]:
        """The cache after the tokens that all prompts begin with, or none if a pass cannot go on from it."""
        if not len(prefix) or self._rescaled_at is not None:
            return {}
        if self._prefix[0] != prefix.tobytes():
            memory = self._pass(prefix[None], {})[1]
            # A recurrent layer may take only one token at a time once it has a state.
            layers = [layer for cache in memory.values() for layer in getattr(cache, "layers", [None])]
            is_plain = all(type(layer).__name__ in _PLAIN_CACHE_LAYERS for layer in layers)
            self._prefix = prefix.tobytes(), memory if is_plain else {}
        memory = copy.deepcopy(self._prefix[1])
        self._select(memory, [0] * n_rows)
        return memory

    def _select(self, memory: dict[str, Any], rows: list[int]) -> None:
        for cache in memory.values():
            cache.reorder_cache(torch.tensor(rows, device=self.device))

    def _pass(self, ids: Any, memory: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The logits after each row, and the model's cache under its argument's name, if it has a usual one."""
        inputs = torch.as_tensor(ids, dtype=torch.long, device=self.device)
        output = self.model(input_ids=inputs, use_cache=True, **self._last_only, **memory)
        # Not `name in output`: some versions answer to all the names, and one cache would be reordered thrice.
        caches = {name: cache for name, cache in output.items() if name in _CACHE_NAMES}
        usual = {name: cache for name, cache in caches.items() if hasattr(cache, "reorder_cache")}
        return output.logits[:, -1].float(), usual
