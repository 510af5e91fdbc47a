"""The base of every set of options, with one definition for Python, the shell and HTTP; and a store's own."""

import datetime
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StringConstraints,
    ValidationError,
)
from pydantic.fields import FieldInfo

from featurestore.errors import InputError, suggestion
from featurestore.utils.labels import meaning, spelling
from featurestore.utils.layer_lists import parse_layers

Function = TypeVar("Function", bound=Callable[..., Any])

LayerList = Annotated[
    list[int] | None,
    BeforeValidator(lambda value: None if value is None else parse_layers(value), json_schema_input_type=str),
]


def comma_separated(value: Any) -> Any:
    """A list or tuple of names as `a,b`. Anything else stays as it is."""
    is_names = isinstance(value, list | tuple) and all(isinstance(item, str) for item in value)
    return ",".join(value) if is_names else value


# In an option's `Annotated[str, …]`: it takes a list too.
OR_LIST = BeforeValidator(comma_separated)
# As a field's `json_schema_extra`: `--help` shows it first, with the required options.
COMMON: dict[str, Any] = {"group": "Common options"}


def group(title: str) -> dict[str, Any]:
    """As a field's `json_schema_extra`: its heading in `--help` and in the reference."""
    return {"group": title}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Validate, with every fault in one plain message."""
        try:
            return cls.model_validate(dict(options))
        except ValidationError as error:
            raise InputError(explain(error.errors(), cls.model_fields)) from None


def inner_types(annotation: Any) -> list[Any]:
    """The annotation and everything inside it."""
    return [annotation, *(kind for part in get_args(annotation) for kind in inner_types(part))]


def takes_list(field: FieldInfo) -> bool:
    """Whether its flag or HTTP parameter may be repeated."""
    return any(get_origin(kind) is list for kind in inner_types(field.annotation))


def explain(errors: Iterable[Mapping[str, Any]], known: Iterable[str]) -> str:
    """pydantic's errors as sentences that name the option."""
    reasons: dict[str, list[str]] = {}
    for error in errors:
        name = str(error["loc"][0]) if error["loc"] else ""
        if error["type"] == "extra_forbidden" and len(error["loc"]) > 1:
            reason = f"it has no option {error['loc'][-1]!r}"
        elif error["type"] == "extra_forbidden":
            reason = f"there is no such option.{suggestion(name, known)}"
        elif error["type"] == "missing":
            reason = "this is required"
        elif error["type"] == "value_error":
            reason = error["msg"].removeprefix("Value error, ")
        else:
            reason = f"{error['msg']}, not {error['input']!r:.60}"
        reasons.setdefault(name, []).append(reason if reason.endswith("?") else reason.rstrip(".") + ".")
    return " ".join(
        (f"{name}: " if name else "") + " ".join(sentences) for name, sentences in reasons.items()
    )


def takes(model: type[Options]) -> Callable[[Function], Function]:
    """Show a function's `**options` as the model's fields, in `help()` and in a notebook's completions."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        declared = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        fields = {
            name: field for name, field in model.model_fields.items() if name not in signature.parameters
        }
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.is_required() else field.default,
            )
            for name, field in fields.items()
        ]
        function.__signature__ = signature.replace(parameters=declared + added)  # type: ignore[attr-defined]
        lines = "".join(f"\n    {name}: {field.description}" for name, field in fields.items())
        function.__doc__ = f"{inspect.getdoc(function) or ''}\n\nOptions:{lines}"
        return function

    return decorate


_Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Names = Annotated[str, Field(min_length=1), OR_LIST]


def _label(value: object) -> object:
    if value not in (None, 0, 1, "0", "1"):
        raise ValueError(f"give 0 or 1, not {value!r:.60}. For unlabelled rows use where='label IS NULL'")
    return value


class SelectOptions(Options, title="Choosing rows"):
    """Which rows and layers to read."""

    slice: _Names | None = Field(None, description="The slice. Default: every dataset.", examples=["final"])
    dataset: _Names | None = Field(None, description="Look for the slice only in these datasets.")
    model: Annotated[str | None, BeforeValidator(lambda name: name and str(name))] = Field(
        None, description="The model, where the store has several."
    )
    label: Annotated[int | None, BeforeValidator(_label)] = Field(
        None, description="Only rows with this label, 0 or 1."
    )
    where: str | None = Field(None, min_length=1, description="An SQL condition on the rows.")
    layers: LayerList = Field(None, description="Layers such as 0-8,27. Default: all.")


class HistoryOptions(Options):
    """Which past results to list."""

    operation: str | None = Field(None, description="Only results of this kind, such as auc.")
    dataset: str | None = Field(None, description="Only those that read this dataset.")
    model: str | None = Field(None, description="Only those that read this model's states.")
    test: str | None = Field(None, description="Only those that were tested on this slice.")
    since: datetime.date | None = Field(None, description="Only those from this day on, in UTC: 2026-03-01.")
    changed: bool = Field(False, description="Only those whose data has changed since.")
    limit: int | None = Field(None, ge=1, description="At most this many.")
    offset: int = Field(0, ge=0, description="Pass over this many of the newest.")


class RelabelOptions(Options):
    label: str | None = Field(
        None,
        description="The column with the new labels. Default: `label`, or the only one that can be meant.",
    )
    positive: Annotated[str | None, BeforeValidator(spelling)] = Field(
        None, description="The label value that counts as 1."
    )
    label_means: Annotated[_Words, AfterValidator(meaning)] | None = Field(
        None, description="What label 1 means: error, true, or your own words."
    )
    per: Literal["chain", "row"] | None = Field(
        None,
        description="Whether a label is for a whole chain, or for the rows that the columns `row`, `step`, "
        "`position` and `token_index` name. Default: row for steps and where a chain's labels differ, else chain.",
    )
    clear_others: bool = Field(False, description="Remove the labels of rows that the table leaves out.")
    skip_bad: bool = Field(False, description="Go on without unknown ids and contradictory repeats.")


def first_fault(error: ValidationError) -> str:
    """Of a file that does not fit its model: the field, and what is wrong with it."""
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}"
