"""Baselines of numbers that are stored with the rows: the model's confidence, and what `ingest baselines` adds."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import safetensors.numpy

from analyses.data.features import Features
from analyses.data.splits import Fit
from analyses.evaluation.baselines.base import Baseline, Scorer, UnavailableError, measured
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.metrics import AUC
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.utils.arrays import Array
from featurestore.errors import Caution, InputError, WarningCode
from featurestore.query import Fitting
from featurestore.storage.datasets import Dataset

_DOUBT_MEANS = {"error": 1, "true": -1}  # by what label 1 means, whether doubt speaks for it


def _number(value: Any) -> float:
    try:
        return float(value) if np.isfinite(float(value)) else np.nan
    except (TypeError, ValueError):
        return np.nan


class BestField(Baseline):
    """Of some fields of `extra`, the one and the direction with the best AUC on each fit's own training rows.

    A field counts if at least half of the test rows have it. A row without it gets their median, and is `unscored`.
    """

    # In order of preference, each with the sign that makes it rise with doubt. That decides only where the
    # training rows do not.
    fields: Mapping[str, int]
    remedy: str  # how to get them

    def __init__(self, experiment: Experiment) -> None:
        examples, pair, rows, tested = (
            experiment.examples,
            experiment.pair,
            experiment.rows,
            experiment.tested,
        )
        extras = self.extras(experiment)
        self._doubt: dict[str, Scorer] = {}
        lacking = {}
        for field, sign in self.fields.items():
            values = np.full(len(examples), np.nan)
            values[rows] = [sign * _number(extra.get(field)) for extra in extras]
            lacking[field] = tested[np.isnan(values[tested])]
            if 2 * len(lacking[field]) <= len(tested):
                self._doubt[field] = measured(np.nan_to_num(values, nan=np.nanmedian(values[tested])), rows)
        if not self._doubt:
            raise UnavailableError(f"most rows of {pair.test.name} have none of its fields. {self.remedy}")
        self._labels, means = examples.target.values, examples.meaning(pair.test.datasets[0])
        self._assumed_sign = self.assumed_sign(means, pair.test.datasets[0].metadata.label_means)
        self._lift = cache(self._training_lift)
        self.chosen = [self._best_field(fit) for fit in pair.fits.values()]
        if not self._assumed_sign and not any(
            self._lift(fit, name) for fit in pair.fits.values() for name in self._doubt
        ):
            raise UnavailableError(
                f"the training rows do not show which way it points, and label 1 means {means!r}. {self.remedy}"
            )
        self.unscored = np.concatenate([lacking[field] for field in self.chosen])
        self.cautions = [
            Caution(
                WarningCode.BASELINE_INCOMPLETE,
                f"{len(lacking[field])} of the {len(tested)} test rows have no {field}, and were given the median.",
            )
            for field in self.chosen
            if len(lacking[field])
        ]

    def extras(self, experiment: Experiment) -> list[dict[str, Any]]:
        """The fields of each of `experiment.rows`."""
        return experiment.examples.extras(experiment.rows)

    def assumed_sign(self, means: str, stored_means: str) -> int:
        """Whether the signed fields speak for label 1 or against it, by what that means in the query. 0 is unknown."""
        return _DOUBT_MEANS.get(means, 0)

    def _training_lift(self, fit: Fit, field: str) -> float:
        return round(AUC.of(self._doubt[field](fit, fit.rows), self._labels[fit.rows]) - 0.5, 12)

    def _best_field(self, fit: Fit) -> str:
        return max(self._doubt, key=lambda field: abs(self._lift(fit, field)))

    def _signed(self, field: str, fit: Fit, rows: Array) -> Array:
        return (np.sign(self._lift(fit, field)) or self._assumed_sign) * self._doubt[field](fit, rows)

    def scores(self, fit: Fit, rows: Array) -> Array:
        return self._signed(self._best_field(fit), fit, rows)

    def columns(self) -> Sequence[Scorer]:
        return list(self._doubt.values())

    def variants(self) -> Mapping[str, Scorer]:
        return {field: partial(self._signed, field) for field in self._doubt} if len(self._doubt) > 1 else {}


class Confidence(BestField):
    name = "confidence"
    fields = {"logprob": -1, "logprob_mean": -1, "logprob_min": -1, "logprob_first": -1, "entropy": 1}  # noqa: RUF012
    remedy = (
        "To add log-probabilities, repeat the ingest with --confidence, or give store.add a logprob column"
    )


class UsersColumn(BestField):
    """Any number that the user has. It was asked for by name, so what keeps it out is refused."""

    cost = None
    remedy = "Name a column or SQL expression with a number for each row"

    def __init__(self, experiment: Experiment, column: str) -> None:
        if experiment.examples.target.kind != "binary":
            raise InputError("A column as a baseline needs a binary target. Leave --baseline out.")
        self.name, self.fields = column, {column: 1}
        try:
            super().__init__(experiment)
        except UnavailableError:
            raise InputError(f"The baseline {column!r} has no number in most rows. {self.remedy}.") from None

    def extras(self, experiment: Experiment) -> list[dict[str, Any]]:
        values = experiment.examples.values(self.name)
        known = (number for row in experiment.rows if np.isfinite(number := _number(values[row])))
        if len(set(known)) == 1:
            raise InputError(
                f"The baseline {self.name!r} is the same in every row, so it ranks none. Leave it out."
            )
        return [{self.name: values[row]} for row in experiment.rows]

    def assumed_sign(self, means: str, stored_means: str) -> int:
        return 1


def _cost(experiment: Experiment, name: str, datasets: Sequence[Dataset]) -> float | None:
    """The baseline's mean cost on these datasets, unless they are without its record.

    Raises:
        UnavailableError: If one of its models made labels that it would be compared with.
    """
    records = [record for item in datasets if (record := item.metadata.baselines.get(name))]
    for settings in (record.settings for record in records):
        entailment = {"model": settings.get("entailment_model"), "weights_id": settings.get("entailment")}
        for model in (settings, entailment):
            if model["model"] and any(
                item.metadata.is_labelled_by(model) for item in experiment.examples.datasets
            ):
                raise UnavailableError(f"its model, {model['model']}, made some of the labels")
    return float(np.mean([record.cost for record in records])) if records else None


class _StoredFields(BestField):
    """The data's own column counts too, if it has the name of the last field, which no other column is likely to."""

    def __init__(self, experiment: Experiment) -> None:
        tested, mark = experiment.examples.datasets_of(experiment.tested), list(self.fields)[-1]
        if not any(mark in item.metadata.extra_types for item in tested):
            raise UnavailableError
        self.cost = _cost(experiment, self.name, tested)
        self.remedy = f"Add it to each dataset with `ingest baselines NAME --only {self.name}`"
        super().__init__(experiment)


