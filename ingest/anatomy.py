"""Finding a decoder's blocks and sublayers, and listening to them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from featurestore.errors import InputError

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
        self.n_blocks = model.config.get_text_config().num_hidden_layers
        text = getattr(self.body, "language_model", self.body)
        stacks = (
            (parent, child)
            for parent in text.modules()
            for child in parent.children()
            if isinstance(child, torch.nn.ModuleList) and len(child) == self.n_blocks
        )
        self.blocks: Any
        self.decoder, self.blocks = next(stacks, (text, []))

    def part(self, parent: Any, kind: str) -> Any:
        for name in _NAMES[kind]:
            if isinstance(found := getattr(parent, name, None), torch.nn.Module):
                if kind != "final norm" and "residual" in inspect.signature(found.forward).parameters:
                    raise InputError(
                        f"The {kind} of a {type(self.model).__name__} adds the residual stream to its own "
                        "output, so it cannot be read alone. Read --site residual."
                    )
                return found
        raise InputError(f"The {kind} of a {type(self.model).__name__} was not found, so it cannot be used.")

    @contextmanager
    def listening(self, layers: Sequence[int], site: str, listener: Listener) -> Iterator[None]:
        """Call `listener` with what `hidden_states[layer]` would hold, or with a sublayer's output."""
        if not self.blocks:
            raise InputError(
                f"The blocks of a {type(self.model).__name__} were not found. Read --site residual."
            )
        with ExitStack() as hooks:
            for layer in layers:
                if layer == 0:
                    hooks.enter_context(
                        self.blocks[0].register_forward_pre_hook(_before(listener), with_kwargs=True)
                    )
                    continue
                module = self.blocks[layer - 1]
                if site != "residual":
                    module = self.part(module, site)
                elif layer == self.n_blocks:
                    module = self.decoder  # only the last layer has the final norm
                hooks.enter_context(module.register_forward_hook(_after(layer, listener)))
            yield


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
    # transformers leaves its own behind once it has been asked for hidden states.
    return any(getattr(hook, "__module__", "") != "transformers.utils.output_capturing" for hook in hooks)
