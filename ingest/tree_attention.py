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

_TILE = 32


def tree_mask(subtree_ends: Ints, dtype: Any, device: Any) -> Any:
    """(1, 1, tokens, tokens): zero where the key is the query or its ancestor."""
    ends = torch.from_numpy(subtree_ends).to(device)
    index = torch.arange(len(ends), device=device)
    is_ancestor = (index[None] <= index[:, None]) & (index[:, None] < ends[None])
    mask = torch.zeros(is_ancestor.shape, dtype=dtype, device=device)
    return mask.masked_fill_(~is_ancestor, torch.finfo(dtype).min)[None, None]


def tiled(mask: Any, subtree_ends: Ints) -> AbstractContextManager[Any]:
    """Inside this, attention under `mask` is computed by tiles, if that is much less work."""
    size, starts = len(subtree_ends), range(0, len(subtree_ends), _TILE)
    ancestors = [np.flatnonzero(subtree_ends[:start] > start) for start in starts]
    seen = _TILE + max(map(len, ancestors))
    if mask.device.type != "cpu" or 2 * seen > size:
        return nullcontext()
    keys = np.full((len(starts), seen), -1)
    for row, start, own in zip(keys, starts, ancestors, strict=True):
        places = np.concatenate([own, np.arange(start, min(start + _TILE, size))])
        row[: len(places)] = places
    return _Tiles(mask, torch.from_numpy(keys))


class _Tiles(torch.overrides.TorchFunctionMode):
    def __init__(self, mask: Any, keys: Any) -> None:
        super().__init__()
        self._whole, self._size, self._keys = mask, mask.shape[-1], keys.clamp_min(0).ravel()
        queries = torch.arange(len(keys) * _TILE).clamp_max(self._size - 1).view(-1, _TILE)
        own = mask[0, 0][queries[:, :, None], keys.clamp_min(0)[:, None]]
        self._mask = own.masked_fill_(keys[:, None] < 0, torch.finfo(mask.dtype).min)[:, None]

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

        query = pad(query[0].transpose(0, 1), (0, 0, 0, 0, 0, tiles * _TILE - self._size))
        key, value = (part[0].transpose(0, 1).index_select(0, self._keys) for part in (key, value))
        output = scaled_dot_product_attention(by_tile(query), by_tile(key), by_tile(value), **settings)
        return output.transpose(1, 2).flatten(0, 1)[: self._size].transpose(0, 1)[None]
