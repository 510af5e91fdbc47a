"""`auc`: one train slice, one test slice."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from analyses import first_error, metrics, statistics
from analyses.design import Design, Fit, Pair
from analyses.engine import Engine, Probes, fits_of
from analyses.judging import Judge, cell_warnings
from analyses.lapack import Array
from analyses.results import AucResult, Spread
from analyses.scene import Scene, Wanted
from analyses.work import Work
from featurestore.errors import InputError
from featurestore.options import Options
from featurestore.query import AucQuery
from featurestore.snapshot import Snapshot


def described(question: Options) -> dict[str, Any]:
    """The question as plain data."""
    options = dict(question)
    if not isinstance(options.get("probe", ""), str):
        options["probe"] = repr(options["probe"])
    return options


class Setting:
    """A question about one pair of slices, ready to run."""

    def __init__(self, snapshot: Snapshot, question: Any, work: Work, more: Sequence[Wanted] = ()) -> None:
        self.question = question
        wanted = [
            (question.train, question.train_where),
            (question.test or question.train, question.test_where),
        ]
        self.scene = Scene(snapshot, question, [*wanted, *more], question.model, work)
        self.design = Design(self.scene, question)
        self.engine = Engine(self.design, work)
        self.pair = self.design.pair(*(self.scene.slices[key] for key in wanted))
        self.judge = Judge(self.design, self.pair)

    def at(self, layers: Sequence[int], pairs: Sequence[Pair] = ()) -> dict[Fit, Sequence[int]]:
        return dict.fromkeys(fits_of([self.pair, *pairs]), self.scene.layers(layers))

    def warnings(self) -> list[str]:
        return self.design.warnings([self.pair]) + self.judge.warnings()

    def result(
        self, scores: Array, layer: int | None, warnings: Sequence[str] = (), **more: Any
    ) -> AucResult:
        pooled = self.judge.pooled(scores)
        cell = self.judge.cell(pooled, layer, getattr(self.question, "test_layer", None))
        return AucResult(
            **dict(cell),
            query=described(self.question),
            datasets=self.scene.provenance(),
            warnings=list(dict.fromkeys([*self.warnings(), *cell_warnings([cell]), *warnings])),
            scores=self.judge.table(pooled),
            folds=self.design.fold_map(self.pair),
            **more,
        )

    def chosen_C(self, probes: Probes) -> list[float | None] | None:
        return [probes[fit].C for fit in self.pair.fits.values()] if self.question.C == "cv" else None


def _layers(setting: Setting, pairs: Sequence[Pair]) -> Mapping[Fit, Sequence[int]]:
    question = setting.question
    if question.test_layer is not None:
        setting.scene.layers([question.test_layer])
    if question.layer != "cv":
        return setting.at([question.layer], pairs)
    candidates = setting.scene.layers(question.layers, but_last=True)
    return {fit: ranked[:1] for fit, ranked in setting.engine.ranked_layers(setting.pair, candidates).items()}


def auc(snapshot: Snapshot, question: AucQuery, work: Work) -> AucResult:
    control_key = [(question.control, question.control_where)] if question.control else []
    setting = Setting(snapshot, question, work, control_key)
    scene, pair, judge = setting.scene, setting.pair, setting.judge
    controls = [setting.design.control_pair(pair, scene.slices[key]) for key in control_key]
    layers = _layers(setting, controls)
    (scores, *control_scores), probes = setting.engine.run([pair, *controls], layers, question.test_layer)

    more: dict[str, Any] = {"metrics": {}, "chosen_C": setting.chosen_C(probes)}
    warnings = setting.design.warnings(controls)
    test = metrics.Sample(judge.pooled(scores), judge.labels, judge.units)
    if question.metrics or controls:
        control = None
        for part, own in zip(controls, control_scores, strict=True):
            other = Judge(setting.design, part, both_classes=False)
            control = metrics.Sample(other.pooled(own), other.labels, other.units)
        reference = control or test
        if not len(negatives := reference.scores[reference.labels == 0]):
            raise InputError(
                f"The control slice {question.control!r} has no negatives. Choose one with label 0."
            )
        is_logit = question.probe in ("logistic", "lda") or hasattr(question.probe, "predict_proba")
        more["metrics"] = metrics.more_metrics(test, control, is_logit, question.bootstrap, question.seed)
        more["roc"] = metrics.roc(test.scores, test.labels)
        for fpr in metrics.FALSE_POSITIVE_RATES:
            warnings += metrics.few_above(negatives, fpr, question.control or pair.test.name)
    if question.aggregate == "none" and first_error.applies(scene, pair, question.metrics):
        try:
            thresholds = _step_thresholds(setting, layers)
            more["metrics"].update(first_error.first_error_metrics(judge, scores, thresholds))
        except InputError as error:
            warnings.append(f"First-error accuracy is left out, as its threshold cannot be set. {error}")
    if question.repeats > 1:
        more["spread"] = _spread(snapshot, question, work, statistics.auc(test.scores, test.labels))
        if (
            pair.protocol == "held-out"
            and not question.max_train
            and "cv" not in (question.layer, question.C)
        ):
            warnings.append("A held-out question has no folds, so the seed cannot move its AUC.")
    layer = question.layer
    if layer == "cv":
        more["chosen_layers"] = chosen = [list(layers[fit]) for fit in pair.fits.values()]
        layer = chosen[0][0] if all(own == chosen[0] for own in chosen) else None
    return setting.result(scores, layer, warnings, **more)


def _step_thresholds(setting: Setting, layers: Mapping[Fit, Sequence[int]]) -> dict[int, float]:
    """For each fold, from out-of-fold scores of its probe's own training rows."""
    outer, test_layer = setting.pair.fits, setting.question.test_layer
    inner = {fold: setting.design.inner_pair(fit) for fold, fit in outer.items()}
    thresholds = {}
    for chosen in dict.fromkeys(tuple(layers[fit]) for fit in outer.values()):
        folds = [fold for fold, fit in outer.items() if tuple(layers[fit]) == chosen]
        pairs = [inner[fold] for fold in folds]
        scores, _ = setting.engine.run(pairs, dict.fromkeys(fits_of(pairs), chosen), test_layer)
        for fold, pair, own in zip(folds, pairs, scores, strict=True):
            if (best := first_error.best_threshold(setting.scene, pair.rows, own)) is None:
                raise InputError("The training rows do not hold both wrong and clean chains.")
            thresholds[fold] = best
    return thresholds


def _spread(snapshot: Snapshot, question: AucQuery, work: Work, first: float) -> Spread:
    aucs = [first]
    for seed in range(question.seed + 1, question.seed + question.repeats):
        setting = Setting(snapshot, question.model_copy(update={"seed": seed}), work)
        (scores,), _ = setting.engine.run([setting.pair], _layers(setting, []), question.test_layer)
        aucs.append(statistics.auc(setting.judge.pooled(scores), setting.judge.labels))
    return Spread(aucs=aucs, mean=float(np.mean(aucs)), sd=float(np.std(aucs, ddof=1)))
