"""The options of each probe query. The shell, Python, HTTP and the result cache all use these models."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from featurestore.options import COMMON, OR_LIST, LayerList, Options, group
from featurestore.utils.layer_lists import MAX_LAYER, parse_layers

# The probe families. Each is among the FAMILIES of a module in analyses/probes/families/.
CHAIN_PROBES = ("softmax", "attention", "rolling", "multimax")  # trained through a pooling of tokens
PROBES = ("logistic", "mass-mean", "lda", "ridge", "mlp", *CHAIN_PROBES)
SAME_SIDES = "The two sides are the same. Give train, test or layer twice, or versus"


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


def _probe_or_cv(value: Any) -> Any:
    return value if isinstance(value, str) and value == "cv" else _probe(value)


Name = Annotated[str, Field(min_length=1, max_length=2000)]
Sql = Annotated[str, Field(min_length=1, max_length=10_000)]
CommaNames = Annotated[Name, OR_LIST]  # such as `a,b`, or from Python a list
Layer = Annotated[int, Field(ge=0, lt=MAX_LAYER)]
LayerOrCv = Annotated[Any, PlainValidator(_layer_or_cv, json_schema_input_type=Layer | Literal["cv"])]
ProbeOrCv = Annotated[
    Any,
    PlainValidator(_probe_or_cv, json_schema_input_type=Literal[(*PROBES, "cv")]),
    Field(
        description=f"{', '.join(PROBES)}, or cv to choose among the first three by cross-validation.",
        json_schema_extra=COMMON,
    ),
]
Names = Annotated[list[Name], Field(min_length=1, max_length=32), BeforeValidator(_as_list)]
Slices = Annotated[list[CommaNames], Field(min_length=1, max_length=32), BeforeValidator(_as_list)]
Baselines = Annotated[
    Annotated[list[Sql], Field(max_length=32), BeforeValidator(_as_list)] | None,
    Field(
        description="A column or SQL expression with another detector's score; repeatable.",
        json_schema_extra=COMMON,
    ),
]
Pooling = Literal["none", "mean", "max", "last"]
Center = Annotated[
    Literal["none", "dataset", "position", "step"],
    Field(description="Subtract the mean state of each dataset, position or step, test rows included."),
]
AucMethod = Annotated[
    Literal["within_folds", "pooled"],
    Field(
        description="An AUC compares only rows that the same probe scored, or pools the scores of all folds."
    ),
]
Resample = Annotated[
    Literal["groups", "rows"],
    Field(description="What the bootstrap draws. rows treats a group's rows as independent."),
]
Scores = Annotated[bool, Field(description="Also print, or put in the JSON, each test row's score.")]


def _pools(option: str, value: Any) -> bool:
    """Whether this option's value makes one score of a chain."""
    return value in CHAIN_PROBES if option == "probe" else option in ("pool", "aggregate") and value != "none"


def described(query: Options) -> dict[str, Any]:
    """The query as plain data."""
    options = dict(query)
    if not isinstance(options.get("probe"), str | None):
        options["probe"] = repr(options["probe"])
    return options


class _Rows(Options, title="Choosing rows"):
    model: Name | None = Field(None, description="The model, where the store has several.")
    dataset: CommaNames | None = Field(None, description="Look for the slices only in these datasets.")
    seed: int = Field(0, ge=0, lt=2**31, description="Seed for folds, caps, resamples, shuffles and fits.")


class _Labelled(_Rows, title="Labels, groups and intervals"):
    flip: CommaNames | None = Field(
        None, description="Datasets whose labels are inverted, with commas between."
    )
    group_by: Sql | None = Field(None, description="An SQL expression to use in place of group_id.")
    bootstrap: int = Field(2000, ge=0, le=20_000, description="Resamples for the 95% interval; 0 gives none.")


class _Trained(_Labelled, title="The probe"):
    train_where: Sql | None = Field(None, description="An SQL condition on the training rows.")
    target: CommaNames = Field("label", description="The binary column, or SQL expression, to predict.")
    probe: Annotated[Any, PlainValidator(_probe, json_schema_input_type=Literal[PROBES])] = Field(
        "logistic",
        description=f"{', '.join(PROBES[:-1])} or {PROBES[-1]}. For a number, logistic means ridge.",
        json_schema_extra=COMMON,
    )
    pool: Pooling = Field("none", description="Pool each chain's states, and fit the probe on those.")
    aggregate: Pooling = Field(
        "none", description="Fit on rows, and pool each chain's scores before any metric."
    )


