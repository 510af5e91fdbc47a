"""Finding a model's decoder layers and their sublayers, and listening to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from featurestore.errors import InputError
from ingest.models.devices import device_of
from ingest.models.inference import evaluating

_NAMES = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
    "final norm": ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "final_norm"),
}

# Is given a layer's number and its states; may return states to use in their place.
Listener = Callable[[int, Any], Any]


class Anatomy:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.body = model.base_model  # without the output head
        self.config = model.config.get_text_config()
        self.last_layer: int = self.config.num_hidden_layers
        self.device = device_of(model.get_input_embeddings())
        text = getattr(self.body, "language_model", self.body)
        stacks = (
            (parent, child)
            for parent in text.modules()
            for child in parent.children()
            if isinstance(child, torch.nn.ModuleList) and len(child) == self.last_layer
        )
        self.decoder_layers: Any
        self.decoder, self.decoder_layers = next(stacks, (text, []))

    @cached_property
    def first_depth(self) -> int | None:
        """How many decoder layers lie below `hidden_states[0]`: none, or in Mamba one. None if it cannot be told.

        Most models leave `hidden_states` to transformers' own hooks. The rest are tried on two tokens.
        """
        if not self.decoder_layers:
            return None
        if "hidden_states" in getattr(self.decoder, "can_record_outputs", {}):
            return 0
        ids, layers = torch.tensor([[1, 2]], device=self.device), range(self.last_layer + 1)
        for depth in (0, 1):
            heard: dict[int, Any] = {}
            with evaluating(self.model), self._listening(layers, "residual", heard.__setitem__, depth):
                plain = self.body(input_ids=ids, output_hidden_states=True, use_cache=False).hidden_states
            if len(plain) == len(heard) and all(_same(plain[layer], heard[layer]) for layer in heard):
                return depth
        return None

    def depth(self, layer: int) -> int:
        """How many decoder layers have to run for this layer's states."""
        return min(layer + (self.first_depth or 0), self.last_layer)

    def part(self, parent: Any, kind: str) -> Any:
        for name in _NAMES[kind]:
            if isinstance(module := getattr(parent, name, None), torch.nn.Module):
                if kind != "final norm" and "residual" in inspect.signature(module.forward).parameters:
                    raise InputError(
                        f"The {kind} of a {type(self.model).__name__} adds the residual stream to its own "
                        "output, so it cannot be read alone. Read --site residual."
                    )
                return module
        raise InputError(f"The {kind} of a {type(self.model).__name__} was not found, so it cannot be used.")

    def listening(self, layers: Sequence[int], site: str, listener: Listener) -> AbstractContextManager[None]:
        """Call `listener` with what `hidden_states[layer]` would hold, or with a sublayer's output."""
        if self.first_depth is None:
            raise InputError(
                f"The decoder layers of a {type(self.model).__name__} were not found, so only its hidden "
                "states can be read. Read --site residual."
            )
        return self._listening(layers, site, listener, self.first_depth if site == "residual" else 0)

    @contextmanager
    def _listening(
        self, layers: Sequence[int], site: str, listener: Listener, first_depth: int
    ) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in layers:
                if site != "residual":
                    module = self.part(self.decoder_layers[layer - 1], site)
                elif layer == self.last_layer:
                    module = self.decoder  # only the last layer has the final norm
                elif layer + first_depth:
                    module = self.decoder_layers[layer + first_depth - 1]
                else:
                    first = self.decoder_layers[0]
                    hooks.enter_context(first.register_forward_pre_hook(_before(listener), with_kwargs=True))
                    continue
                hooks.enter_context(module.register_forward_hook(_after(layer, listener)))
            yield


def _same(one: Any, other: Any) -> bool:
    return one.shape == other.shape and torch.equal(one.cpu().nan_to_num(), other.cpu().nan_to_num())


def _before(listener: Listener) -> Callable[..., Any]:
    def hook(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        states = listener(0, args[0] if args else kwargs["hidden_states"])
        if states is None:
            return None
        return ((states, *args[1:]), kwargs) if args else (args, {**kwargs, "hidden_states": states})

    return hook


def _after(layer: int, listener: Listener) -> Callable[..., Any]:
    def hook(_module: Any, _args: Any, output: Any) -> Any:
        bare = isinstance(output, torch.Tensor)
        states = listener(layer, output if bare else output[0])
        if states is None or bare:
            return states
        if isinstance(output, tuple | list):
            return (states, *output[1:])
        output["last_hidden_state"] = states
        return output

    return hook


def has_hooks(model: Any) -> bool:
    """Whether a hook or a patched `forward` may change what the weights give. The libraries' own do not count."""
    everywhere = torch.nn.modules.module
    hooks = [*everywhere._global_forward_hooks.values(), *everywhere._global_forward_pre_hooks.values()]
    for part in model.modules():
        if "forward" in vars(part) and not hasattr(part, "_hf_hook"):  # accelerate's moves tensors
            return True
        hooks += [*part._forward_hooks.values(), *part._forward_pre_hooks.values()]
    # transformers leaves its own behind once it has been asked for hidden states, or for gradient checkpoints.
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)
