"""`ingest baselines`: the detectors that need a model, added to a stored dataset for the audit to compare with."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from featurestore.catalog import slices
from featurestore.errors import ConflictError, InputError, emit, listing, needs_extra
from featurestore.opening import StoreLike, open_local
from featurestore.options import takes
from featurestore.writing.baseline_scores import add_scores, key_of
from ingest.models import resolver
from ingest.options import BaselineOptions

if TYPE_CHECKING:
    from ingest.detectors.base import Detector, Subject


@dataclass(frozen=True)
class BaselinesResult:
    """What `baselines` did."""

    dataset: str
    """The dataset's name."""
    model: str
    """Its model."""
    status: dict[str, str]
    """For each baseline, `stored`, or `unchanged` if the dataset had it."""
    cost: dict[str, float]
    """For each of those, the extra model tokens for one example."""
    left_out: dict[str, str]
    """For each of the others, why."""

    def __str__(self) -> str:
        lines = [
            f"{name} is {status}. It costs {self.cost[name]:.0f} tokens an example."
            for name, status in self.status.items()
        ]
        lines += [f"{name} is left out, because {reason}." for name, reason in self.left_out.items()]
        return "\n".join(lines)


@takes(BaselineOptions)
def baselines(
    name: str, *, store: StoreLike = None, model: Any = None, tokenizer: Any = None, **options: Any
) -> BaselinesResult:
    """Add strong baselines to a stored dataset, each in a commit of its own. No states are rewritten.

    Args:
        name: The dataset.
        store: Where it is.
        model: Which of the store's models, or the loaded model that made the states.
        tokenizer: That of a loaded model.

    Returns:
        Which baselines the dataset now has, at what cost, and why it cannot have the others.

    Raises:
        InputError: If the dataset cannot have a baseline that `only` names, or any at all.
        ConflictError: If it has one with other settings, and `replace` is not set.
    """
    asked, repository = BaselineOptions.of(options), open_local(store)
    snapshot = repository.snapshot()
    datasets, given = resolver.stored_datasets(snapshot.datasets, name, model, tokenizer)
    dataset = slices.one_dataset(datasets, name, None)
    with needs_extra("ingest"):
        from ingest.detectors.base import Subject

        waiting, kept, left_out = _detectors(Subject(snapshot, dataset, asked, given), set(options))
        status = dict.fromkeys(kept, "unchanged")
        cost = {baseline: dataset.metadata.baselines[baseline].cost for baseline in kept}
        while waiting:
            detector = waiting.pop(0)  # which frees the weights of the one before
            scores = detector.measure()
            add_scores(snapshot, dataset, detector.name, scores)
            detector.release()
            repository.refresh()
            status[detector.name], cost[detector.name] = "stored", scores.cost
            n_lacking = max((list(values).count(None) for values in scores.fields.values()), default=0)
            if n_lacking and detector.name != "judge":  # which has said why
                emit(
                    [
                        f"{n_lacking} rows have no {detector.name}. Most often their text is too long for the model."
                    ]
                )
    return BaselinesResult(dataset.name, dataset.model, status, cost, left_out)


def _detectors(subject: Subject, given: set[str]) -> tuple[list[Detector], list[str], dict[str, str]]:
    """Those to run, the names of those that are stored, and why the others are left out. No weights are loaded."""
    from ingest.detectors.base import InapplicableError
    from ingest.detectors.consistency import Consistency
    from ingest.detectors.embedding import Embedding
    from ingest.detectors.judge import JudgeScore
    from ingest.detectors.p_true import StoredPTrue

    dataset, options = subject.dataset, subject.options
    waiting, kept, left_out = list["Detector"](), [], {}
    for kind in (StoredPTrue, Consistency, Embedding, JudgeScore):
        if options.only and kind.name not in options.only:
            continue
        held = dataset.metadata.baselines.get(kind.name)
        if held and not (options.replace or given.intersection(kind.options)):
            kept.append(kind.name)
            continue
        try:
            detector = kind(subject)
        except InapplicableError as reason:
            left_out[kind.name] = str(reason)
            continue
        if held and key_of(held.settings) == key_of(
            detector.settings | {"n_failed": held.settings.get("n_failed")}
        ):
            waiting.append(detector)
        elif held and key_of(held.settings) == key_of(detector.settings):
            kept.append(kind.name)
        elif held and not options.replace:
            changed = [
                key
                for key in detector.settings | held.settings
                if held.settings.get(key) != detector.settings.get(key)
            ]
            raise ConflictError(
                f"{dataset.title} has a {kind.name} baseline with other settings ({listing(changed)}). "
                "Pass --replace (replace=True) to replace it."
            )
        else:
            waiting.append(detector)
    if left_out and (options.only or not (waiting or kept)):
        reasons = " ".join(f"There is no {name}, because {reason}." for name, reason in left_out.items())
        raise InputError(f"{dataset.title} cannot have these baselines. {reasons}")
    return waiting, kept, left_out
