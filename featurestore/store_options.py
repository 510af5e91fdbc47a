"""The options of a store's own calls: `select`, `history` and `relabel`."""

from __future__ import annotations

import datetime
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, StringConstraints

from featurestore.options import OR_LIST, LayerList, Options
from featurestore.utils.labels import meaning, spelling

_Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
_Names = Annotated[str, Field(min_length=1), OR_LIST]


def _label(value: object) -> object:
    if value not in (None, 0, 1, "0", "1"):
        raise ValueError(f"give 0 or 1, not {value!r:.60}. For unlabelled rows use where='label IS NULL'")
    return value


class SelectOptions(Options):
    """Which rows and layers to read."""

    model_config = ConfigDict(title="Choosing rows")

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
