"""Attention over a prefix tree or a long chain, in memory that grows only linearly with its length.

In depth-first order, a run of tokens can see only itself and the ancestors of its first token. So the queries are
cut into tiles, and the model's own attention function is called on each tile with just those keys. Soft caps and
sinks therefore apply as usual, and so does a sliding window: the model's mask is asked about positions in the chain.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ingest.forward.packing import Batch, fixed_length
from ingest.models.anatomy import Anatomy
from ingest.models.inference import attention_kernel, with_attention_kernel
from ingest.prompts.token_chains import Ints

# The kernels that take any mask, each with the most queries × keys of a tile. `eager` holds that many for each head.
_TILE_AREA = {"sdpa": 2**26, "eager": 2**22}
_FEWEST_QUERIES = 64
_KEPT_MASK_VALUES = 2**24


class _Thread(threading.local):
    batch: Batch | None = None  # without one, attention is the model's own
    fixed_lengths = False


_thread = _Thread()


def can_tile(anatomy: Anatomy) -> bool:
    """Whether the model takes its attention function from transformers' registry."""
    code = sys.modules[type(anatomy.decoder).__module__]
    return attention_kernel(anatomy.model) in _TILE_AREA and hasattr(code, "eager_attention_forward")


def installed(anatomy: Anatomy) -> AbstractContextManager[None]:
    """Inside this, `in_tiles` takes effect."""
    return with_attention_kernel(anatomy.model, f"tiled_{attention_kernel(anatomy.model)}")


@contextmanager
def in_tiles(batch: Batch, fixed_lengths: bool) -> Iterator[None]:
    """For this thread's pass over `batch`."""
    _thread.batch, _thread.fixed_lengths = batch, fixed_lengths
    try:
        yield
    finally:
        _thread.batch = None


class _Tile(NamedTuple):
    queries: slice
    keys: Any  # their places in the batch


class _TiledMask:
    """What the model passes to its attention in place of a mask of tokens × tokens."""

    def __init__(self, kernel: str, batch: Batch, asked: dict[str, Any]) -> None:
        self._kernel, self._asked = kernel, asked
        self._device = torch.device(asked["device"])
        size = batch.ids.shape[1]
        self._ends = np.full(size, size) if batch.subtree_ends is None else batch.subtree_ends
        self._positions = np.arange(size) if batch.positions is None else batch.positions
        self._masks: dict[int, Any] = {}
        self.is_causal = batch.subtree_ends is None and asked["mask_function"] is causal_mask_function

    def _n_queries(self, n_ancestors: int) -> int:
        """A CPU gains from small tiles, which skip more of a tree. A GPU gains from few."""
        most = min(n_ancestors // 2, 512) if self._device.type == "cpu" else 2048
        fitting = min(most, _TILE_AREA[self._kernel] // max(n_ancestors + most, 1))
        return 1 << (max(fitting, _FEWEST_QUERIES).bit_length() - 1)

    @cached_property
    def tiles(self) -> list[_Tile]:
        found, start, size = [], 0, len(self._ends)
        while start < size:
            ancestors = np.flatnonzero(self._ends[:start] > start)
            # A later branch of the tile may leave the path far up, so a window cuts the keys by each query's depth.
            stop = min(start + self._n_queries(len(ancestors)), size)
            if window := self._asked.get("local_size"):
                ancestors = ancestors[max(self._positions[start:stop].min() - window, 0) :]
            keys = np.concatenate([ancestors, np.arange(start, stop)])
            if _thread.fixed_lengths:  # -1 is hidden from every query
                keys = np.pad(keys, (0, fixed_length(len(keys)) - len(keys)), constant_values=-1)
            found.append(_Tile(slice(start, stop), self._on_device(keys)))
            start = stop
        return found

    def _on_device(self, values: Ints) -> Any:
        return torch.from_numpy(values).to(self._device)

    @cached_property
    def _tree(self) -> tuple[Any, Any]:
        return self._on_device(self._positions), self._on_device(self._ends)

    def mask(self, tile: _Tile) -> Any:
        """(1, 1, queries, keys), to be added to the scores. Small ones are kept for the next decoder layer."""
        if (kept := self._masks.get(tile.queries.start)) is not None:
            return kept
        (positions, ends), keys, dtype = self._tree, tile.keys[None], self._asked["dtype"]
        queries = torch.arange(tile.queries.start, tile.queries.stop, device=self._device)[:, None]
        first = queries.new_zeros(1, 1)  # sequence and head
        is_seen = (keys >= 0) & (keys <= queries) & (queries < ends[keys])
        is_seen &= self._asked["mask_function"](first, first, positions[queries], positions[keys])
        mask = torch.zeros_like(is_seen, dtype=dtype).masked_fill_(~is_seen, torch.finfo(dtype).min)[
            None, None
        ]
        if sum(part.numel() for part in (mask, *self._masks.values())) <= _KEPT_MASK_VALUES:
            self._masks[tile.queries.start] = mask
        return mask


def _make_mask(kernel: str, **asked: Any) -> Any:
    if _thread.batch is None:
        return AttentionMaskInterface()[kernel](**asked)
    return _TiledMask(kernel, _thread.batch, asked)


def _has_fused_kernel(query: Any, key: Any, value: Any) -> bool:
    """Whether SDPA needs no tokens × tokens here. On CUDA it would in float32, and on cards before Ampere."""
    if key.shape[-1] != value.shape[-1] or query.device.type != "cuda":
        return key.shape[-1] == value.shape[-1] and query.device.type == "cpu"
    cuda = torch.backends.cuda
    return bool(cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, True)))


def _attend(
    kernel: str, module: Any, query: Any, key: Any, value: Any, attention_mask: Any, **settings: Any
) -> tuple[Any, Any]:
    """Takes (sequences, heads, tokens, width), and returns (sequences, tokens, heads, width)."""
    own: Callable[..., tuple[Any, Any]] = (
        AttentionInterface()[kernel]
        if kernel != "eager"
        else sys.modules[type(module).__module__].eager_attention_forward
    )
    if _thread.batch is None:
        return own(module, query, key, value, attention_mask, **settings)
    if not isinstance(attention_mask, _TiledMask):
        raise TypeError("the model makes its own mask")
    if attention_mask.is_causal and kernel == "sdpa" and _has_fused_kernel(query, key, value):
        return own(module, query, key, value, None, **settings)
    parts = []
    for tile in attention_mask.tiles:
        keys, mask = tile.keys.to(query.device), attention_mask.mask(tile).to(query.device)
        seen = (key[:, :, keys], value[:, :, keys])
        parts.append(own(module, query[:, :, tile.queries], *seen, mask, **settings)[0])
    return torch.cat(parts, dim=1), None


for _kernel in _TILE_AREA:
    AttentionInterface.register(f"tiled_{_kernel}", partial(_attend, _kernel))
    AttentionMaskInterface.register(f"tiled_{_kernel}", partial(_make_mask, _kernel))
