"""A reply to a client: how its tokens are drawn, where it stops, and how much of its text is certain."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from featurestore.errors import NotFiniteError
from ingest.forward.sampling import Sampling
from ingest.prompts.responses import ResponseText
from ingest.prompts.tokens import decode

_MOST_CHECKED, _CONTEXT = 8, 6  # tokens at a reply's end that are tokenised again, and those before them


@dataclass(frozen=True)
class ReplyOptions:
    """They mean what they do in OpenAI's API."""

    sampling: Sampling
    seed: int
    max_tokens: int
    stop: Sequence[str] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)

    def drawer(self, prompt: Sequence[int]) -> Callable[[Any], int]:
        """Return a function from one reply's logits, of shape (vocabulary,), to its next token."""
        draw, counts, biases = self.sampling.drawer(self.seed, prompt), Counter[int](), dict(self.logit_bias)

        def draw_biased(logits: Any) -> int:
            if biases:
                tokens = torch.tensor(list(biases), device=logits.device)
                logits = logits.index_add(0, tokens, logits.new_tensor(list(biases.values())))
            token = draw(logits)
            if not logits[token].isfinite():
                raise NotFiniteError("The model's logits are NaN or infinite. Check its weights and dtype.")
            if self.frequency_penalty or self.presence_penalty:
                counts[token] += 1
                penalty = self.presence_penalty + counts[token] * self.frequency_penalty
                biases[token] = self.logit_bias.get(token, 0) - penalty
            return token

        return draw_biased


class Reply:
    """Its text has no special tokens, and ends before the first stop string.

    Attributes:
        n_certain: The characters that no later token can make part of a stop string.
        ends: For each count of tokens from 0, how many whole characters they hold.
    """

    def __init__(self, tokenizer: Any, stops: Sequence[str]) -> None:
        self._tokenizer, self._stops, self._decoded = tokenizer, stops, ResponseText(tokenizer, [])
        self._special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        self.ids: list[int] = []
        self.text, self.ends, self.n_certain, self.is_stopped = "", [0], 0, False
        self._n_usual = 0

    def add(self, token: int) -> None:
        self.ids.append(token)
        if token not in self._special:
            self._decoded.add(token)
        self.text = text = self._decoded.text
        self.ends.append(len(text))
        starts = [at for stop in self._stops if (at := text.find(stop, self.n_certain)) >= 0]
        if starts:
            self.text, self.is_stopped = text[: min(starts)], True
        while self.n_certain < len(self.text) and (
            starts or not self._may_begin_stop(text[self.n_certain :])
        ):
            self.n_certain += 1

    def _may_begin_stop(self, text: str) -> bool:
        return any(stop.startswith(text) for stop in self._stops)

    def end(self) -> None:
        """What might have begun a stop string is text, and a character that was cut off is U+FFFD."""
        if not self.is_stopped:
            whole = decode(self._tokenizer, *self._decoded.ids)
            self.text += whole[len(self.text) :]
        self.n_certain = len(self.text)

    def n_usual(self) -> int:
        """How many tokens are as the tokenizer would spell the text. Ask after each token."""
        latest = self.ids[self._n_usual :]
        if 0 < len(latest) <= _MOST_CHECKED:
            start = self.ends[max(0, self._n_usual - _CONTEXT)]
            usual = self._tokenizer.encode(self.text[start:], add_special_tokens=False)
            if usual[-len(latest) :] == latest:
                self._n_usual = len(self.ids)
        return self._n_usual
