"""`consistency`: how far fresh samples agree with a response, and with each other."""

from typing import Any

import numpy as np

from featurestore.utils.hashing import digest
from featurestore.writing.baseline_scores import Scores
from ingest.detectors import meanings
from ingest.detectors.base import Detector, InapplicableError, Subject
from ingest.forward.sampling import Sampling
from ingest.grading.answers import answer_of
from ingest.models import identity, loading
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
        kind = meanings.kind_of((dataset.metadata.generation or {}).get("grader"), references)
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
        self._comparer = meanings.Comparer(kind, entailment)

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
            loading.end_tokens(model.generation_config, loading.load_config(model.ref), model.tokenizer),
            model.shape.context,
        )
