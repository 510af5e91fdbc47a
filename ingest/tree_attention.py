"""Attention over a prefix tree, at a cost that grows with the chains' length and not with the batch's.

In depth-first order, a run of tokens can see only itself and the ancestors of its first token. So the queries are
cut into tiles, and each tile attends to those few keys. The model is not changed: its call of
`scaled_dot_product_attention` is answered differently, in this thread, when it passes the tree's own mask.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from ingest.packing import Ints

TILE = 16


def tree_mask(subtree_ends: Ints, dtype: Any, device: Any) -> Any:
    """(1, 1, tokens, tokens): zero where the key is the query or its ancestor."""
    ends = torch.from_numpy(subtree_ends).to(device)
    index = torch.arange(len(ends), device=device)
    is_ancestor = (index[None] <= index[:, None]) & (index[:, None] < ends[None])
    mask = torch.zeros(is_ancestor.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~is_ancestor, torch.finfo(dtype).min)[None, None]


class Tiling:
    """Each tile's keys: the ancestors of its first token, then its own tokens, then padding."""

    def __init__(self, subtree_ends: Ints) -> None:
        self._ends = subtree_ends
        starts = range(0, len(subtree_ends), TILE)
        self._ancestors = [np.flatnonzero(subtree_ends[:start] > start) for start in starts]
        self._seen = TILE - max(map(len, self._ancestors)) // -8 * 8  # whole vector registers
        self.saves_work = 2 * self._seen <= len(subtree_ends)

    def keys_and_mask(self, dtype: Any) -> tuple[Any, Any]:
        """The places of all tiles' keys in turn, and a mask of (tiles, 1, queries, keys)."""
        size, keys = len(self._ends), np.full((len(self._ancestors), 1, self._seen), -1)
        for tile, ancestors in enumerate(self._ancestors):
            places = np.concatenate([ancestors, np.arange(tile * TILE, min((tile + 1) * TILE, size))])
            keys[tile, 0, : len(places)] = places
        queries = np.minimum(np.arange(len(keys) * TILE), size - 1).reshape(-1, TILE, 1)
        hidden = torch.from_numpy((keys < 0) | (keys > queries) | (queries >= self._ends[keys]))
        mask = torch.zeros(hidden.shape, dtype=dtype).masked_fill_(hidden, torch.finfo(dtype).min)
        return torch.from_numpy(keys).clamp_min(0).ravel(), mask[:, None]


def tiled(mask: Any, subtree_ends: Ints) -> AbstractContextManager[Any]:
    """Inside this, attention under `mask` is computed by tiles, if that is much less work."""
    if mask.device.type == "cpu" and (tiling := Tiling(subtree_ends)).saves_work:
        return _Tiles(mask, tiling)
    return nullcontext()


class _Tiles(torch.overrides.TorchFunctionMode):
    def __init__(self, mask: Any, tiling: Tiling) -> None:
        super().__init__()
        self._whole, self._size = mask, mask.shape[-1]
        self._keys, self._mask = tiling.keys_and_mask(mask.dtype)

    def __torch_function__(
        self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if (
            function is scaled_dot_product_attention
            and len(args) == 3
            and (kwargs or {}).get("attn_mask") is self._whole
        ):
            return self._attend(*args, **{**kwargs, "attn_mask": self._mask})
        return function(*args, **(kwargs or {}))

    def _attend(self, query: Any, key: Any, value: Any, **settings: Any) -> Any:
        """Each is (1, heads, tokens, width)."""
        tiles = len(self._mask)

        def by_tile(rows: Any) -> Any:
            return rows.reshape(tiles, -1, *rows.shape[1:]).transpose(1, 2)

        query = pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, tiles * TILE - self._size))
        key, value = (part[0].transpose(0, 1).index_select(0, self._keys) for part in (key, value))
        output = scaled_dot_product_attention(by_tile(query), by_tile(key), by_tile(value), **settings)
        return output.transpose(1, 2).flatten(0, 1)[: self._size].transpose(0, 1)[None]
