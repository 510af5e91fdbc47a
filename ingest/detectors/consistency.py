"""`consistency`: how far fresh samples agree with a response, and with each other."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np

from featurestore.utils.hashing import digest
from featurestore.writing.baseline_scores import Scores
from ingest.detectors.base import Detector, InapplicableError, Subject
from ingest.forward.sampling import Sampling
from ingest.grading import choices, mathematics, words
from ingest.grading.answers import answer_of
from ingest.grading.graders import most
from ingest.layouts.questions import lettered_choices
from ingest.models import identity
from ingest.models.entailment import Entailment
from ingest.prompts.responses import ResponseText
from ingest.prompts.tokens import tokens_hash
from ingest.workers.responding import Decoding, Prompts, Responder, by_prefix, stored_ids

_FEWEST_TOKENS = 64  # that a sample may have, where the responses' limit is not known


class Consistency(Detector):
    """All responses to one prompt are compared with the same samples."""

    name = "consistency"
    options = ("samples", "temperature", "seed", "entailment")

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        dataset, options = subject.dataset, subject.options
        if not dataset.states.responses:
            raise InapplicableError("it needs responses from `ingest generate`")
        self._model = model = subject.model()
        self._prompt_rows = [row for row in subject.rows if row["position"] == "prompt"]
        references = [row["extra"].get("reference") for row in self._prompt_rows]
        kind = kind_of((dataset.metadata.generation or {}).get("grader"), references)
        self.settings = {
            "model": model.ref.name,
            "weights_id": model.ref.weights_id,
            "compared_by": kind,
            **options.model_dump(include={"samples", "temperature", "seed"}),
        }
        entailment = None
        if kind == "entailment":
            entailment = Entailment(identity.identify(options.entailment), options.device)
            self.settings |= {
                "entailment_model": entailment.ref.name,
                "entailment": entailment.ref.weights_id,
            }
        self._comparer = Comparer(kind, entailment)

    def measure(self) -> Scores:
        subject, model, rows = self.subject, self._model, self._prompt_rows
        chains = stored_ids(subject.snapshot, subject.dataset, {row["chain"]["tokens_hash"] for row in rows})
        wanted: Prompts = {}
        keys = {}  # of each chain's samples
        for row in rows:
            prompt = np.array(chains[row["chain"]["tokens_hash"]][: row["token_index"] + 1], np.int32)
            keys[row["chain_id"]] = [
                digest("consistency", subject.options.seed, tokens_hash(prompt), number)
                for number in range(subject.options.samples)
            ]
            wanted |= {key: (prompt, int(key[:15], 16)) for key in keys[row["chain_id"]]}
        samples = self.resumed(Responder(model, self._decoding()), by_prefix(wanted), model.ref, "samples")
        answers, costs = {}, []
        for row in rows:
            extra, drawn = row["extra"], [samples[key] for key in keys[row["chain_id"]]]
            prompt = wanted[keys[row["chain_id"]][0]][0]
            in_reasoning = ResponseText(model.tokenizer, prompt.tolist()).starts_in_reasoning
            texts = [(extra["response_text"], extra["cut_off"]), *((s["text"], s["cut_off"]) for s in drawn)]
            question = row["chain"]["text"].removesuffix(f"\n{extra['response_text'].strip()}")
            answers[row["chain"]["tokens_hash"]] = (
                question,
                [answer_of(*text, in_reasoning) for text in texts],
            )
            costs.append(sum(len(sample["ids"]) for sample in drawn))
        values = self.resumed(self._comparer, answers, None, "comparisons")
        fields: dict[str, Any] = {
            name: [values[row["chain"]["tokens_hash"]][at] for row in subject.rows]
            for at, name in enumerate(("agreement", "semantic_entropy"))
        }
        return Scores(self.settings, float(np.mean(costs)), fields)

    def _decoding(self) -> Decoding:
        """A sample ends where a response would have."""
        model, dataset = self._model, self.subject.dataset
        longest = max(row["chain"]["n_tokens"] - row["token_index"] - 1 for row in self._prompt_rows)
        was_reached = any(row["extra"]["cut_off"] for row in self._prompt_rows)
        guessed = max(longest, 1) if was_reached else max(2 * longest, _FEWEST_TOKENS)
        return Decoding(
            (dataset.metadata.generation or {}).get("max_new_tokens", guessed),
            Sampling(self.subject.options.temperature),
            dataset.states.prompt.get("stop") or (),
            model.end_tokens,
            model.shape.context,
        )


_QUESTION_CHARACTERS = 400  # its last ones, since any passage comes first

Answer = tuple[str, bool]  # its text, and whether it reached its final answer
Pair = tuple[int, int]  # the places of two answers, the earlier first


def kind_of(grader: str | None, references: Sequence[Any]) -> str:
    """What compares answers: `math`, `choice`, `yes_or_no` or `entailment`. The references tell only their kind."""
    texts = [str(item[0] if isinstance(item, list) else item) for item in references if item is not None]
    if most(texts, choices.yes_or_no):
        return "yes_or_no"
    if grader in ("math", "choice"):
        return grader
    if grader != "text" and most(texts, lambda text: re.fullmatch("[A-J]", text)):
        return "choice"
    return "math" if grader != "text" and most(texts, mathematics.is_math) else "entailment"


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
        is_same = mathematics.equal if self.kind == "math" else operator.eq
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