class Fitting(_Trained):
    """How a probe is fitted."""

    C: Annotated[Any, PlainValidator(_strength, json_schema_input_type=float | Literal["cv"])] = Field(
        1.0,
        description="Inverse strength of the L2 penalty of logistic and ridge, or cv to choose it inside the "
        "folds, as it is for a number unless you give one.",
    )
    balanced: bool = Field(True, description="Weigh the classes equally.")
    pca: int = Field(256, ge=0, le=4096, description="Principal components to keep; 0 turns PCA off.")
    folds: int = Field(5, ge=2, le=50, description="Folds for cross-fitting.")
    resample: Resample = "groups"
    max_train: int | None = Field(None, ge=2, le=2**31, description="A seeded cap on each fit's rows.")
    erase: Annotated[Sql, OR_LIST] | None = Field(
        None, description="Columns or SQL expressions to erase linearly from the states before each fit."
    )
    erase_on: CommaNames | None = Field(
        None, description="The slice to fit the eraser on, outside the test groups. Default: each fit's rows."
    )

    @property
    def sets_C(self) -> bool:
        """Whether C was given. Its default depends on the task."""
        return "C" in self.model_fields_set

    def settled(self, task: str) -> Self:
        """With the defaults that depend on the kind of target, now that it is known."""
        defaults: dict[str, Any] = {"task": task} if isinstance(self, AnyTarget) else {}
        if task == "number" and self.probe in ("logistic", "ridge"):
            defaults |= {"probe": "ridge", "C": self.C if self.sets_C else "cv"}
        return self.model_copy(update=defaults)

    @property
    def fits_chains(self) -> bool:
        """Whether a probe's examples are whole chains."""
        return self.pool != "none" or self.probe in CHAIN_PROBES

    @property
    def scores_chains(self) -> bool:
        return self.fits_chains or self.aggregate != "none"

    @model_validator(mode="after")
    def _fits_one_way(self) -> Self:
        ways = [f"{name}={value}" for name, value in dict(self).items() if _pools(name, value)]
        if len(ways) > 1:
            raise ValueError(f"{' and '.join(ways)} each make one score of a chain. Choose one of them")
        if self.erase_on and not self.erase:
            raise ValueError("erase_on says where the eraser is fitted. Name what it removes with erase")
        return self


class AnyTarget(Fitting):
    """For the queries whose target need not be binary."""

    target: CommaNames = Field(
        "label", description="The column or SQL expression to predict. Numbers may be several, with commas."
    )
    task: Literal["auto", "binary", "classes", "number"] = Field(
        "auto", description="What the target holds. auto tells by its values."
    )


class Evaluating(Fitting, title="Evaluation"):
    """What the queries that test a probe share."""

    test_where: Sql | None = Field(
        None, description="An SQL condition on the test rows. train_where does not apply to them."
    )
    pca_fit: Literal["train", "all"] = Field(
        "train", description="Fit the scaler and PCA on each fit's rows, or once on both slices' datasets."
    )
    split: Literal["groups", "rows"] = Field(
        "groups", description="Folds keep groups whole, or are stratified by row and ignore groups."
    )
    center: Center = "none"
    features: Literal["states", "tokens"] = Field(
        "states", description="Hidden states, or next-token probabilities from the logit lens."
    )
    interval: Literal["test", "refit"] = Field(
        "refit",
        description="Intervals count the variance from both training and test rows, or only from test rows, "
        "which is quicker and too narrow.",
    )
    auc_method: AucMethod = "within_folds"

    @model_validator(mode="after")
    def _tokens_are_not_states(self) -> Self:
        if self.features == "tokens" and (self.center != "none" or self.pca_fit != "train"):
            raise ValueError("center and pca_fit apply to states, not to features=tokens. Leave them out")
        if self.features == "tokens" and (self.fits_chains or self.probe == "mlp"):
            raise ValueError("pool and the networks need states. With features=tokens, use a linear probe")
        if self.features == "tokens" and self.erase:
            raise ValueError("erase applies to states, not to features=tokens. Leave one of them out")
        return self


class _Pair(Evaluating):
    train: CommaNames = Field(description="The slice to train on.", examples=["final"])
    test: CommaNames | None = Field(
        None,
        description="The slice to test on. Default: train.",
        examples=["answer"],
        json_schema_extra=COMMON,
    )

    def slice_pairs(self) -> list[tuple[str, str]]:
        return [(self.train, self.test or self.train)]


