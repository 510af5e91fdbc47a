"""Attention over a prefix tree or a long chain, in memory that grows only linearly with its length.

In depth-first order, a run of tokens can see only itself and the ancestors of its first token. So the queries are
cut into tiles, and the model's own attention function is called on each tile with just those keys. Soft caps and
sinks therefore apply as usual, and so does a sliding window: the model's mask is asked about positions in the chain.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ingest.forward.packing import Batch, fixed_length
from ingest.models.anatomy import Anatomy, attention_kernel, with_attention_kernel

# The kernels that take any mask, each with the most queries × keys of a tile. `eager` holds that many for each head.
_TILE_AREA = {"sdpa": 2**26, "eager": 2**22}
_FEWEST_QUERIES = 64
_KEPT_MASK_VALUES = 2**24
_MOST_FOLDED_QUERIES = 32


# Is given the model's own attention, as a function of (query, key, value, mask), and a layer's query, key and value.
# It takes (sequences, heads, tokens, width), and returns (sequences, tokens, heads, width).
Attend = Callable[[Callable[..., Any], Any, Any, Any], Any]
# Makes that from what the model asks of a mask. Without one, attention is the model's own.
_replacement = ContextVar[Callable[[dict[str, Any]], Attend] | None]("attention", default=None)


def can_tile(anatomy: Anatomy) -> bool:
    """Whether the model takes its attention function from transformers' registry."""
    code = sys.modules[type(anatomy.decoder).__module__]
    return attention_kernel(anatomy.model) in _TILE_AREA and hasattr(code, "eager_attention_forward")


@contextmanager
def replaced(model: Any, make: Callable[[dict[str, Any]], Attend]) -> Iterator[None]:
    """For this thread's pass."""
    token = _replacement.set(make)
    try:
        with with_attention_kernel(model, f"tiled_{attention_kernel(model)}"):
            yield
    finally:
        _replacement.reset(token)


def additive_mask(asked: dict[str, Any], queries: Any, keys: Any, may_see: Any) -> Any:
    """What the model's own mask adds to the scores, given the positions of queries and keys in their chains."""
    first, dtype = queries.new_zeros(1, 1), asked["dtype"]  # sequence and head
    is_seen = may_see & asked["mask_function"](first, first, queries, keys)
    return torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)


