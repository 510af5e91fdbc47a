"""The options of `relabel`, for the shell and Python alike."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints

from featurestore.options import Options
from featurestore.utils.labels import meaning, spelling

_Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]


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
        description="Whether a label is for a whole chain, or for the rows that the columns `row`, `step` and "
        "`position` name. Default: row for steps and where a chain's labels differ, else chain.",
    )
    clear_others: bool = Field(False, description="Remove the labels of rows that the table leaves out.")
    skip_bad: bool = Field(False, description="Go on without unknown ids and contradictory repeats.")
