"""`judge`: another model's probability of label 1. It is asked as `ingest judge` asks, but sees no reference."""

import numpy as np

from featurestore.errors import InputError, emit
from featurestore.storage.commits import now
from featurestore.writing.baseline_scores import Scores
from ingest.detectors.base import Detector, InapplicableError, Subject
from ingest.judges.base import lacking_verdicts
from ingest.judges.choosing import choose_judge
from ingest.judges.rubrics import Rubric, cases_of, read_rubric


class JudgeScore(Detector):
    """The judge's cache takes the place of checkpoints."""

    name = "judge"
    options = ("judge", "judge_model", "rubric", "ask_again")

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        asked, metadata = subject.options, subject.dataset.metadata
        if not asked.judge:
            raise InapplicableError("no --judge is given")
        self._cases = cases_of(subject.rows, subject.dataset.states.prompt, with_references=False)
        if not any(self._cases):
            raise InapplicableError("the rows have no text")
        if asked.rubric is not None:
            self._rubric = Rubric(read_rubric(asked.rubric), metadata.label_means, asks_if_right=False)
        else:
            self._rubric = Rubric.for_meaning(metadata.label_means, metadata)
        self._judge = choose_judge(asked.judge, asked.judge_model, asked.concurrency, asked.device)
        if metadata.is_labelled_by(self._judge.identity):
            raise InputError(
                f"{self._judge.identity['model']} made labels of {subject.dataset.name!r}, so it cannot be a baseline "
                "against them. Choose another --judge."
            )
        self.settings = {
            "weights_id": None,
            **self._judge.identity,
            "rubric": self._rubric.describe(),
            "label_means": metadata.label_means,
            **({"asked_again": now()} if asked.ask_again else {}),
        }

    def measure(self) -> Scores:
        rubric = self._rubric
        verdicts = self._judge.verdicts(filter(None, self._cases), rubric, self.subject.options.ask_again)
        chances = {case: verdict.probability(rubric) for case, verdict in verdicts.items()}
        lacking, values = lacking_verdicts([*verdicts.values()]), set(chances.values()) - {None}
        if not values:
            raise InputError(f"{lacking} So there is no judge baseline. Choose another --judge.")
        if values <= {0, 1}:
            emit(
                [
                    "The judge gives no log-probabilities, so its scores are 0 and 1, and its AUC is the lower for it."
                ]
            )
        settings = self.settings
        if n_failed := sum(verdict.note == "failed" for verdict in verdicts.values()):
            settings = settings | {"n_failed": n_failed}
        emit([lacking] if lacking else [])
        cost = float(np.mean([verdict.n_tokens for verdict in verdicts.values() if verdict.n_tokens]))
        return Scores(
            settings, cost, {"judge_score": [chances[case] if case else None for case in self._cases]}
        )