class PTrue(_StoredFields):
    name = "p_true"
    fields = {"p_true": -1}  # noqa: RUF012


class Consistency(_StoredFields):
    name = "consistency"
    fields = {"agreement": -1, "semantic_entropy": 1}  # noqa: RUF012


class Judge(_StoredFields):
    name = "judge"
    fields = {"judge_score": 1}  # noqa: RUF012

    def __init__(self, experiment: Experiment) -> None:
        super().__init__(experiment)
        if (target := experiment.examples.target_name) != "label":
            raise UnavailableError(f"the judge was asked for the label, and the target is {target}")

    def assumed_sign(self, means: str, stored_means: str) -> int:
        return int(means == stored_means)


class Embedding(Baseline):
    """`StandardScaler → Ridge(alpha=width)` on a text encoder's vectors, with the classes balanced.

    That penalty is strong for a few hundred rows and slight for many, so no fit is spent on choosing it.
    """

    name = "embedding"
    tasks = ("binary", "classes", "number")

    def __init__(self, experiment: Experiment) -> None:
        examples, datasets = experiment.examples, experiment.examples.datasets_of(experiment.rows)
        records = [item.metadata.baselines.get(self.name) for item in datasets]
        if not any(records):
            raise UnavailableError
        if len({record and record.settings["weights_id"] for record in records}) > 1:
            raise UnavailableError(
                "the datasets do not all have one by the same encoder. Add it to each with "
                "`ingest baselines NAME --only embedding`"
            )
        self.cost = _cost(experiment, self.name, examples.datasets_of(experiment.tested))
        matrix, stored_rows = np.empty(0), examples.integers("row")
        for item in datasets:
            tensors = safetensors.numpy.load(
                examples.snapshot.file(item.metadata_id, "embedding.safetensors", item.title)
            )
            if not matrix.size:
                matrix = np.zeros((len(examples), tensors["vectors"].shape[1]), np.float32)
            rows = experiment.rows[examples.dataset_index[experiment.rows] == examples.datasets.index(item)]
            matrix[rows] = tensors["vectors"][tensors["index"][stored_rows[rows]]]
        self._experiment, self._features, self._probe = experiment, Features(matrix), cache(self._fitted)

    def _fitted(self, fit: Fit) -> Probe:
        experiment, features = self._experiment, self._features
        weights = experiment.splitter.weights(fit)
        data = TrainingSet(features, fit.rows, Fitting(pca=0), experiment.execution, row_weights=weights)
        return data.fit_penalised(experiment.examples.target.take(fit.rows), 1 / features.width, squared=True)

    def scores(self, fit: Fit, rows: Array) -> Array:
        execution = self._experiment.execution
        execution.advance(0)  # which lets the query be cancelled
        return score(self._features, rows, [self._probe(fit)], execution.tuning)[:, 0]
