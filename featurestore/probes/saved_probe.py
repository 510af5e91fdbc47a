"""Saved probes: plain records, fitted by `analyses` and applied to a live model by `ingest`."""

import json
import os
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import safetensors
import safetensors.numpy
from pydantic import BaseModel, ConfigDict, Field, JsonValue, ValidationError, model_validator

from featurestore.errors import Caution, InputError, WarningCode
from featurestore.options import first_fault
from featurestore.probes.aggregates import AGGREGATES, Doubles
from featurestore.probes.fields import (
    STATE_SUMS,
    Hashes,
    LengthBand,
    MetricValue,
    PromptOrEmpty,
    Source,
    Tensor,
    Training,
    Vector,
)
from featurestore.probes.scorer import Layer, RunningScore, Scorer, Trace
from featurestore.probes.token_choice import TokenChoice

# A probe's file may hold warnings without codes. These are the openings of those that affect how it is applied.
_UNCODED = {
    "The template differs": WarningCode.TEMPLATE_DIFFERS,
    "The read rule differs": WarningCode.READ_RULE_DIFFERS,
}


_token_choice = cache(TokenChoice)  # which remembers its answers


class SavedProbe(BaseModel):
    """A probe of raw states of one layer of one model. A linear one scores a row as `state @ direction + bias`."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    name: str
    direction: Vector | None = Field(repr=False, description="None for a network, or for several outputs.")
    bias: float
    tensors: dict[str, Tensor] = Field(
        {},
        repr=False,
        description="An attention probe's `query`, or a network's `0.weight`, `0.bias` and so on.",
    )
    pool: Literal["none", "mean", "max", "last"] = Field(
        "none", description="How a chain's states are pooled."
    )
    aggregate: Literal["none", *AGGREGATES] = Field(  # type: ignore[valid-type]
        "none", description="How its tokens' scores make a chain's score."
    )
    token_where: str | None = Field(None, description="An SQL condition on the tokens that it reads.")
    layer: int = Field(ge=0)
    model: str
    weights_id: str
    site: str
    dtype: str
    source: Source | None = Field(description="How to load the model: id, revision and adapter.")
    prompt: PromptOrEmpty = Field(
        description="Template, chat and read settings. Empty for states made elsewhere."
    )
    label_means: str
    task: Literal["binary", "classes", "number"] = "binary"
    names: list[str] = Field([], description="Its classes or numeric columns, in the order of its scores.")
    training: Training = Field(description="The query that it was fitted by, and the data's fingerprints.")
    metrics: dict[str, MetricValue] = Field(
        description="Cross-fitted, but for the rates and Brier score of its held-out groups, or its control's FPR."
    )
    level: Literal["row", "chain"] = Field("row", description="What the AUC among its metrics is of.")
    calibration: tuple[float, float] | None = Field(
        description="probability = sigmoid(slope × score + intercept)"
    )
    threshold: float | None = Field(description="A score above this is flagged. Only a binary probe has one.")
    live_threshold: float | None = Field(
        None, description="The same for a chain that is tested at every token."
    )
    fpr: float | None = Field(gt=0, lt=1)
    fpr_bound: float | None = Field(
        None,
        description="With 95% confidence, both thresholds flag fewer negatives. See `threshold_cautions`.",
    )
    by_length: list[LengthBand] = Field(
        [], description="Metrics of the held-out chains of each range of lengths."
    )
    per: Literal["step", "chain"]
    spread: float = Field(description="Standard deviation of the training states along the unit direction.")
    seen: Hashes = Field(
        repr=False, description="Hashes of the training rows' groups, texts, states and questions."
    )
    reference: Tensor | None = Field(
        None, repr=False, description="A sample of the rows that set its threshold, to compare new rows with."
    )
    audit: list[dict[str, JsonValue]] = Field(
        [], repr=False, description="If an audit saved it, that audit's row for each test slice."
    )
    warnings: list[str] = []
    warning_codes: list[str] = Field([], description="A stable name for each warning, in the same order.")

    @model_validator(mode="after")
    def _code_uncoded_warnings(self) -> Self:
        for message in self.warnings[len(self.warning_codes) :]:
            self.warning_codes.append(_UNCODED.get(message.partition(":")[0], WarningCode.OTHER).value)
        return self

    @model_validator(mode="after")
    def _parts_fit(self) -> Self:
        if "ci_low" not in self.metrics.get(self.metric, ()):
            raise ValueError(f"its metrics lack {self.metric}, with its interval")
        if self.task == "binary" and None in (self.calibration, self.threshold, self.fpr):
            raise ValueError("a binary probe must have a calibration, a threshold and an fpr")
        if self.direction is None:
            names = {f"{i}.{part}" for i in range(max(1, len(self.tensors) // 2)) for part in Layer._fields}
        else:
            names = {"query"} if self.aggregate == "attention" else set()
        if set(self.tensors) != names:
            raise ValueError(f"direction and tensors do not agree: it needs the tensors {sorted(names)}")
        if self.reference is not None and self.reference.shape[1:] != (1 + STATE_SUMS,):
            raise ValueError(f"its reference must have {1 + STATE_SUMS} columns")
        if "none" not in (self.pool, self.aggregate):
            raise ValueError("pool and aggregate cannot both be set")
        size = self.width
        for weight, bias in self.scorer.layers:
            if (weight.shape, bias.ndim) != ((bias.size, size), 1):
                raise ValueError("the shapes of its tensors do not fit together")
            size = bias.size
        is_plain = self.aggregate in ("none", "mean", "max", "last")
        outputs = (
            len(self.names)
            if self.task != "binary"
            else {"attention": 2, "multimax": size}.get(self.aggregate, 1)
        )
        if size != outputs or not (is_plain or self.task == "binary"):
            raise ValueError(f"its {size} outputs do not agree with its names and aggregate={self.aggregate}")
        return self

    @property
    def scorer(self) -> Scorer:
        """Its arithmetic alone."""
        tensors = self.tensors
        if self.direction is None:
            layers = [Layer(tensors[f"{i}.weight"], tensors[f"{i}.bias"]) for i in range(len(tensors) // 2)]
        elif "query" in tensors:
            weight = np.stack([self.direction, tensors["query"] / np.sqrt(len(self.direction))])
            layers = [Layer(weight, np.array([self.bias, 0]))]
        else:
            layers = [Layer(self.direction[None], np.array([self.bias]))]
        return Scorer(tuple(layers), self.pool, self.aggregate, self.task)

    @property
    def width(self) -> int:
        """Of the states."""
        return self.scorer.width

    @property
    def scores_chains(self) -> bool:
        """Whether it gives one score to a whole chain, and not one to each row."""
        return self.pool != "none" or self.aggregate != "none"

    @property
    def metric(self) -> str:
        """The headline among its `metrics`: auc, accuracy or r2."""
        return {"binary": "auc", "classes": "accuracy", "number": "r2"}[self.task]

    @property
    def token_choice(self) -> TokenChoice:
        """`token_where`, to be applied to new text."""
        return _token_choice(self.token_where)

    def __repr__(self) -> str:
        what = f"{'1 means' if self.task == 'binary' else 'predicts'} {self.label_means}"
        return f"<SavedProbe {self.name}: layer {self.layer} of {self.model}, {what}>"

    def score(self, states: Any) -> Doubles:
        """Score states of the probe's model and layer.

        Args:
            states: (n, width). If the probe `scores_chains`, they are the tokens of one chain.

        Returns:
            A logit for each row, or one for the chain. For classes and numbers each score is a vector, with a
            log-probability or a prediction for each of `names`.

        Raises:
            InputError: If the states have another shape.
        """
        if self.scores_chains:
            return self.running().push(self.scorer.chain(states))[-1]
        return self.scorer.rows(self.scorer.checked(states))

    def predict(self, states: Any) -> Any:
        """From what `score` takes: the likeliest class's name, the numbers, or whether the score is flagged."""
        return self.prediction_of(self.score(states))

    def prediction_of(self, scores: Doubles) -> Any:
        """`predict`, from what `score` gave."""
        if self.task == "classes":
            return np.array(self.names)[scores.argmax(axis=-1)]
        if self.task == "number":
            return scores[..., 0] if len(self.names) == 1 else scores
        return scores > flagging(self).threshold

    def trace(self, states: Any) -> Trace:
        """Of one chain's (tokens, width) states: its `score`, and by token `so_far`, `token_scores`, `weights`."""
        return self.scorer.trace(states)

    def running(self) -> RunningScore:
        """A new chain, whose `push(state)` gives its score so far. Compare that with `live_threshold`."""
        return RunningScore(self.scorer)

    def threshold_for(self, repeated: bool) -> float:
        """The threshold for a text that is tested once, or for one that is tested again and again as it grows.

        Raises:
            InputError: If the probe has none for that reading. The other one would not keep its rate.
        """
        threshold = flagging(self).threshold
        if not repeated:
            return threshold
        if self.live_threshold is None:
            raise InputError(
                f"Probe {self.name!r} has no live threshold, and its usual one would flag too many clean texts that "
                "are tested again and again. Score the finished text, or fit a probe on clean chains with several "
                "rows each, such as those of --read every."
            )
        return self.live_threshold

    def threshold_cautions(self) -> list[Caution]:
        """A warning if its thresholds were set on other probes' scores, as releases up to 0.2.0 set them."""
        if self.threshold is None or "n_held_out" in self.training:
            return []
        message = (
            f"Probe {self.name!r} has its threshold and probabilities from cross-validation's probes, so it may flag "
            "more negatives than its fpr and fpr_bound say. Fit it again with `probe fit --replace`."
        )
        return [Caution(WarningCode.THRESHOLD_NOT_HELD_OUT, message)]

    def probability(self, scores: Doubles) -> Doubles:
        """The calibrated chance of label 1, at the training data's class balance.

        For classes, the chance of each as the probe was fitted, with no calibration.
        """
        if self.task == "classes":
            shares = np.exp(scores - scores.max(axis=-1, keepdims=True))  # aggregated scores need not add up
            return shares / shares.sum(axis=-1, keepdims=True)
        slope, intercept = flagging(self).calibration
        return np.exp(-np.logaddexp(0, -(slope * scores + intercept)))

    def summary(self) -> dict[str, Any]:
        """Everything but the arrays."""
        arrays = {"direction", "tensors", "seen", "reference"}
        return {**self.model_dump(mode="json", exclude=arrays), "width": self.width}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the whole probe to a file.

        Args:
            path: It ends in `.safetensors` or `.json`.
        """
        path = Path(path)
        path.write_bytes(self.model_dump_json(indent=1).encode() if _is_json(path) else to_bytes(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "SavedProbe":
        """Read a file that `save` or `featurestore probe export` wrote.

        Raises:
            InputError: If it is no such file. The message names the field at fault.
        """
        is_json, fault = _is_json(Path(path)), f"{path} is not a file from `featurestore probe export`"
        return from_bytes(Path(path).read_bytes(), fault, "Export the probe again.", is_json)


class FlagRule(NamedTuple):
    threshold: float
    fpr: float
    calibration: tuple[float, float]


def flagging(probe: SavedProbe) -> FlagRule:
    """What only a binary probe has. Any other is refused."""
    if probe.threshold is None or probe.fpr is None or probe.calibration is None:
        raise InputError(
            f"Probe {probe.name!r} predicts {probe.label_means} ({probe.task}), and this needs a binary probe. "
            "Fit one with a comparison as its target."
        )
    return FlagRule(probe.threshold, probe.fpr, probe.calibration)


def _is_json(path: Path) -> bool:
    if path.suffix not in (".json", ".safetensors"):
        raise InputError(f"A probe's file ends in .safetensors or .json, and {path} does not.")
    return path.suffix == ".json"


def to_bytes(probe: SavedProbe) -> bytes:
    tensors = {**probe.tensors, "bias": np.array([probe.bias]), "seen": probe.seen}
    tensors |= {} if probe.direction is None else {"direction": probe.direction}
    tensors |= {} if probe.reference is None else {"reference": probe.reference}
    return safetensors.numpy.save(tensors, metadata={"probe": json.dumps(probe.summary())})


def _fields_in(data: bytes) -> dict[str, Any]:
    tensors = safetensors.numpy.load(data)
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    arrays = {
        "direction": tensors.pop("direction", None),
        "bias": tensors.pop("bias")[0],
        "seen": tensors.pop("seen"),
        "reference": tensors.pop("reference", None),
    }
    return {**json.loads(header["__metadata__"]["probe"]), **arrays, "tensors": tensors}


def from_bytes(
    data: bytes, fault: str = "The probe cannot be read", remedy: str = "Fit it again.", is_json: bool = False
) -> SavedProbe:
    """An error opens with `fault`, names the field, and ends with `remedy`."""
    try:
        return SavedProbe.model_validate(json.loads(data) if is_json else _fields_in(data))
    except ValidationError as error:
        raise InputError(f"{fault} ({first_fault(error)}). {remedy}") from error
    except (ValueError, LookupError, TypeError, safetensors.SafetensorError) as error:
        raise InputError(f"{fault} ({error!r}). {remedy}") from error


def weight_fields(scorer: Scorer) -> dict[str, Any]:
    """The fields of a SavedProbe that has this `scorer`."""
    fields: dict[str, Any] = {"pool": scorer.pool, "aggregate": scorer.aggregate, "task": scorer.task}
    if len(scorer.layers) > 1 or (scorer.task != "binary" and len(scorer.layers[0].bias) > 1):
        tensors = {f"{i}.{k}": v for i, layer in enumerate(scorer.layers) for k, v in layer._asdict().items()}
        return fields | {"direction": None, "bias": 0.0, "tensors": tensors}
    weight, bias = scorer.layers[0]
    tensors = {"query": weight[1] * np.sqrt(scorer.width)} if scorer.aggregate == "attention" else {}
    return fields | {"direction": weight[0], "bias": float(bias[0]), "tensors": tensors}