class AucQuery(_Pair):
    """How well a probe trained on one slice ranks another."""

    layer: LayerOrCv = Field(description="The layer, or cv to choose it inside the folds.", examples=[27])
    test_layer: Layer | None = Field(None, description="The layer to test on. Default: layer.")
    layers: LayerList = Field(None, description="Candidates for layer=cv. Default: all but the model's last.")
    repeats: int = Field(1, ge=1, le=50, description="Also give the spread over this many fold seeds.")
    metrics: bool = Field(
        False, description="Add accuracy, average precision, Brier, TPRs and the ROC curve."
    )
    control: CommaNames | None = Field(None, description="A slice whose negatives set the TPRs' thresholds.")
    control_where: Sql | None = Field(None, description="An SQL condition on the control rows.")
    scores: Scores = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layer == "cv" and self.test_layer is not None:
            raise ValueError("layer=cv tests on the layer that it chooses. Leave test_layer out")
        if self.layer != "cv" and self.layers is not None:
            raise ValueError("layers lists the candidates for layer=cv. For an AUC at each, use sweep")
        if self.control_where and not self.control:
            raise ValueError("control_where narrows the control slice. Name that with control")
        return self


class EvaluateQuery(AnyTarget, AucQuery):
    """How well a probe predicts any target: two classes, many, or numbers."""


class SweepQuery(AnyTarget, Evaluating):
    """The AUC, accuracy or R² at each layer, for each train slice on each test slice."""

    model: Names | None = Field(None, description="The model. Repeat it to compare several by depth.")  # type: ignore[assignment]
    train: Slices = Field(description="A slice to train on. Repeat it for several.", examples=[["final"]])
    test: Slices | None = Field(
        None,
        description="A slice to test on; repeatable. Default: each train slice.",
        json_schema_extra=COMMON,
    )
    layers: LayerList = Field(
        None, description="Layers such as 0-8,27. Default: all.", json_schema_extra=COMMON
    )

    def slice_pairs(self) -> list[tuple[str, str]]:
        return [(train, test) for train in self.train for test in self.test or [train]]


class MatrixQuery(AnyTarget, Evaluating):
    """Train layer × test layer for one pair of slices, or train slice × test slice at one layer."""

    over: Literal["layers", "slices"] = Field("layers", description="What the two axes are.")
    train: Slices = Field(description="A slice to train on. Over slices, repeat it.", examples=[["final"]])
    test: Slices | None = Field(
        None, description="A slice to test on. Default: the train slices.", json_schema_extra=COMMON
    )
    layer: Layer | None = Field(None, description="The layer, for a matrix over slices.")
    layers: LayerList = Field(None, description="Layers such as 0-8,27, over layers. Default: all.")
    stride: int = Field(1, ge=1, le=MAX_LAYER, description="Take every this many layers.")

    def slice_pairs(self) -> list[tuple[str, str]]:
        return [(train, test) for train in self.train for test in self.test or self.train]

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


class EnsembleQuery(_Pair):
    """One AUC from several layers."""

    method: Literal["concat", "top", "mean"] = Field(
        "concat", description="Concatenate all layers or the top ones, or average the layers' scores."
    )
    layers: LayerList = Field(None, description="Default: all; for top, all but the model's last.")
    top: int = Field(5, ge=1, le=MAX_LAYER, description="How many layers top takes, by training rows alone.")
    scores: Scores = False

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.method != "top" and self.top != 5:
            raise ValueError("top counts the layers of method=top. Set that method, or leave top out")
        return self


class CompareQuery(AnyTarget, Evaluating):
    """The first AUC, accuracy or R² minus the second. An option that is given once holds for both."""

    train: Slices = Field(
        max_length=2, description="The train slice, once or twice.", examples=[["intermediate", "final"]]
    )
    test: Annotated[Slices, Field(max_length=2)] | None = Field(
        None, json_schema_extra=COMMON, description="The test slice, once or twice. Default: train."
    )
    layer: Annotated[
        list[Layer],
        Field(max_length=2),
        BeforeValidator(_layers_in_turn, json_schema_input_type=list[Layer]),
    ] = Field(description="The layer, once or twice.", min_length=1, examples=[[27]])
    versus: Names | None = Field(
        None,
        description="OPTION=VALUE for the second side alone, such as features=tokens; repeatable.",
        json_schema_extra=COMMON,
    )

    def sides(self) -> tuple[EvaluateQuery, EvaluateQuery]:
        names = {*Evaluating.model_fields, "task"} - (set() if self.sets_C else {"C"})
        shared = {name: value for name, value in dict(self).items() if name in names}
        first, second = (
            {**shared, "train": self.train[i], "test": self.test and self.test[i], "layer": self.layer[i]}
            for i in (0, -1)
        )
        changes: dict[str, str] = {}
        for change in self.versus or ():
            name, _, value = change.partition("=")
            if changes.setdefault(name.strip().replace("-", "_"), value) != value:
                raise ValueError(f"versus gives {name} twice, and it takes one value")
        if any(_pools(*change) for change in changes.items()):  # it takes the place of the first's pooling
            second = {name: value for name, value in second.items() if not _pools(name, value)}
        if changes.get("probe") in ("mlp", *CHAIN_PROBES):  # which have neither
            second = {name: value for name, value in second.items() if name not in ("C", "pca")}
        return EvaluateQuery.of(first), EvaluateQuery.of(second | changes)

    @model_validator(mode="after")
    def _differ(self) -> Self:
        first, second = self.sides()
        if (dict(first), first.sets_C) == (dict(second), second.sets_C):
            raise ValueError(SAME_SIDES)
        if any(
            getattr(first, name) != getattr(second, name) for name in ("bootstrap", "resample", "interval")
        ):
            raise ValueError(
                "bootstrap, resample and interval hold for the difference, so versus cannot change them"
            )
        return self


