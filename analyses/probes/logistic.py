"""L2-penalised logistic regression, as scikit-learn's `LogisticRegression(C)`."""

from functools import partial

from analyses.probes.family import Family
from analyses.probes.training import TrainingSet

FAMILY = Family(
    partial(TrainingSet.fit_penalised, squared=False),
    takes_C=True,
    ignores_rotation=True,
    gives_logits=True,
    tasks=("binary", "classes"),
)
