"""Detectors that see no states. To add one, subclass `Baseline` in a module here and list it in `BASELINES`."""

from collections.abc import Sequence

from analyses.evaluation.baselines.base import Baseline, UnavailableError
from analyses.evaluation.baselines.length import Length
from analyses.evaluation.baselines.stored import Confidence, Consistency, Embedding, Judge, PTrue, UsersColumn
from analyses.evaluation.baselines.text import Text
from analyses.evaluation.experiment import Experiment
from featurestore.errors import Caution, WarningCode

BASELINES: list[type[Baseline]] = [Text, Length, Confidence]
STRONG: list[type[Baseline]] = [PTrue, Consistency, Embedding, Judge]  # those that `ingest baselines` adds


def available(
    experiment: Experiment, columns: Sequence[str] = (), optional: Sequence[type[Baseline]] = ()
) -> tuple[dict[str, Baseline], list[Caution]]:
    """The baselines that the data allows, by name, and what there is to say of them.

    The absence of any other is explained too, unless it is `optional`.
    """
    baselines, cautions = {}, list[Caution]()
    for kind in (*BASELINES, *STRONG):
        if experiment.examples.target.kind not in kind.tasks:
            continue
        try:
            baselines[kind.name] = kind(experiment)
            cautions += baselines[kind.name].cautions
        except UnavailableError as reason:
            if reason.args and kind not in optional:
                message = f"There is no {kind.name} baseline, because {reason}."
                cautions.append(Caution(WarningCode.BASELINE_LEFT_OUT, message))
    for column in dict.fromkeys(columns):
        is_taken = column in ("probe", *(kind.name for kind in (*BASELINES, *STRONG)))
        baseline = baselines[f"column {column}" if is_taken else column] = UsersColumn(experiment, column)
        cautions += baseline.cautions
    return baselines, cautions