class ControlsQuery(AnyTarget, _Pair):
    """A probe beside shuffled labels, random directions and baselines that see no states."""

    layer: Layer = Field(description="The layer.", examples=[27])
    shuffles: int = Field(99, ge=1, le=1000, description="Refits on shuffled labels.")
    directions: int = Field(199, ge=1, le=1000, description="Random directions.")
    baseline: Baselines = None


class AuditQuery(_Trained, title="The audit"):
    """Whether a probe knows anything that the baselines do not; with test or hold_out, whether it holds elsewhere."""

    train: CommaNames = Field(description="The labelled slice, at one position.", examples=["final"])
    test: Slices | None = Field(
        None, description="Another slice to test on; repeatable.", json_schema_extra=COMMON
    )
    hold_out: Sql | None = Field(
        None,
        description="A column or SQL expression, such as dataset. Each of its values is tested on in turn.",
        json_schema_extra=COMMON,
    )
    test_where: Sql | None = Field(None, description="An SQL condition on the rows of the test slices.")
    control: CommaNames | None = Field(
        None,
        description="Ordinary traffic to set the threshold on. It needs no labels. Default: held-out groups of train.",
        json_schema_extra=COMMON,
    )
    control_where: Sql | None = Field(None, description="An SQL condition on the control rows.")
    fpr: float = Field(0.05, gt=0, lt=1, description="The false-positive rate that the threshold is set for.")
    probe: ProbeOrCv = Field(
        "logistic",
        description=f"{', '.join(PROBES)}. With test or hold_out the default is cv, "
        "which chooses among the first three.",
        json_schema_extra=group("The probe"),
    )
    by: Sql | None = Field(
        None,
        description="A column or SQL expression whose values are kinds of row.",
        json_schema_extra=COMMON,
    )
    layers: LayerList = Field(
        None, description="Candidate layers. Default: all, or fewer for large data.", json_schema_extra=COMMON
    )
    baseline: Baselines = None
    bootstrap: int = Field(2000, ge=100, le=20_000, description="Resamples for the 95% intervals.")
    auc_method: AucMethod = "within_folds"

    @property
    def is_transfer(self) -> bool:
        return bool(self.test or self.hold_out)

    def cross_fit(self) -> AucQuery:
        """The query that a verdict is about."""
        options = {name: value for name, value in self if name in AucQuery.model_fields}
        return AucQuery.of(options | {"layer": "cv", "test_where": self.train_where})

    def fitting(self, **chosen: Any) -> "FitQuery":
        """The query that fits its probe, with the layer and what else was `chosen`."""
        options = {name: value for name, value in self if name in FitQuery.model_fields and name != "layers"}
        return FitQuery.of(options | {"task": "binary"} | chosen)

    @model_validator(mode="before")
    @classmethod
    def _chooses_the_kind(cls, options: Any) -> Any:
        is_transfer = isinstance(options, dict) and (options.get("test") or options.get("hold_out"))
        return {"probe": "cv", **options} if is_transfer and cls is AuditQuery else options

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.is_transfer and self.by:
            raise ValueError(
                "by belongs to the verdict on one slice. Leave it out, or give its column as hold_out"
            )
        if self.test_where and not self.test:
            raise ValueError("test_where narrows the test slices. Name those with test")
        if self.control_where and not self.control:
            raise ValueError("control_where narrows the control slice. Name that with control")
        if not self.is_transfer and (self.control or self.fpr != AuditQuery.model_fields["fpr"].default):
            raise ValueError(
                "control and fpr set a threshold, which only matters with test, hold_out or save"
            )
        if not self.is_transfer and self.probe == "cv":
            raise ValueError("probe=cv needs test or hold_out. For a verdict, name the family")
        return self


