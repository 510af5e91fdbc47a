"""The bodies of requests and answers, other than the results of `analyses`."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

State = Literal["queued", "running", "done", "failed", "cancelled"]


class Problem(BaseModel):
    status: int = Field(examples=[404])
    error: str = Field(description="The exception that Python raises for it.", examples=["NotFoundError"])
    detail: str = Field(
        description="The cause and the remedy.", examples=["No slice is named 'finl'. Did you mean 'final'?"]
    )


class Health(BaseModel):
    status: Literal["ok"] = "ok"
    version: str = Field(examples=["0.3.0"])
    with_model: bool = Field(description="Whether /score and /v1 are served.")
    limits: dict[str, int | float]


class SliceInfo(BaseModel):
    slice: str = Field(examples=["final"])
    kind: Literal["position", "step", "format"]
    n_examples: int
    n_positive: int
    n_negative: int


class DatasetInfo(BaseModel):
    """A row of the `datasets` table, with the names that select part of it."""

    model_config = ConfigDict(extra="allow")

    dataset: str = Field(examples=["cot_chains"])
    model: str = Field(examples=["Qwen/Qwen2.5-7B-Instruct"])
    weights_id: str
    dtype: str
    site: str
    fingerprint: str
    n_examples: int
    n_positive: int
    n_negative: int
    n_chains: int
    layers: list[int]
    width: int
    label_means: str = Field(examples=["error"])
    slices: list[SliceInfo]
    lens: bool = Field(description="Whether it has a logit lens, which features=tokens needs.")
    fields: dict[str, str] = Field(description="The SQL type of each field of extra.")
    target: str | None = Field(description="The fields that stand for the label, where that is not binary.")
    task: str | None = Field(description="Whether those hold classes or a number.")


class SqlAnswer(BaseModel):
    columns: list[str] = Field(description="A repeated name gets a number.", examples=[["position", "n"]])
    types: list[str] = Field(examples=[["VARCHAR", "BIGINT"]])
    rows: list[dict[str, Any]] = Field(
        description="NaN and infinities are null, except with format=text.",
        examples=[[{"position": "final", "n": 400}]],
    )
    truncated: bool = Field(description="Whether a limit cut the result.")
    warnings: list[str]


class ExamplesPage(BaseModel):
    rows: list[dict[str, Any]] = Field(description="Rows of `examples`, in the order of /activations.")
    total: int = Field(description="Rows on all pages.", examples=[400])
    offset: int
    next_offset: int | None = Field(description="Null on the last page.", examples=[100])
    version: str = Field(description="Pass it on to be sure that later requests mean the same rows.")
    layers: list[int]
    width: int
    fingerprints: dict[str, str] = Field(description="Of each dataset, as a result's `datasets` gives them.")


class Job(BaseModel):
    id: str
    operation: str = Field(examples=["matrix"])
    state: State
    done: int = Field(description="Steps finished.", examples=[12])
    total: int = Field(description="Steps known so far.", examples=[29])
    problem: Problem | None = Field(None, description="Why it failed.")
    result: dict[str, Any] | None = Field(
        default=None, description="When done, what the operation's GET gives."
    )


class PastQuery(BaseModel):
    id: str = Field(examples=["9f3c1a7be204"])
    time: str = Field(examples=["2026-03-01T09:30:00+00:00"])
    operation: str = Field(examples=["auc"])
    query: dict[str, Any] = Field(description="Every option.")
    options: dict[str, Any] = Field(description="Those that differ from the defaults.")
    probe: str | None = Field(description="The saved probe that it read, if any.")
    headline: str = Field(examples=["AUC 0.912 (0.861 to 0.954)"])
    test: list[str] = Field(description="Its test slices.", examples=[["cot_chains:final"]])
    datasets: list[dict[str, Any]] = Field(description="The name, weights and fingerprint of what was read.")
    n_on_test: int | None = Field(description="How many different queries have been tested on those slices.")
    changed: bool = Field(description="Whether something that it read has changed or gone since.")
    changes: list[str]


class PastAnswer(PastQuery):
    result: dict[str, Any] = Field(description="What the operation gave, less its rows for single examples.")
