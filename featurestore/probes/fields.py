"""The types of a saved probe's fields. A record keeps keys that are not named here."""

from functools import partial
from typing import Annotated, Any, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import ConfigDict, Field, PlainSerializer, PlainValidator, WrapValidator, with_config
from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

STATE_SUMS = 8  # in each row of a probe's `reference`, after its score

_record = with_config(ConfigDict(strict=True, extra="allow", allow_inf_nan=False))


def _array(dtype: type, dimensions: tuple[int, ...], value: Any) -> NDArray[Any]:
    """A read-only copy."""
    array = np.asarray(value)
    if array.ndim not in dimensions or not (array.size or dtype is np.int64):
        raise ValueError(f"must be an array of {' or '.join(map(str, dimensions))} dimensions")
    if array.size and not (np.can_cast(array.dtype, dtype, "same_kind") and np.isfinite(array).all()):
        raise ValueError(f"must hold finite numbers that fit {dtype.__name__}")
    array = array.astype(dtype, order="C")
    array.flags.writeable = False
    return array


_as_list = PlainSerializer(lambda array: array.tolist(), return_type=list)
Vector = Annotated[NDArray[np.float64], PlainValidator(partial(_array, np.float64, (1,))), _as_list]
Tensor = Annotated[NDArray[np.float64], PlainValidator(partial(_array, np.float64, (1, 2))), _as_list]
Hashes = Annotated[NDArray[np.int64], PlainValidator(partial(_array, np.int64, (1,))), _as_list]


@_record
class Source(TypedDict):
    """How to load the model."""

    model: str
    revision: str | None
    adapter: str | None
    adapter_revision: str | None


@_record
class Prompt(TypedDict):
    """How the training texts were read."""

    kind: str
    read: str
    template: str | None
    chat: bool
    chat_args: dict[str, Any] | None
    roles: list[str] | None
    preamble: str | None
    date: NotRequired[str | None]
    stop: NotRequired[list[str] | None]


PromptOrEmpty = Annotated[Prompt, WrapValidator(lambda value, check: value if value == {} else check(value))]


@_record
class Query(TypedDict):
    """The options of `fit_probe`."""

    probe: str
    train: str
    train_where: str | None
    target: str
    group_by: str | None


@_record
class TrainingDataset(TypedDict):
    dataset: str


@_record
class Control(TypedDict):
    """The traffic that set a probe's thresholds."""

    datasets: list[TrainingDataset]
    n_used: int  # rows or chains
    n_groups: int
    n_positive: int  # left out for their label
    n_seen: int  # left out for a tie to the training rows


@_record
class Choice(TypedDict):
    """What cross-validation chose among. The query has the winners."""

    layers: list[int]
    probes: list[str]
    Cs: list[float | str]


@_record
class Training(TypedDict):
    query: Query
    n_train: int
    # The examples that set its thresholds, if no control did. Probes up to release 0.2.0 held out none.
    n_held_out: NotRequired[int]
    control: NotRequired[Control]
    choice: NotRequired[Choice]
    datasets: Annotated[list[TrainingDataset], Field(min_length=1)]
    token_kinds: dict[str, float]
    has_line_breaks: bool
    positions: NotRequired[list[str]]  # of responses, those that its rows were read at
    reads_inside_lines: NotRequired[bool]  # whether most of its spans were not read as a whole line would be


@_record
class MetricValue(TypedDict):
    value: float
    ci_low: NotRequired[float | None]
    ci_high: NotRequired[float | None]


@_record
class LengthBand(TypedDict):
    """The metrics of chains from `shortest` to `longest` rows."""

    shortest: int
    longest: int
    n_positive: int
    n_negative: int
    auc: float | None
    tpr: NotRequired[float | None]
    fpr: float | None
    live_fpr: NotRequired[float | None]
