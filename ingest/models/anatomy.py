"""A loaded model's parts: finding them, listening to them, and running them as they are measured."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

import torch

from featurestore.errors import InputError
from ingest.models.devices import device_of
from ingest.models.shapes import caps_attention, require_decoder, shape_of

_NAMES = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
    "final norm": ("norm", "ln_f", "final_layer_norm", "final_layernorm", "norm_f", "final_norm"),
}

# Is given a layer's number and its states; may return states to use in their place.
Listener = Callable[[int, Any], Any]

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def require_head(model: Any) -> None:
    require_decoder(model.config)
    if model.get_output_embeddings() is None or getattr(model, "head_is_random", False):
        raise InputError(
            "This needs the model's output head, and it has none. Use the whole causal language model."
        )


def attention_kernel(model: Any) -> str:
    return str(model.config.get_text_config()._attn_implementation)


@contextmanager
def with_attention_kernel(model: Any, name: str) -> Iterator[None]:
    config = model.config.get_text_config()
    before, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = before


@contextmanager
def evaluating(model: Any) -> Iterator[None]:
    """Inference without dropout, by one thread at a time. A notebook's model is left as it was."""
    with _locks.setdefault(model, threading.RLock()), torch.inference_mode(), ExitStack() as undo:
        for module in model.modules():
            if module.training:
                module.training = False
                undo.callback(setattr, module, "training", True)
        if caps_attention(model.config) and attention_kernel(model) == "sdpa":
            undo.enter_context(with_attention_kernel(model, "eager"))
        yield


class Anatomy:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.body = model.base_model  # without the output head
        self.config, self.shape = model.config.get_text_config(), shape_of(model.config)
        self.last_layer = self.shape.last_layer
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

    @cached_property
    def head(self) -> Callable[[Any], Any]:
        """From the last layer's (tokens, width) states to logits, with any scale or soft cap that the model has."""
        require_head(self.model)
        linear, dtype = self.model.get_output_embeddings(), self.model.dtype
        device, one_token = device_of(linear), torch.zeros((1, 1), dtype=torch.long, device=self.device)

        def whole_top(states: Any) -> Any:
            with self.listening([self.last_layer], "residual", lambda *_: states):
                return self.model(input_ids=one_token, use_cache=False).logits

        # Where the top is no more than the linear layer, the pass through the decoder layers is saved.
        width = getattr(linear, "in_features", linear.weight.shape[1])
        trial = torch.linspace(-50, 50, width).to(device, dtype)[None, None]
        top = linear if _same(linear(trial).float(), whole_top(trial).float()) else whole_top
        return lambda states: top(states.to(device, dtype)[None])[0]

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
