"""Llama-style blocks on a CPU, computed from their weights in buffers that are used again for every block.

transformers allocates a tensor for each operation, which on a CPU costs about a tenth of the pass. This does the same
arithmetic in place. Like any fast layout, it is compared with the plain pass before its states are kept.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention, silu
from transformers.activations import SiLUActivation

from ingest.anatomy import Anatomy, has_hooks
from ingest.packing import Batch
from ingest.tree_attention import TILE, Tiling

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
_PLAIN_PARTS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.ModuleList, torch.nn.SiLU, SiLUActivation)


def fits(anatomy: Anatomy) -> bool:
    """Whether the model is in float32 and unchanged. An adapter, a hook or a patched part has to be called."""
    family = anatomy.model.config.model_type
    if family not in _FAMILIES or has_hooks(anatomy.body):
        return False
    own = f".models.{family}.modeling_{family}"
    return all(
        type(part) in _PLAIN_PARTS or type(part).__module__.endswith(own) for part in anatomy.body.modules()
    ) and all(
        type(weight) is torch.nn.Parameter and weight.dtype == torch.float32 and weight.device.type == "cpu"
        for weight in anatomy.body.parameters()
    )


def _linear(module: Any, rows: Any, out: Any) -> Any:
    if module.bias is None:
        return torch.mm(rows, module.weight.T, out=out)
    return torch.addmm(module.bias, rows, module.weight.T, out=out)


def _add_linear(module: Any, rows: Any, stream: Any) -> None:
    stream.addmm_(rows, module.weight.T)
    if module.bias is not None:
        stream += module.bias


def _normed(module: Any, rows: Any, out: Any) -> Any:
    scale = torch.linalg.vector_norm(rows, dim=-1, keepdim=True).square_().div_(rows.shape[-1])
    return torch.mul(rows, scale.add_(module.variance_epsilon).rsqrt_(), out=out).mul_(module.weight)


class _Attention:
    """One tree's attention, up to the output projection."""

    def __init__(self, decoder: Any, stream: Any, batch: Batch) -> None:
        assert batch.subtree_ends is not None
        self._size = len(stream)
        self._keys, mask = Tiling(batch.subtree_ends).keys_and_mask(stream.dtype)
        width, config = decoder.layers[0].self_attn.head_dim, decoder.config
        heads, shared = config.num_attention_heads, config.num_key_value_heads
        cos, sin = decoder.rotary_emb(stream, torch.from_numpy(batch.positions)[None])
        self._cos, self._sin = cos[0, :, None], sin[0, :, None, : width // 2]
        self._query, self._key, self._value, self._turned_key = (
            stream.new_empty(self._size, count, width) for count in (heads, shared, shared, shared)
        )
        self._turned_query, self._out = stream.new_zeros(2, len(mask) * TILE, heads, width)
        self._seen = stream.new_empty(2, len(self._keys), shared, width)
        # The heads that share keys are taken as more queries of one head.
        self._mask = mask.repeat_interleave(heads // shared, dim=2)
        self._by_head = (len(mask), TILE, shared, heads // shared, width)

    def _turn(self, rows: Any, out: Any) -> None:
        torch.mul(rows, self._cos, out=out)
        (first, second), halves = rows.chunk(2, dim=-1), out.chunk(2, dim=-1)
        halves[0].addcmul_(second, self._sin, value=-1)
        halves[1].addcmul_(first, self._sin)

    def __call__(self, module: Any, rows: Any) -> Any:
        for part, out in (
            (module.q_proj, self._query),
            (module.k_proj, self._key),
            (module.v_proj, self._value),
        ):
            _linear(part, rows, out.flatten(1))
        if hasattr(module, "q_norm"):
            _normed(module.q_norm, self._query, self._query)
            _normed(module.k_norm, self._key, self._key)
        self._turn(self._query, self._turned_query[: self._size])
        self._turn(self._key, self._turned_key)
        tiles, count, shared, group, width = self._by_head
        key, value = (
            torch.index_select(part, 0, self._keys, out=out).view(tiles, -1, shared, width).transpose(1, 2)
            for part, out in zip((self._turned_key, self._value), self._seen, strict=True)
        )
        query = self._turned_query.view(self._by_head).transpose(1, 2).flatten(2, 3)
        found = scaled_dot_product_attention(query, key, value, self._mask, scale=module.scaling)
        self._out.view(self._by_head).copy_(found.unflatten(2, (count, group)).transpose(1, 2))
        return self._out[: self._size].flatten(1)


def layer_states(anatomy: Anatomy, batch: Batch, deepest: int) -> Iterator[Any]:
    """(tokens, width) of layers 0 to `deepest`, each valid until the next. The last is right only where it is read."""
    decoder = anatomy.decoder
    stream = decoder.embed_tokens(torch.from_numpy(batch.ids[0]))
    yield stream
    if not deepest:
        return
    attention, normed = _Attention(decoder, stream, batch), torch.empty_like(stream)
    inner = stream.new_empty(2, len(stream), decoder.config.intermediate_size)

    def finish(block: Any, attended: Any, rows: Any) -> None:
        _add_linear(block.self_attn.o_proj, attended, rows)
        own, (gate, up) = (
            _normed(block.post_attention_layernorm, rows, normed[: len(rows)]),
            inner[:, : len(rows)],
        )
        silu(_linear(block.mlp.gate_proj, own, gate), inplace=True).mul_(_linear(block.mlp.up_proj, own, up))
        _add_linear(block.mlp.down_proj, gate, rows)

    for layer, block in enumerate(anatomy.blocks[:deepest], start=1):
        attended = attention(block.self_attn, _normed(block.input_layernorm, stream, normed))
        if layer < deepest:
            finish(block, attended, stream)
        else:  # from here on, no token looks at another
            places = torch.from_numpy(batch.reads()[0]).unique()
            finish(block, attended[places], rows := stream[places])
            stream[places] = decoder.norm(rows) if layer == anatomy.n_blocks else rows
        yield stream
