"""Which answers to a question mean the same, and the agreement and semantic entropy that follow."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from ingest.grading import choices, mathematics, words
from ingest.layouts.questions import lettered_choices
from ingest.models.entailment import Entailment

_QUESTION_CHARACTERS = 400  # its last ones, since any passage comes first

Answer = tuple[str, bool]  # its text, and whether it reached its final answer
Pair = tuple[int, int]  # the places of two answers, the earlier first


def kind_of(grader: str | None, references: Sequence[Any]) -> str:
    """What compares answers: `math`, `choice`, `yes_or_no` or `entailment`. The references tell only their kind."""
    texts = [str(item[0] if isinstance(item, list) else item) for item in references if item is not None]

    def most(test: Callable[[str], object]) -> bool:
        return sum(bool(test(text)) for text in texts) > len(texts) / 2

    if most(choices.yes_or_no):
        return "yes_or_no"
    if grader in ("math", "choice"):
        return grader
    if grader != "text" and most(lambda text: re.fullmatch("[A-J]", text)):
        return "choice"
    return "math" if grader != "text" and most(mathematics.is_math) else "entailment"


@dataclass(frozen=True)
class Comparer:
    """A `Compute` of a question with its answers, the response's first. It gives the agreement and the entropy.

    Answers with the same words always agree. Otherwise one that is empty, or in which a grader finds no final answer,
    agrees with no other.
    """

    kind: str
    entailment: Entailment | None

    def __call__(self, items: dict[str, tuple[str, list[Answer]]], say: Any) -> Iterator[tuple[str, Any]]:
        for key, (question, answers) in items.items():
            texts = [text for text, _ in answers]
            pairs = {(a, b) for a, b in combinations(range(len(texts)), 2) if texts[a] and texts[b]}
            is_same = words.same if self.entailment else operator.eq  # in a formula, punctuation counts
            equal = {(a, b) for a, b in pairs if is_same(texts[a], texts[b])}
            others = sorted(pairs - equal)
            if self.entailment:
                alike = _entailing(self.entailment, question, texts, others)
            else:
                alike = self._graded_alike(question, answers, others)
            yield key, (None, None) if alike is None else _summary(len(texts), equal | alike)

    def _graded_alike(self, question: str, answers: Sequence[Answer], pairs: Sequence[Pair]) -> set[Pair]:
        read: dict[str, Callable[[str], str | None]] = {
            "math": lambda text: mathematics.stated_result(text, question),
            "choice": lambda text: choices.chosen(text, lettered_choices(question)),
            "yes_or_no": choices.said_yes_or_no,
        }
        finals = [(read[self.kind](text) if is_final else None) or "" for text, is_final in answers]
        is_same = mathematics.same_result if self.kind == "math" else operator.eq
        return {(a, b) for a, b in pairs if finals[a] and finals[b] and is_same(finals[a], finals[b])}


def _entailing(model: Entailment, question: str, texts: Sequence[str], pairs: list[Pair]) -> set[Pair] | None:
    """The pairs in which each answer entails the other. None if some are too long for the model to tell."""
    claims = [f"{question[-_QUESTION_CHARACTERS:]} {text}" for text in texts]
    for direction in (1, -1):
        chances = model.probabilities([(claims[a], claims[b]) for a, b in (p[::direction] for p in pairs)])
        if any(map(math.isnan, chances)):
            return None
        pairs = [pair for pair, chance in zip(pairs, chances, strict=True) if chance > 0.5]
    return set(pairs)


def _summary(n_answers: int, same: set[Pair]) -> tuple[float, float]:
    """Each sample joins the first meaning whose first sample it agrees with. The entropy is in nats."""
    samples, sizes = range(1, n_answers), dict[int, int]()
    for sample in samples:
        first = next((other for other in sizes if (other, sample) in same), sample)
        sizes[first] = sizes.get(first, 0) + 1
    entropy = sum(size / len(samples) * math.log(len(samples) / size) for size in sizes.values())
    return sum((0, sample) in same for sample in samples) / len(samples), entropy
