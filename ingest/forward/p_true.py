"""P(True): the model is asked whether a text is right, and its yes is weighed against its no."""

import math
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from featurestore.writing.baseline_scores import Scores
from ingest.forward.decoding import Decoder, Rewind, Writer
from ingest.models.loading import Model
from ingest.prompts.settings import PromptSettings
from ingest.prompts.yes_no import answer_logprobs, answer_tokens, around_turns

_QUESTIONS = {
    "statements": "Is that statement true?",
    "steps": "Is that last step correct?",
    "spans": "Is that last part correct?",
}


def question_for(kind: str, in_chat: bool = True) -> str:
    """As a user's turn, or as lines after plain text. It is short, since every response pays for it."""
    question = _QUESTIONS.get(kind, "Is that correct?")
    return f"{question} Answer yes or no." if in_chat else f"\n{question}\nAnswer:"


@dataclass(frozen=True)
class PTrue:
    """`follow_up` is the text that puts the question after a chain: in a chat, as a new turn of the user's."""

    model: Model
    follow_up: str
    ids: list[int]  # of the follow-up
    answers: list[list[int]]

    @classmethod
    def of(cls, model: Model, settings: PromptSettings) -> Self:
        """Raises `InputError` if the tokenizer cannot tell yes from no."""
        tokenizer = model.tokenizer
        turns = around_turns(tokenizer, settings, 4) if settings.chat else None
        question = question_for(settings.kind, in_chat=bool(turns))
        text = turns[2] + question + turns[3] if turns else question
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]
        return cls(model, text, ids, answer_tokens(tokenizer))

    @property
    def settings(self) -> dict[str, Any]:
        ref = self.model.ref
        return {"model": ref.name, "weights_id": ref.weights_id, "question": self.follow_up}

    def scores(self, values: Sequence[float | None], cost: float | None = None) -> Scores:
        """From each row's value. The cost is by default the follow-up's tokens alone."""
        return Scores(self.settings, len(self.ids) if cost is None else cost, {"p_true": values})

    def after(self, chain: list[int], n_cached: int) -> Generator[Rewind, Any, float | None]:
        """For a writer to go on with, once the model has taken the first `n_cached` of the chain's tokens."""
        if not self._fits(len(chain) + len(self.ids)):
            return None
        return self._read((yield Rewind(n_cached, chain[n_cached:] + self.ids)))

    def __call__(self, prompts: dict[str, Any], say: Any) -> Iterator[tuple[str, float | None]]:
        """A `Compute` of token arrays that end in the question. None for one that is past the context."""
        keys = [key for key, ids in prompts.items() if self._fits(len(ids))]
        yield from ((key, None) for key in prompts.keys() - keys)
        if keys:
            decoder = Decoder(self.model.weights, self.model.batch_tokens, say)
            for at, value in decoder.run([self._ask(prompts[key]) for key in keys]):
                yield keys[at], value

    def _ask(self, ids: Any) -> Writer[float | None]:
        return self._read((yield ids.tolist()))

    def _fits(self, n_tokens: int) -> bool:
        return n_tokens <= (self.model.shape.context or n_tokens)

    def _read(self, logits: Any) -> float | None:
        yes, no = answer_logprobs(logits, self.answers)
        return value if math.isfinite(value := float((yes - no).sigmoid())) else None
