"""The forward pass. It takes the fastest layout that is seen to give the plain pass's states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from featurestore.disk.states import Floats
from featurestore.errors import FeatureStoreError, InputError
from ingest import packing
from ingest.anatomy import Anatomy
from ingest.devices import is_out_of_memory
from ingest.lanes import in_lanes, lane_count
from ingest.loading import evaluating
from ingest.packing import Batch, Item
from ingest.passes import Passes

# Relative L2 error of a row at a layer, past which a layout is rejected. The 16-bit bounds are twice the
# most that rounding gave a correct pass on real models, and under the 0.1 that wrong positions usually give.
# A needless rejection only costs time. docs/reading.md has the measurements.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
LAYOUTS = ("prefix trees", "padded batches", "one chain at a time")
_TREES, _PADDED, _PLAIN = range(3)
_MASKED_BLOCKS = {"full_attention", "sliding_attention", "chunked_attention"}


class _Rejected(Exception):
    """The layout does not give this model's states. The arguments are why, and the way that was tried."""


class Extractor:
    def __init__(
        self,
        model: Any,
        layers: Sequence[int],
        site: str,
        batch_tokens: int | None,
        say: Callable[[str], None],
    ) -> None:
        self.anatomy = Anatomy(model)
        self.layers, self.site, self.say = list(layers), site, say
        self.config = model.config.get_text_config()
        self._passes = Passes(self.anatomy, layers, site)
        self.device = self._passes.device
        self.budget = batch_tokens or (768 if self.device.type == "cpu" else 2048)
        self.layout = _TREES
        self._tolerance = TOLERANCE.get(model.dtype, TOLERANCE[torch.float32])
        # The longest chain and largest batch found right, for each way of computing a batch.
        self._found_right: dict[str, tuple[int, int]] = {}

    def run(
        self, items: Sequence[Item], out: Floats, advance: Callable[[int], None] = lambda _: None
    ) -> None:
        """Write each item's (layers, width) states to its rows of `out`, calling `advance` with row counts."""
        waiting = {id(item): item for item in items}
        self._respect_limits(max((len(item.ids) for item in items), default=0))
        with evaluating(self.anatomy.model), self._passes.ready():
            while waiting:
                try:
                    self._run_batches(waiting, out, advance)
                except _Rejected as rejected:
                    reason, way = rejected.args
                    if way == "direct":
                        self.say(f"Falling back from direct blocks to the model's own code: {reason}.")
                        self._passes.may_be_direct = False
                    else:
                        self._fall_back(self.layout + 1, reason)
                except (RuntimeError, MemoryError) as error:
                    if not is_out_of_memory(error):
                        raise
                    self._halve_budget(error)

    def check(self, item: Item) -> None:
        """Make sure of a chain that is longer than any seen so far."""
        if all(len(item.ids) > length for length, _ in self._found_right.values()):
            alone = Item(item.ids, item.starts[-1:], item.ends[-1:], np.zeros(1, dtype=np.int64))
            self.run([alone], np.empty((1, len(self.layers), self.config.hidden_size), dtype=np.float32))

    def _run_batches(self, waiting: dict[int, Item], out: Floats, advance: Callable[[int], None]) -> None:
        items = list(waiting.values())
        # A plain pass may change the model, as when a rotary scale follows the chain's length.
        lanes = 1 if self.layout == _PLAIN else lane_count(self.device)
        batches = self._batches(items, lanes)
        # The longest chain first, then by size, so that the first batches are the only ones to check.
        longest = max(len(item.ids) for item in items)
        batches.sort(key=lambda b: (max(len(item.ids) for item in b.items) < longest, -b.ids.size))

        def keep(batch: Batch, states: Any, copied: Any) -> None:
            if copied is not None:
                copied.synchronize()
            out[np.concatenate([item.rows for item in batch.items])] = states.float().numpy()
            for item in batch.items:
                del waiting[id(item)]
            advance(len(states))

        earlier = None
        with in_lanes(
            self._passes.plain if self.layout == _PLAIN else self._passes.fast, batches, lanes
        ) as results:
            for batch, result in zip(batches, results, strict=True):
                states = result() if self.layout == _PLAIN else self._checked(batch, result)
                on_its_way = (batch, *self._to_host(states))
                if earlier:  # on a GPU, this batch is running meanwhile
                    keep(*earlier)
                earlier = on_its_way
        if earlier:
            keep(*earlier)

    def _batches(self, items: list[Item], lanes: int) -> list[Batch]:
        if self.layout == _PLAIN:
            return [packing.whole(item) for item in items]
        if self.layout == _PADDED:
            return list(packing.padded(items, self.budget))
        return list(packing.trees(items, self.budget, lanes))

    def _to_host(self, states: Any) -> tuple[Any, Any]:
        """The states in main memory, and for CUDA the event at which their copy is complete."""
        if states.device.type != "cuda":
            return states.cpu(), None
        host = torch.empty(states.shape, dtype=states.dtype, pin_memory=True).copy_(states, non_blocking=True)
        return host, torch.cuda.current_stream(states.device).record_event()

    def _checked(self, batch: Batch, result: Callable[[], Any]) -> Any:
        """The batch's states. One that is larger, or has a longer chain, than any before is compared first."""
        lengths = [len(item.ids) for item in batch.items]
        way = self._passes.way(batch)
        length, size = self._found_right.get(way, (0, 0))
        if max(lengths) <= length and (way == "path" or batch.ids.size <= size):
            return result()
        try:
            states = result()
        except Exception as error:  # each architecture refuses a tree's mask in its own way
            if is_out_of_memory(error) or (isinstance(error, FeatureStoreError) and self.site != "residual"):
                raise
            raise _Rejected(f"the model does not accept them ({type(error).__name__})", way) from error
        stops = np.cumsum([len(item.rows) for item in batch.items])
        # The last chain lies farthest from its prefix and after the most strangers, so a fault shows there.
        for index in {int(np.argmax(lengths)), len(lengths) - 1}:
            item = batch.items[index]
            plain = self._passes.plain(packing.whole(item)).float()
            fast = states[stops[index] - len(item.rows) : stops[index]].float()
            error_size = ((fast - plain).norm(dim=-1) / plain.norm(dim=-1).clamp_min(1e-30)).max().item()
            if not error_size <= self._tolerance and plain.isfinite().all():
                raise _Rejected(f"their states differ from a plain pass by {error_size:.1e}", way)
        self._found_right[way] = max(length, *lengths), max(size, int(1.1 * batch.ids.size))
        return states

    def _respect_limits(self, length: int) -> None:
        """Rule out what is known to be wrong, since 16-bit rounding could hide it from the comparison."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope" and length > rope.get("original_max_position_embeddings", 0):
            self._fall_back(_PLAIN, "its rotary scale depends on a chain's whole length")
        if any(
            getattr(part, "alibi", False) for part in (self.config, getattr(self.config, "attn_config", None))
        ):
            self._fall_back(_PADDED, "its attention is biased by distance (ALiBi)")
        if set(getattr(self.config, "layer_types", None) or ()) - _MASKED_BLOCKS:
            self._fall_back(_PADDED, "some of its blocks are not attention, and ignore a mask")
        for name in ("sliding_window", "window_size", "attention_chunk_size"):
            if isinstance(window := getattr(self.config, name, None), int) and 0 < window < length:
                self._fall_back(_PADDED, f"a chain is longer than its attention window of {window} tokens")

    def _fall_back(self, layout: int, reason: str) -> None:
        if layout > self.layout:
            self.say(
                f"Falling back from {LAYOUTS[self.layout]} to {LAYOUTS[layout]} for this model: {reason}."
            )
            self.layout = layout
            self._found_right.clear()

    def _halve_budget(self, error: BaseException) -> None:
        if self.budget == 1:
            raise InputError(
                "The device runs out of memory on a single chain. Try --dtype bfloat16, --device spread, "
                "fewer --layers or shorter texts. Finished blocks are kept."
            ) from error
        self.budget //= 2
        self.say(f"Out of memory. Going on with {self.budget} tokens a batch.")
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
