"""The baselines that need a model, whose scores `ingest baselines` has stored with the rows."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import safetensors.numpy

from analyses.data.features import Features
from analyses.data.splits import Fit
from analyses.evaluation.baselines.base import Baseline, NotRunError, UnavailableError
from analyses.evaluation.baselines.confidence import BestField
from analyses.evaluation.experiment import Experiment
from analyses.probes.probe import Probe, score
from analyses.probes.training import TrainingSet
from analyses.utils.arrays import Array
from featurestore.query import Fitting
from featurestore.storage.datasets import Dataset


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


def _datasets(experiment: Experiment, rows: Array) -> list[Dataset]:
    return [
        experiment.examples.datasets[index] for index in np.unique(experiment.examples.dataset_index[rows])
    ]


class _StoredFields(BestField):
    """The data's own column counts too, if it has the name of the last field, which no other column is likely to."""

    def __init__(self, experiment: Experiment) -> None:
        tested, mark = _datasets(experiment, experiment.tested), list(self.fields)[-1]
        if not any(mark in item.metadata.extra_types for item in tested):
            raise NotRunError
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
        examples, datasets = experiment.examples, _datasets(experiment, experiment.rows)
        records = [item.metadata.baselines.get(self.name) for item in datasets]
        if not any(records):
            raise NotRunError
        if len({record and record.settings["weights_id"] for record in records}) > 1:
            raise UnavailableError(
                "the datasets do not all have one by the same encoder. Add it to each with "
                "`ingest baselines NAME --only embedding`"
            )
        self.cost = _cost(experiment, self.name, _datasets(experiment, experiment.tested))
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
