"""Passes in which the states are pushed along a direction, and the model answers yes or no."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from featurestore.errors import InputError
from featurestore.probes.saved_probe import Doubles, SavedProbe
from ingest.models.anatomy import Anatomy


class Push(NamedTuple):
    direction: str  # probe, or random and a number
    unit: Doubles
    strength: float | None  # None projects the direction out


def _first_tokens(tokenizer: Any, word: str) -> set[int]:
    """The tokens with which the word's usual spellings begin."""
    spellings = [space + form for space in ("", " ") for form in (word, word.title(), word.upper())]
    firsts = {tokenizer(text, add_special_tokens=False)["input_ids"][0] for text in spellings}
    whole = {token for token in firsts if tokenizer.decode([token]).strip().lower() == word}
    return whole or {token for token in firsts if tokenizer.decode([token]).strip()}


class Steerer:
    """Every pass over a row has the same shape, so that strength zero gives the untouched model's very bits."""

    def __init__(self, model: Any, tokenizer: Any, probe: SavedProbe) -> None:
        self.anatomy, self.probe = Anatomy(model), probe
        self.device = self.anatomy.device
        yes, no = _first_tokens(tokenizer, "yes"), _first_tokens(tokenizer, "no")
        self.yes, self.no = sorted(yes - no), sorted(no - yes)
        if not (self.yes and self.no):
            raise InputError(
                "This tokenizer begins yes and no with the same tokens, so the answer cannot be read."
            )
        depth = self.anatomy.depth(probe.layer) if probe.site == "residual" else probe.layer - 1
        if depth == self.anatomy.last_layer:
            raise InputError(
                f"Layer {probe.layer} is the output of the model's last decoder layer, so no later token can see "
                "a change there. Fit the probe at a lower layer."
            )
        self._below = list(self.anatomy.decoder_layers)[:depth]

    def _answer(self, ids: Any) -> dict[str, float]:
        logits = self.anatomy.model(input_ids=ids, use_cache=False, logits_to_keep=1).logits
        logs = logits[0, -1].cpu().double().log_softmax(-1)
        yes, no = logs[self.yes].logsumexp(0), logs[self.no].logsumexp(0)
        return {"log_odds": float(no - yes), "answer_share": float(yes.exp() + no.exp())}

    def _pushed(self, ids: Any, tokens: slice, push: Push) -> dict[str, float]:
        def change(_: int, states: Any) -> Any:
            states = states.clone()
            read = states.view(-1, states.shape[-1])[tokens]
            unit = torch.tensor(push.unit, dtype=torch.float32, device=states.device)
            amount = (
                -(read.float() @ unit)[:, None]
                if push.strength is None
                else push.strength * self.probe.spread
            )
            read.copy_(read.float() + amount * unit)
            return states

        with self.anatomy.listening([self.probe.layer], self.probe.site, change):
            return self._answer(ids)

    def measure(self, input_ids: list[int], tokens: slice, pushes: list[Push]) -> list[dict[str, Any]]:
        ids, outputs = torch.tensor([input_ids], device=self.device), []
        with ExitStack() as hooks:
            for layer in self._below:
                hooks.enter_context(
                    layer.register_forward_hook(lambda _m, _a, output: outputs.append(output))
                )
            untouched = self._answer(ids)
        with ExitStack() as replay:
            # The layers below give what they gave the untouched model, and cost nothing.
            for layer, output in zip(self._below, outputs, strict=True):
                replay.enter_context(patch.object(layer, "forward", lambda *_, kept=output, **__: kept))
            try:
                is_same = self._answer(ids) == untouched
            except (KeyError, IndexError, TypeError):
                is_same = False
            if not is_same:  # as where upper layers share lower ones' keys and values
                replay.close()
            rows = [
                {"direction": push.direction, "strength": push.strength, **self._pushed(ids, tokens, push)}
                for push in pushes
            ]
        return [{"direction": "untouched", "strength": 0.0, **untouched}, *rows]
