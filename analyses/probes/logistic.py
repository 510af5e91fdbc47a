"""L2-penalised logistic regression, as scikit-learn's `LogisticRegression(C)`."""

from analyses.data.targets import Target
from analyses.probes.family import Family
from analyses.probes.fitted import Probe
from analyses.probes.training import TrainingSet


def fit(data: TrainingSet, target: Target, C: float) -> Probe:
    return (data.fit_penalised if target.kind == "binary" else data.fit_outputs)(target, C, squared=False)


FAMILY = Family(fit, takes_C=True, ignores_rotation=True, gives_logits=True, tasks=("binary", "classes"))
