"""A stored dataset as a detector sees it, and what a detector has to do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from featurestore.catalog.snapshot import Snapshot
from featurestore.storage.datasets import Dataset
from featurestore.utils.hashing import digest
from featurestore.writing.baseline_scores import Scores
from ingest.models import identity, resolver
from ingest.models.loading import Model
from ingest.options import BaselineOptions
from ingest.workers import jobs


class InapplicableError(Exception):
    """The dataset lacks what a detector needs. The message completes "There is no such baseline, because …"."""


@dataclass
class Subject:
    """The dataset that is being scored."""

    snapshot: Snapshot
    dataset: Dataset
    options: BaselineOptions
    given: identity.ModelRef | None = None  # its model, if the caller has it loaded

    @cached_property
    def rows(self) -> list[dict[str, Any]]:
        """Without their labels."""
        return [row | {"label": None} for row in self.snapshot.rows(self.dataset)]

    def model(self) -> Model:
        """The language model that made its states. Its weights live as long as the detector that asked for it."""
        states, options = self.dataset.states, self.options
        if not (self.given or states.source):
            raise InapplicableError("the store cannot load the model that made these states")
        if states.hooks and not self.given:
            raise InapplicableError("these states were made under hooks, which the store does not have")
        ref = resolver.model_of(self.dataset, self.given)
        model = Model(ref, states.dtype, options.device, batch_tokens=options.batch_tokens)
        if model.shape.is_encoder:
            raise InapplicableError("the model is an encoder, which cannot be asked anything")
        return model


class Detector(ABC):
    """Making one loads no weights. It sets `settings`, or raises `InapplicableError`.

    Attributes:
        settings: All that decides the scores, as JSON holds it. Stored scores with equal settings are kept.
    """

    name: str
    options: tuple[str, ...] = ()  # those that decide its scores. If none is given, any stored scores will do
    settings: dict[str, Any]

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self._checkpoints: list[jobs.Checkpoints] = []

    @abstractmethod
    def measure(self) -> Scores:
        """The scores of all the subject's rows."""

    def resumed(
        self, compute: jobs.Compute, items: dict[str, Any], ref: identity.ModelRef | None, unit: str
    ) -> dict[str, Any]:
        """Each item's result, with progress and checkpoints. With workers, `compute` is pickled for them.

        Args:
            compute: Is given the items that no interrupted run has finished.
            items: By a key that, with the settings, decides the result.
            ref: The model that `compute` loads, if any.
            unit: What the items are. Each step of a detector needs its own.
        """
        snapshot, dataset = self.subject.snapshot, self.subject.dataset
        mark = digest(dataset.states.fingerprint, self.name, self.settings, unit)
        checkpoints = jobs.Checkpoints.claim(snapshot.storage, f"{self.name} of {dataset.name!r}", mark)
        self._checkpoints.append(checkpoints)
        work = jobs.Work(self.subject.options, ref, snapshot.storage.url)
        return jobs.resumed(work, compute, items, checkpoints, self.name, unit)

    def release(self) -> None:
        """Delete its checkpoints, once its scores are committed."""
        for checkpoints in self._checkpoints:
            checkpoints.release()
