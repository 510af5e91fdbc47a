"""`embedding`: a text encoder's mean state over each row's text, on which the audit fits a probe."""

import base64
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from featurestore.errors import InputError, NotFiniteError
from featurestore.utils.hashing import text_hash
from featurestore.writing.baseline_scores import Scores
from ingest.detectors.base import Detector, InapplicableError, Subject
from ingest.forward.extractor import Extractor
from ingest.models import identity
from ingest.models.loading import Model
from ingest.prompts.plan import portions
from ingest.prompts.tokens import TokenChain

_MOST_TOKENS = 512
_MOST_CHARACTERS = 16 * _MOST_TOKENS  # more than those tokens hold, so that a long text need not be tokenised
_CHARACTERS_AT_ONCE = 2**16
_CHAT_MARKUP = re.compile(r"<\|[^|<>\s]+\|>")


class Embedding(Detector):
    """Like the text baseline, it sees a row's prompt up to its read point."""

    name = "embedding"
    options = ("encoder",)

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        if not all(row["chain"]["prompt"] for row in subject.rows):
            raise InapplicableError("the store has no text for some of the rows")
        options = subject.options
        ref = identity.identify(options.encoder)
        self._model = Model(ref, "float32", options.device, None, options.batch_tokens)
        if not self._model.shape.is_encoder:
            raise InputError(f"{ref.name} is not an encoder. Give --encoder a model such as BERT or MiniLM.")
        self.settings = {"model": ref.name, "weights_id": ref.weights_id}

    def measure(self) -> Scores:
        places = [(row["chain"]["prompt"], row["char_end"]) for row in self.subject.rows]
        # Lines that all rows open with, such as a system turn or examples, would only dilute the mean.
        opening = os.path.commonprefix(list({text for text, _ in places}))  # noqa: RUF071
        start = opening[: min(end or len(text) for text, end in places)].rstrip().rfind("\n") + 1
        texts, keys = {}, []
        for prompt, end in places:
            text = _CHAT_MARKUP.sub(" ", prompt[start:end][-_MOST_CHARACTERS:])
            keys.append(text_hash(text))
            texts[keys[-1]] = text
        results = self.resumed(_Encoder(self._model), texts, self._model.ref, "texts")
        numbers = {key: number for number, key in enumerate(texts)}
        tensors = {
            "vectors": np.stack([np.frombuffer(base64.b64decode(results[key][0]), "<f4") for key in texts]),
            "index": np.array([numbers[key] for key in keys]),
        }
        cost = float(np.mean([results[key][1] for key in keys]))
        return Scores(self.settings, cost, tensors=safetensors.numpy.save(tensors))


@dataclass(frozen=True)
class _Encoder:
    """A `Compute` of texts. Each gets its vector, of length 1 and in base64, and its number of tokens."""

    model: Model

    def __call__(self, texts: dict[str, str], say: Any) -> Iterator[tuple[str, tuple[str, int]]]:
        model, shape, tokenizer = self.model, self.model.shape, self.model.tokenizer
        extractor = Extractor(model.weights, [shape.last_layer], "residual", model.batch_tokens, say)
        tokenizer.truncation_side, most = "left", min(shape.context or _MOST_TOKENS, _MOST_TOKENS)
        for keys in portions(texts, lambda key: len(texts[key]), _CHARACTERS_AT_ONCE):
            encoded = tokenizer([texts[key] for key in keys], truncation=True, max_length=most)["input_ids"]
            chains = [
                TokenChain(np.array(ids, np.int32), np.array([0]), np.array([len(ids) - 1]), np.array([row]))
                for row, ids in enumerate(encoded)
            ]
            states = np.empty((len(keys), 1, shape.width), np.float32)
            extractor.run(chains, states)
            if not np.isfinite(states).all():
                raise NotFiniteError(
                    f"The states of {model.ref.name} are NaN or infinite. Check its weights."
                )
            for key, ids, (mean,) in zip(keys, encoded, states, strict=True):
                vector = (mean / (np.linalg.norm(mean) or 1)).astype("<f4")
                yield key, (base64.b64encode(vector.tobytes()).decode(), len(ids))
