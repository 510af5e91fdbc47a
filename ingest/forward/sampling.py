"""From logits to the next token."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cache
from typing import Any

import torch


@dataclass(frozen=True)
class Sampling:
    """Each setting means what it does in transformers' `generate`. The defaults are greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, generation_config: Any) -> Sampling:
        """What a model's makers ask for."""
        given = {field.name: getattr(generation_config, field.name, None) for field in fields(cls)}
        is_sampled = getattr(generation_config, "do_sample", False)
        given["temperature"] = (given["temperature"] or 1.0) if is_sampled else 0.0
        return cls(**{name: value for name, value in given.items() if value is not None})

    def drawer(self, seed: int, prompt: Sequence[int]) -> Callable[[Any], int]:
        """Return a function from one response's logits, of shape (vocabulary,), to its next token."""
        seen, generator_on = set(prompt), cache(lambda device: torch.Generator(device).manual_seed(seed))

        def draw(logits: Any) -> int:
            if self.repetition_penalty != 1:
                at = torch.tensor(list(seen), device=logits.device)
                factors = torch.where(logits[at] < 0, self.repetition_penalty, 1 / self.repetition_penalty)
                logits = logits.index_put((at,), logits[at] * factors)
            token = self._sample(logits, generator_on(logits.device)) if self.temperature else _argmax(logits)
            seen.add(token)
            return token

        return draw

    def _sample(self, logits: Any, generator: Any) -> int:
        """The largest of the logits plus Gumbel noise, among the tokens that may be drawn.

        Rounding, which differs from one batch to another, changes that only at a near tie, whereas it would move
        every boundary of a cumulative sum. Only the winner is tested for being allowed, which saves a sort.
        """
        noise = torch.empty_like(logits).exponential_(generator=generator).clamp_(min=1e-30).log_()
        if 0 < self.top_k < len(logits):
            logits = logits.masked_fill(logits < logits.topk(self.top_k).values[-1], -torch.inf)
        noisy = logits - self.temperature * noise
        if self.top_p == 1 and not self.min_p:
            return _argmax(noisy)
        chances = (logits / self.temperature).softmax(0)
        while True:
            token = _argmax(noisy)
            is_likelier = chances > chances[token]
            above = float((chances * is_likelier).sum())
            # The likeliest is always allowed. So is any where the logits are NaN, which is reported later.
            if not above > 0 or (above < self.top_p and chances[token] >= self.min_p * chances.max()):
                return token
            noisy.masked_fill_(~is_likelier, -torch.inf)


def _argmax(values: Any) -> int:
    """On a CPU, NumPy's takes a tenth of the time. Both give the first of equals."""
    return int((values.numpy() if values.is_cpu else values).argmax())
