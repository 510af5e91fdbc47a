"""A natural language inference model: does one text entail another?"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from featurestore.errors import InputError
from ingest.models import loading
from ingest.models.identity import ModelRef

DEFAULT_MODEL = "facebook/bart-large-mnli"
_BATCH_TOKENS = {"cpu": 768, "other": 8192}  # padding included


def entailment_class(config: Any) -> int | None:
    """The output that stands for entailment. None for a model of any other kind."""
    names = getattr(config, "id2label", None) or {}
    return next((int(at) for at, name in names.items() if str(name).lower().startswith("entail")), None)


class Entailment:
    """The weights are loaded when the first pair is scored.

    Raises:
        InputError: If none of the model's classes is named entailment.
    """

    def __init__(self, ref: ModelRef, device: str | None = None) -> None:
        self.ref, self._device, self._config = ref, device, loading.load_config(ref)
        if entailment_class(self._config) is None:
            raise InputError(
                f"{ref.name} has no class named entailment. Choose an entailment model, such as {DEFAULT_MODEL}."
            )
        self._tokenizer = loading.load_tokenizer(ref)
        positions = getattr(self._config, "max_position_embeddings", None) or np.inf
        self.context = min(self._tokenizer.model_max_length, positions)

    @cached_property
    def _model(self) -> Any:
        return loading.load_classifier(self.ref, self._device)

    def _encoded(self, pair: tuple[str, str]) -> Any:
        return self._tokenizer(*pair, split_special_tokens=True, verbose=False)

    def n_tokens(self, pair: tuple[str, str]) -> int:
        return len(self._encoded(pair)["input_ids"])

    def probabilities(self, pairs: Sequence[tuple[str, str]], neutral: bool = True) -> NDArray[np.float64]:
        """Return the probability that each premise entails its hypothesis.

        Args:
            pairs: Each is a premise and a hypothesis. A special token's spelling in them is plain text.
            neutral: False leaves that class out, so that entailment is weighed against contradiction alone.

        Returns:
            Shape (pairs,). NaN for a pair that is longer than the model's context, since cutting it may change it.
        """
        scores, distinct = dict[tuple[str, str], float](), list(dict.fromkeys(pairs))
        encoded = {pair: self._encoded(pair) for pair in distinct}
        lengths = {pair: len(tokens["input_ids"]) for pair, tokens in encoded.items()}
        waiting = sorted(
            (pair for pair in distinct if lengths[pair] <= self.context), key=lengths.__getitem__
        )
        left_out = [
            at for at, name in self._config.id2label.items() if name.lower() == "neutral" and not neutral
        ]
        while waiting:
            model = self._model
            size = max(
                1, _BATCH_TOKENS["cpu" if model.device.type == "cpu" else "other"] // lengths[waiting[-1]]
            )
            waiting, batch = waiting[:-size], waiting[-size:]
            inputs = self._tokenizer.pad(
                [encoded[pair] for pair in batch], padding_side="right", return_tensors="pt"
            )
            with torch.inference_mode():
                logits = model(**inputs.to(model.device)).logits.cpu().double()
                logits[:, left_out] = -torch.inf
            scores.update(
                zip(batch, logits.softmax(1)[:, entailment_class(self._config)].tolist(), strict=True)
            )
        return np.array([scores.get(pair, np.nan) for pair in pairs], dtype=np.float64)
