"""What the dictionaries of a saved probe must hold. Other keys are allowed, and kept."""

from __future__ import annotations

from functools import cache
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, create_model

HEADLINES = {"binary": "auc", "classes": "accuracy", "number": "r2"}


class _Keys(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def check(cls, value: dict[str, Any]) -> dict[str, Any]:
        cls.model_validate(value)
        return value


class _Source(_Keys):
    model: str
    revision: str | None
    adapter: str | None
    adapter_revision: str | None


class _Prompt(_Keys):
    kind: str
    read: str
    template: str | None
    chat: bool
    chat_args: dict[str, Any] | None
    roles: list[str] | None
    preamble: str | None
    date: str | None = None
    stop: list[str] | None = None


class _Query(_Keys):
    probe: str
    train: str
    train_where: str | None
    target: str
    group_by: str | None


class _Dataset(_Keys):
    dataset: str


class _Training(_Keys):
    query: _Query
    n_train: int
    datasets: list[_Dataset] = Field(min_length=1)
    token_kinds: dict[str, float]
    has_line_breaks: bool


class _Figure(_Keys):
    value: float
    ci_low: float | None = None
    ci_high: float | None = None


class _Headline(_Figure):
    ci_low: float | None


class _Metrics(_Keys):
    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, _Figure]


def headed(metrics: dict[str, Any], task: str) -> dict[str, Any]:
    """They must have the task's headline, with its interval."""
    _headed(HEADLINES[task]).model_validate(metrics)
    return metrics


@cache
def _headed(name: str) -> type[_Keys]:
    return create_model("_Headed", __base__=_Keys, **{name: (_Headline, ...)})  # type: ignore[call-overload]


class _Lengths(_Keys):
    shortest: int
    longest: int
    n_positive: int
    n_negative: int
    auc: float | None
    tpr: float | None = None
    fpr: float | None
    live_fpr: float | None = None


ByLength = list[Annotated[dict[str, Any], AfterValidator(_Lengths.check)]]
Source = Annotated[dict[str, Any], AfterValidator(_Source.check)]
# It is empty for a probe of states that were made elsewhere.
Prompt = Annotated[dict[str, Any], AfterValidator(lambda value: value and _Prompt.check(value))]
Training = Annotated[dict[str, Any], AfterValidator(_Training.check)]
Metrics = Annotated[dict[str, Any], AfterValidator(_Metrics.check)]