class TiledMask:
    """What the model passes to its attention in place of a mask of tokens × tokens."""

    def __init__(self, batch: Batch, fixed_lengths: bool, asked: dict[str, Any]) -> None:
        self._kernel, self._asked, self._fixed_lengths = asked["kernel"], asked, fixed_lengths
        self._device, size = torch.device(asked["device"]), batch.ids.shape[1]
        self._ends = np.full(size, size) if batch.subtree_ends is None else batch.subtree_ends
        self._positions = np.arange(size) if batch.positions is None else batch.positions
        self._tree = torch.from_numpy(np.stack([self._positions, self._ends])).to(self._device)
        self._masks: dict[int, Any] = {}
        self._is_causal = batch.subtree_ends is None and asked["mask_function"] is causal_mask_function

    def _n_queries(self, n_ancestors: int) -> int:
        """A CPU gains from small tiles, which skip more of a tree. A GPU gains from few."""
        most = min(n_ancestors // 2, 512) if self._device.type == "cpu" else 2048
        fitting = min(most, _TILE_AREA[self._kernel] // max(n_ancestors + most, 1))
        return 1 << (max(fitting, _FEWEST_QUERIES).bit_length() - 1)

    @cached_property
    def tiles(self) -> list[tuple[slice, Any]]:
        """Each run of queries, with the places of the keys that it may see."""
        tiles, start, size = [], 0, len(self._ends)
        while start < size:
            ancestors = np.flatnonzero(self._ends[:start] > start)
            # A later branch of the tile may leave the path far up, so a window cuts the keys by each query's depth.
            stop = min(start + self._n_queries(len(ancestors)), size)
            if window := self._asked.get("local_size"):
                ancestors = ancestors[max(self._positions[start:stop].min() - window, 0) :]
            keys = np.concatenate([ancestors, np.arange(start, stop)])
            if self._fixed_lengths:  # -1 is hidden from every query
                keys = np.pad(keys, (0, fixed_length(len(keys)) - len(keys)), constant_values=-1)
            tiles.append((slice(start, stop), torch.from_numpy(keys).to(self._device)))
            start = stop
        return tiles

    def mask(self, run: slice, keys: Any) -> Any:
        """(1, 1, queries, keys), to be added to the scores. Small ones are kept for the next decoder layer."""
        if run.start in self._masks:
            return self._masks[run.start]
        (positions, ends), keys = self._tree, keys[None]
        queries = torch.arange(run.start, run.stop, device=self._device)[:, None]
        is_ancestor = (keys >= 0) & (keys <= queries) & (queries < ends[keys])
        mask = additive_mask(self._asked, positions[queries], positions[keys], is_ancestor)[None, None]
        if sum(part.numel() for part in (mask, *self._masks.values())) <= _KEPT_MASK_VALUES:
            self._masks[run.start] = mask
        return mask

    def __call__(self, kernel: Callable[..., Any], query: Any, key: Any, value: Any) -> Any:
        if self._is_causal and self._kernel == "sdpa" and _has_fused_kernel(query, key, value):
            return kernel(query, key, value, None)
        parts = []
        for run, keys in self.tiles:
            seen, mask = keys.to(query.device), self.mask(run, keys).to(query.device)
            parts.append(kernel(query[:, :, run], key[:, :, seen], value[:, :, seen], mask))
        return torch.cat(parts, dim=1)


def _make_mask(kernel: str, **asked: Any) -> Any:
    make = _replacement.get()
    return make({**asked, "kernel": kernel}) if make else AttentionMaskInterface()[kernel](**asked)


def _has_fused_kernel(query: Any, key: Any, value: Any) -> bool:
    """Whether SDPA needs no tokens × tokens here. On CUDA it would in float32, and on cards before Ampere."""
    if key.shape[-1] != value.shape[-1] or query.device.type != "cuda":
        return key.shape[-1] == value.shape[-1] and query.device.type == "cpu"
    cuda = torch.backends.cuda
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True)))


def _attend(
    kernel: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **settings: Any
) -> Any:
    code = sys.modules[type(module).__module__]
    usual = code.eager_attention_forward if kernel == "eager" else AttentionInterface()[kernel]
    if _replacement.get() is None:
        return usual(module, query, key, value, attention_mask, **settings)

    def attend(query: Any, key: Any, value: Any, mask: Any) -> Any:
        (n_sequences, n_heads, n_queries, _), n_key_heads = query.shape, key.shape[1]
        is_plain = kernel == "sdpa" and mask is not None and settings.get("position_bias") is None
        if not (is_plain and n_heads > n_key_heads and 1 < n_queries <= _MOST_FOLDED_QUERIES):
            return usual(module, query, key, value, mask, **settings)[0]
        # Heads that share keys become more queries of one head. Given its module, SDPA would copy the keys for each.
        n_sharing = n_heads // n_key_heads
        folded = query.reshape(n_sequences, n_key_heads, n_sharing * n_queries, -1)
        output = usual(None, folded, key, value, mask.repeat(1, 1, n_sharing, 1), **settings)[0]
        return output.unflatten(1, (n_sharing, n_queries)).permute(0, 2, 3, 1, 4).flatten(2, 3)

    # A model that makes its own mask fails here, since that cannot be called.
    return attention_mask(attend, query, key, value), None


for _kernel in _TILE_AREA:
    AttentionInterface.register(f"tiled_{_kernel}", partial(_attend, _kernel))
    AttentionMaskInterface.register(f"tiled_{_kernel}", partial(_make_mask, _kernel))
