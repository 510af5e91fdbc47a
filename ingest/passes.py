"""One batch through a model, keeping only the rows that are read."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from featurestore.errors import InputError
from ingest import direct
from ingest.anatomy import Anatomy
from ingest.packing import Batch
from ingest.tree_attention import Tiling, tiled, tree_mask


class _Finished(Exception):
    """The deepest layer that is wanted has been read."""


class _Thread(threading.local):
    """What the hooks do in this thread's pass. In any other thread's, they do nothing."""

    listener: Callable[[int, Any], None] | None = None
    wanted: Any = None  # places whose last MLP output is needed; None for all
    shape: Any = None


class Passes:
    """Both kinds of pass give (rows, layers, width). Inside `ready`, several threads may run them at once."""

    def __init__(self, anatomy: Anatomy, layers: Sequence[int], site: str) -> None:
        self.anatomy, self.layers, self.site = anatomy, list(layers), site
        self.width = anatomy.model.config.get_text_config().hidden_size
        self.device = anatomy.model.get_input_embeddings().weight.device
        self._now = _Thread()
        self.may_be_direct, self._is_direct = site == "residual", False

    @contextmanager
    def ready(self) -> Iterator[None]:
        now = self._now
        self._is_direct = self.may_be_direct and direct.fits(self.anatomy)  # before the hooks below

        def narrow(_: Any, args: tuple[Any, ...]) -> Any:
            if now.wanted is None or len(args) != 1 or args[0].ndim != 3:
                return None
            now.shape = args[0].shape[:2]
            return args[0].index_select(1, now.wanted.to(args[0].device))

        def widen(_module: Any, _args: Any, output: Any) -> Any:
            if now.shape is None:
                return None
            whole, now.shape = output.new_zeros(*now.shape, output.shape[-1]), None
            return whole.index_copy_(1, now.wanted.to(output.device), output)

        with ExitStack() as hooks:
            # After the deepest block's attention no token looks at another, so its MLP runs on the read rows alone.
            mlp = (
                getattr(self.anatomy.blocks[self.layers[-1] - 1], "mlp", None)
                if self.anatomy.blocks
                else None
            )
            if mlp is not None and all(
                isinstance(part, torch.nn.Linear) or not list(part.parameters()) for part in mlp.children()
            ):
                hooks.enter_context(mlp.register_forward_pre_hook(narrow))
                hooks.enter_context(mlp.register_forward_hook(widen))
            if self.anatomy.blocks or self.site != "residual":
                hooks.enter_context(
                    self.anatomy.listening(
                        self.layers, self.site, lambda *seen: now.listener and now.listener(*seen)
                    )
                )
            yield

    def way(self, batch: Batch) -> str:
        """How `fast` computes the batch. That one way is right says nothing about the others."""
        if batch.subtree_ends is None:
            return "path" if len(batch.ids) == 1 else "padded"
        is_direct = self.may_be_direct and self._is_direct and Tiling(batch.subtree_ends).saves_work
        return "direct" if is_direct else "masked"

    def fast(self, batch: Batch) -> Any:
        """In the batch's own layout, and no deeper than the last layer that is wanted."""
        gather, found, now = self._gatherer(batch), [], self._now
        if self.way(batch) == "direct":
            each = enumerate(direct.layer_states(self.anatomy, batch, self.layers[-1]))
            return torch.stack([gather(states) for layer, states in each if layer in self.layers], dim=1)

        def listener(layer: int, states: Any) -> None:
            found.append(gather(states))
            if layer == self.layers[-1]:
                raise _Finished

        inputs = {"input_ids": torch.from_numpy(batch.ids).to(self.device)}
        attention: AbstractContextManager[Any] = nullcontext()
        if batch.subtree_ends is not None:
            inputs["attention_mask"] = tree_mask(batch.subtree_ends, self.anatomy.model.dtype, self.device)
            inputs["position_ids"] = torch.from_numpy(batch.positions).to(self.device)[None]
            attention = tiled(inputs["attention_mask"], batch.subtree_ends)
            now.wanted = torch.from_numpy(batch.reads()[0]).unique().to(self.device)
        now.listener = listener
        try:
            with attention, suppress(_Finished):
                self.anatomy.body(**inputs, use_cache=False)
        finally:
            now.listener = now.wanted = now.shape = None
        if len(found) != len(self.layers):
            raise InputError(f"The blocks of a {type(self.anatomy.model).__name__} were not found.")
        return torch.stack(found, dim=1)

    def plain(self, batch: Batch) -> Any:
        """The reference: one whole chain, as transformers runs it by default."""
        if self.site != "residual":
            return self.fast(batch)
        ids = torch.from_numpy(batch.ids).to(self.device)
        hidden = self.anatomy.body(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
        gather = self._gatherer(batch)
        return torch.stack([gather(hidden[layer]) for layer in self.layers], dim=1)

    def _gatherer(self, batch: Batch) -> Callable[[Any], Any]:
        """From a layer's states to the batch's rows. It copies, so that the rest can be freed."""
        places, counts = (torch.from_numpy(array).to(self.device) for array in batch.reads())
        pooled = len(places) > len(counts)
        owners = torch.repeat_interleave(counts) if pooled else None

        def gather(states: Any) -> Any:
            if states.numel() != batch.ids.size * self.width:
                raise InputError(
                    f"A layer's states have shape {tuple(states.shape)}, not one vector of the model's width "
                    "for each token. Leave that layer out with --layers."
                )
            rows = (
                states.reshape(batch.ids.size, -1).index_select(0, places.to(states.device)).to(self.device)
            )
            if not pooled:
                return rows
            sums = torch.zeros(len(counts), rows.shape[1], device=self.device).index_add_(
                0, owners, rows.float()
            )
            return sums / counts[:, None]

        return gather
