"""Putting a model into the state in which it is measured, and back."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from featurestore.errors import InputError

_locks: weakref.WeakKeyDictionary[Any, threading.RLock] = weakref.WeakKeyDictionary()


def require_head(model: Any) -> None:
    if model.get_output_embeddings() is None or getattr(model, "head_is_random", False):
        raise InputError(
            "This needs the model's output head, and it has none. Use the whole causal language model."
        )


def caps_attention(config: Any) -> bool:
    """Whether attention scores are soft-capped, as in Gemma 2. SDPA would silently leave the cap out."""
    return bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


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
