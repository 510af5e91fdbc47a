"""Probe questions. The shell, Python, HTTP and the result cache all take their options from these models."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from featurestore.options import LayerList, Options
from featurestore.util import MAX_LAYER, parse_layers

PROBES = ("logistic", "mass-mean", "lda", "ridge")
_ProbeName = Literal["logistic", "mass-mean", "lda", "ridge"]
_MOST_SLICES = 32


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


def _layers_in_turn(value: Any) -> list[int]:
    return [layer for item in _as_list(value) for layer in parse_layers(item)]


def _layer_or_cv(value: Any) -> int | str:
    text = str(value).strip()
    if text == "cv":
        return text
    if not (text.isascii() and text.isdigit() and len(text) < len(str(MAX_LAYER))):
        raise ValueError(f"{value!r:.60} is not a layer. Give its number, from 0, or cv")
    return int(text)


def _strength(value: Any) -> float | str:
    if value == "cv":
        return "cv"
    try:
        if 1e-8 <= float(value) <= 1e8:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"give a number from 1e-8 to 1e8, or cv, not {value!r:.60}")


def _probe(value: Any) -> Any:
    is_classifier = hasattr(value, "fit") and hasattr(value, "get_params") and not isinstance(value, type)
    if not is_classifier and value not in PROBES:
        raise ValueError(
            f"{value!r:.60} is not one of {', '.join(PROBES)}, or from Python a scikit-learn classifier"
        )
    return value


Name = Annotated[str, Field(min_length=1, max_length=2000)]
Sql = Annotated[str, Field(min_length=1, max_length=10_000)]
Layer = Annotated[int, Field(ge=0, lt=MAX_LAYER)]
Names = Annotated[list[Name], Field(min_length=1, max_length=_MOST_SLICES), BeforeValidator(_as_list)]
OneOrTwo = Annotated[list[Name], Field(min_length=1, max_length=2), BeforeValidator(_as_list)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]
Resamples = Annotated[int, Field(ge=0, le=20_000)]


class Fitting(Options):
    """How a probe is fitted."""

    dataset: Name | None = Field(None, description="Look for the slices only in these datasets.")
    train_where: Sql | None = Field(None, description="An SQL condition on the training rows.")
    probe: Annotated[Any, PlainValidator(_probe, json_schema_input_type=_ProbeName)] = Field(
        "logistic", description="logistic, mass-mean, lda or ridge."
    )
    C: Annotated[Any, PlainValidator(_strength, json_schema_input_type=float | Literal["cv"])] = Field(
        1.0, description="Inverse strength of the L2 penalty, or cv to choose it inside the folds."
    )
    balanced: bool = Field(True, description="Weigh the two classes equally.")
    pca: int = Field(256, ge=0, le=4096, description="Principal components to keep; 0 turns PCA off.")
    folds: int = Field(5, ge=2, le=50, description="Folds for cross-fitting.")
    seed: Seed = Field(0, description="Seed for folds, caps and resamples.")
    bootstrap: Resamples = Field(2000, description="Resamples for the 95% interval; 0 gives none.")
    resample: Literal["groups", "rows"] = Field("groups", description="What the bootstrap draws.")
    max_train: int | None = Field(None, ge=2, le=2**31, description="A seeded cap on each fit's rows.")
    target: Name = Field("label", description="The binary column, or SQL expression, to predict.")
    group_by: Sql | None = Field(None, description="An SQL expression to use in place of group_id.")
    flip: Name | None = Field(None, description="Datasets whose labels are inverted, with commas between.")


class Question(Fitting):
    """What all probe questions share."""

    test_where: Sql | None = Field(None, description="An SQL condition on the test rows.")
    pca_fit: Literal["train", "all"] = Field(
        "train", description="Fit the scaler and PCA on each fit's rows, or once on both slices' datasets."
    )
    split: Literal["groups", "rows"] = Field(
        "groups", description="Folds keep groups whole, or are stratified by row and ignore groups."
    )
    center: Literal["none", "dataset", "position", "step"] = Field(
        "none", description="Subtract the mean state of each dataset, position or step."
    )
    features: Literal["states", "tokens"] = Field(
        "states", description="Hidden states, or next-token probabilities from the logit lens."
    )
    aggregate: Literal["none", "mean", "max", "last"] = Field(
        "none", description="Pool each chain's test scores before any metric."
    )

    @model_validator(mode="after")
    def _tokens_are_not_states(self) -> Self:
        if self.features == "tokens" and (self.center != "none" or self.pca_fit != "train"):
            raise ValueError("center and pca_fit apply to states, not to features=tokens. Leave them out")
        return self


class _OneModel(Question):
    model: Name | None = Field(None, description="The model, where the store has several.")


class _OnePair(_OneModel):
    train: Name = Field(description="The slice to train on.", examples=["final"])
    test: Name | None = Field(None, description="The slice to test on. Default: train.", examples=["answer"])


class AucQuery(_OnePair):
    """How well a probe trained on one slice ranks another."""

    layer: Annotated[Any, PlainValidator(_layer_or_cv, json_schema_input_type=Layer | Literal["cv"])] = Field(
        description="The layer, or cv to choose it inside the folds.", examples=[27]
    )
    test_layer: Layer | None = Field(None, description="The layer to test on. Default: layer.")
    layers: LayerList = Field(None, description="Candidates for layer=cv. Default: all but the model's last.")
    repeats: int = Field(1, ge=1, le=50, description="Also give the spread over this many fold seeds.")
    metrics: bool = Field(
        False, description="Add accuracy, average precision, Brier, TPRs and the ROC curve."
    )
    control: Name | None = Field(None, description="A slice whose negatives set the TPRs' thresholds.")
    control_where: Sql | None = Field(None, description="An SQL condition on the control rows.")
    scores: bool = Field(False, description="Also print, or put in the JSON, each test row's score.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layer == "cv" and self.test_layer is not None:
            raise ValueError("layer=cv tests on the layer that it chooses. Leave test_layer out")
        if self.layer != "cv" and self.layers is not None:
            raise ValueError("layers lists the candidates for layer=cv. For an AUC at each, use sweep")
        if self.control_where and not self.control:
            raise ValueError("control_where narrows the control slice. Name that with control")
        return self


class SweepQuery(Question):
    """The AUC at each layer, for each train slice on each test slice."""

    model: Names | None = Field(None, description="The model. Repeat it to compare several by depth.")
    train: Names = Field(description="A slice to train on. Repeat it for several.", examples=[["final"]])
    test: Names | None = Field(None, description="A slice to test on; repeatable. Default: each train slice.")
    layers: LayerList = Field(None, description="Layers such as 0-8,27. Default: all.")


class MatrixQuery(_OneModel):
    """Train layer × test layer for one pair of slices, or train slice × test slice at one layer."""

    over: Literal["layers", "slices"] = Field("layers", description="What the two axes are.")
    train: Names = Field(description="A slice to train on. Over slices, repeat it.", examples=[["final"]])
    test: Names | None = Field(None, description="A slice to test on. Default: the train slices.")
    layer: Layer | None = Field(None, description="The layer, for a matrix over slices.")
    layers: LayerList = Field(None, description="Layers such as 0-8,27, over layers. Default: all.")
    stride: int = Field(1, ge=1, le=MAX_LAYER, description="Take every this many layers.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.over == "slices" and (self.layer is None or self.layers is not None or self.stride != 1):
            raise ValueError("A matrix over slices is at one layer: give layer, and no layers or stride")
        if self.over == "layers" and (
            self.layer is not None or max(len(self.train), len(self.test or ())) > 1
        ):
            raise ValueError(
                "A matrix over layers takes one train slice, one test slice and no layer. "
                "For several slices at one layer, set over to slices"
            )
        return self


class EnsembleQuery(_OnePair):
    """One AUC from several layers."""

    method: Literal["concat", "top", "mean"] = Field(
        "concat", description="Concatenate all layers or the top ones, or average the layers' scores."
    )
    layers: LayerList = Field(None, description="Default: all; for top, all but the model's last.")
    top: int = Field(5, ge=1, le=MAX_LAYER, description="How many layers top takes, by training rows alone.")
    scores: bool = Field(False, description="Also print, or put in the JSON, each test row's score.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method != "top" and self.top != 5:
            raise ValueError("top counts the layers of method=top. Set that method, or leave top out")
        return self


class CompareQuery(_OneModel):
    """The first AUC minus the second. An option that is given once holds for both."""

    train: OneOrTwo = Field(
        description="The train slice, once or twice.", examples=[["intermediate", "final"]]
    )
    test: OneOrTwo | None = Field(None, description="The test slice, once or twice. Default: train.")
    layer: Annotated[
        list[Layer],
        Field(max_length=2),
        BeforeValidator(_layers_in_turn, json_schema_input_type=list[Layer]),
    ] = Field(description="The layer, once or twice.", min_length=1, examples=[[27]])
    versus: Names | None = Field(
        None, description="OPTION=VALUE for the second question alone, such as features=tokens; repeatable."
    )

    def questions(self) -> tuple[AucQuery, AucQuery]:
        shared = {name: getattr(self, name) for name in _OneModel.model_fields}
        first, second = (
            {**shared, "train": self.train[i], "test": self.test and self.test[i], "layer": self.layer[i]}
            for i in (0, -1)
        )
        for change in self.versus or ():
            name, _, value = change.partition("=")
            second[name.strip().replace("-", "_")] = value
        return AucQuery.of(first), AucQuery.of(second)

    @model_validator(mode="after")
    def _differ(self) -> Self:
        first, second = self.questions()
        if first == second:
            raise ValueError("The two questions are the same. Give train, test or layer twice, or versus")
        if any(getattr(first, name) != getattr(second, name) for name in ("bootstrap", "resample")):
            raise ValueError("bootstrap and resample hold for the difference, so versus cannot change them")
        return self


class ControlsQuery(_OnePair):
    """A probe beside shuffled labels, random directions and baselines that see no states."""

    layer: Layer = Field(description="The layer.", examples=[27])
    shuffles: int = Field(99, ge=1, le=1000, description="Refits on shuffled labels.")
    directions: int = Field(199, ge=1, le=1000, description="Random directions.")


class FitQuery(Fitting):
    """A probe to save."""

    model: Name | None = Field(None, description="The model, where the store has several.")
    train: Name = Field(description="The slice to train on.")
    layer: Layer = Field(description="The layer.")
    fpr: float = Field(0.05, gt=0, lt=1, description="The false-positive rate that sets the threshold.")
    per: Literal["step", "chain"] = Field(
        "step", description="Whether that rate is of steps or whole chains."
    )


class ApplyQuery(Options):
    """A saved probe on stored rows."""

    test: Name = Field(description="The slice to score.")
    dataset: Name | None = Field(None, description="Look for the slice only in these datasets.")
    model: Name | None = Field(None, description="The model. Default: the probe's.")
    test_where: Sql | None = Field(None, description="An SQL condition on the rows.")
    flip: Name | None = Field(None, description="Datasets whose labels are inverted, with commas between.")
    seed: Seed = Field(0, description="Seed for the resamples.")
    bootstrap: Resamples = Field(2000, description="Resamples for the 95% interval; 0 gives none.")
    resample: Literal["groups", "rows"] = Field("groups", description="What the bootstrap draws.")
    scores: bool = Field(False, description="Also print, or put in the JSON, each row's score.")


class StudyOptions(Options):
    """The data that a study runs on, and its few choices."""

    model: Name | None = Field(None, description="The model, where the store has several.")
    dataset: Name | None = Field(None, description="cross-position: the chains. Default: cot_chains.")
    train: Name | None = Field(
        None, description="cross-format: the dataset to train on. Default: arithmetic."
    )
    test: Name | None = Field(None, description="cross-format: the other dataset. Default: capitals.")
    stride: int = Field(1, ge=1, le=MAX_LAYER, description="Take every this many layers in the layer grid.")
    seed: Seed = Field(0, description="Seed for folds, caps and resamples.")
    bootstrap: int = Field(2000, ge=100, le=20_000, description="Resamples for the 95% intervals.")
