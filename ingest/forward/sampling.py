"""From logits to the next token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def drawing(temperature: float, seed: int, device: Any) -> Callable[[Any], int]:
    """A function from one response's logits to its next token.

    It takes the largest of the logits plus Gumbel noise. Rounding, which differs from one batch to another, changes
    that only at a near tie, whereas it would move every boundary of a cumulative sum.
    """
    if not temperature:
        return lambda logits: int(logits.argmax())
    generator = torch.Generator(device).manual_seed(seed)

    def draw(logits: Any) -> int:
        noise = torch.empty(len(logits), device=device).exponential_(generator=generator)
        return int((logits.to(device) - temperature * noise.clamp_(min=1e-30).log_()).argmax())

    return draw