class ProjectQuery(_Rows, title="The picture"):
    """A slice's states in two dimensions: principal components, or a saved probe's score against what remains."""

    slice: CommaNames = Field(description="The slice to draw.", examples=["final"])
    layer: LayerList = Field(
        None, description="The layer, or several such as 4,8,16 for a panel each.", examples=["27"]
    )
    where: Sql | None = Field(None, description="An SQL condition on the rows that are drawn.")
    fit_on: CommaNames | None = Field(
        None, description="The slice to find the components on. Default: the rows drawn."
    )
    probe: Name | None = Field(
        None, description="A saved probe, whose score is x. It gives the default layer."
    )
    color: Sql = Field("label", description="The column, or SQL expression, that colours the points.")
    shape: Sql | None = Field(
        None, description="One for their shape. Default: the dataset, if there are several."
    )
    center: Center = "none"
    standardize: bool = Field(False, description="Scale each column to variance 1 first, as the probes do.")
    max_points: int = Field(20_000, ge=3, le=200_000, description="A seeded cap on the rows, in each layer.")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.layer or self.probe):
            raise ValueError("Give layer, or a saved probe")
        if self.probe and self.center != "none":
            raise ValueError("A saved probe scores states as they are stored. Leave center out")
        return self


class FitQuery(AnyTarget):
    """A probe to save."""

    train: CommaNames = Field(description="The slice to train on.")
    layer: LayerOrCv = Field(description="The layer, or cv to choose it by cross-validation.")
    probe: ProbeOrCv = "logistic"
    layers: LayerList = Field(
        None, description="Candidates for layer=cv. Default: all, or fewer for large data."
    )
    fpr: float = Field(
        0.05,
        gt=0,
        lt=1,
        description="The false-positive rate that the threshold is set for.",
        json_schema_extra=COMMON,
    )
    control: CommaNames | None = Field(
        None,
        description="Ordinary traffic to set the threshold on. It needs no labels. Default: held-out groups of train.",
        json_schema_extra=COMMON,
    )
    control_where: Sql | None = Field(None, description="An SQL condition on the control rows.")
    per: Literal["step", "chain"] = Field(
        "step", description="Whether that rate is of steps or whole chains. A pooling implies chains."
    )

    @property
    def chooses(self) -> bool:
        return "cv" in (self.layer, self.probe)

    @property
    def unit(self) -> str:
        """What the false-positive rate is of: `step` or `chain`."""
        return "chain" if self.scores_chains else self.per

    def cross_fit(self) -> EvaluateQuery:
        """The query that gives the probe's metrics."""
        options = {name: getattr(self, name) for name in self.model_fields_set & set(AnyTarget.model_fields)}
        options |= {"train": self.train, "layer": self.layer, "test_where": self.train_where}
        if self.per == "chain" and not self.scores_chains:
            options["aggregate"] = "max"
        if self.chooses:  # the kind and C are then chosen with the layer
            options = {
                name: value for name, value in options.items() if name not in ("probe", "C") or value != "cv"
            }
            options["layer"] = "cv"
        return EvaluateQuery.of(options)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.layer != "cv" and self.layers is not None:
            raise ValueError("layers lists the candidates for layer=cv. Set that, or leave layers out")
        if self.control_where and not self.control:
            raise ValueError("control_where narrows the control slice. Name that with control")
        return self


class ApplyQuery(_Labelled):
    """A saved probe on stored rows. The model and the groups are the probe's, unless they are given."""

    test: CommaNames = Field(description="The slice to score.", examples=["final"])
    test_where: Sql | None = Field(None, description="An SQL condition on the rows.")
    resample: Resample = "groups"
    scores: Scores = False


class NamedApplyQuery(ApplyQuery):
    """A saved probe's scores on stored rows, and whether its threshold holds there."""

    probe: Name = Field(description="The saved probe.", examples=["steps"])


class StudyOptions(AuditQuery, title="The papers"):
    """The audit's options, and the few of the two papers."""

    train: CommaNames | None = Field(  # type: ignore[assignment]
        None, description="audit: the slice. cross-format: the dataset to train on, by default arithmetic."
    )
    test: Slices | None = Field(
        None,
        description="audit: a slice to test on; repeatable. cross-format: the other dataset, by default capitals.",
    )
    stride: int = Field(1, ge=1, le=MAX_LAYER, description="Take every this many layers in the layer grid.")
