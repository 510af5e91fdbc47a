"""The options of `ingest run` and `ingest steer`, for the shell and Python alike."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator

from featurestore.labels import meaning
from featurestore.options import LayerList, Options

READS = ("span", "step-end", "last", "every", "mean")


def _split(value: Any) -> Any:
    return [piece.strip() for piece in value.split(",")] if isinstance(value, str) else value


def _known_read(read: str | None) -> str | None:
    if read is None or read in READS:
        return read
    if not read.startswith("regex:") or read == "regex:":
        raise ValueError(f"{read!r} is not one of {', '.join(READS)} or regex:PATTERN")
    try:
        re.compile(read.removeprefix("regex:"))
    except re.error as error:
        raise ValueError(f"the pattern is not a valid regular expression: {error}") from None
    return read


class ReadOptions(Options):
    """How to understand a file or table."""

    text: str | None = Field(
        None, description="The column with the text, or a dotted path. Default: by name."
    )
    label: str | None = Field(
        None, description="The column with the label, or a dotted path. Default: by name."
    )
    group: str | None = Field(None, description="The column whose values never straddle train and test.")
    steps: str | None = Field(
        None, description="The column with a list of reasoning steps. Default: by name."
    )
    positive: str | None = Field(
        None, description="The label value that counts as 1.", coerce_numbers_to_str=True
    )
    label_means: Annotated[str, AfterValidator(meaning)] | None = Field(
        None, description="What label 1 means: error, true, or your own words."
    )
    template: str | None = Field(
        None, description="The prompt around the text, with {text} and {column} fields."
    )
    encoding: str | None = Field(None, description="The file's encoding. Default: detected.")
    skip_bad: bool = Field(False, description="Go on without bad rows, and record which they were.")


class RunOptions(ReadOptions):
    name: str | None = Field(
        None, description="The dataset's name. Default: the built-in name or the file's stem."
    )
    n: int | None = Field(
        None, ge=1, description="Chains to generate, or to sample from a file in whole groups."
    )
    seed: int = Field(0, ge=0, description="Seed for generating and sampling.")
    temperature: float = Field(0.0, ge=0, description="Sampling temperature for cot_generated; 0 is greedy.")
    chat: bool = Field(False, description="Put the text through the model's chat template.")
    chat_args: dict[str, Any] | None = Field(None, description="Chat-template arguments, as a JSON object.")
    roles: Annotated[list[str] | None, BeforeValidator(_split)] = Field(
        None, description="The chat turns to read, such as user,assistant. Default: assistant."
    )
    read: Annotated[str | None, AfterValidator(_known_read)] = Field(
        None,
        description="span, step-end, last, every, mean or regex:PATTERN. Default: span; last for statements.",
    )
    site: Literal["residual", "attention", "mlp"] = Field(
        "residual", description="What to read in each block."
    )
    layers: LayerList = Field(None, description="Layers to keep, such as 0-8,27. Default: all.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    adapter: str | None = Field(None, description="A LoRA adapter, by hub name or folder.")
    model_name: str | None = Field(
        None, description="What the store calls the model. Default: its id or folder."
    )
    device: str | None = Field(
        None, description="cpu, mps, cuda, cuda:N, or spread for all GPUs. Default: best."
    )
    dtype: Literal["float32", "bfloat16", "float16"] | None = Field(
        None,
        description="Default: as already stored for the model, else bfloat16 on CUDA and float32 elsewhere.",
    )
    batch_tokens: int | None = Field(
        None, ge=1, description="Tokens in one forward pass. Default: by device."
    )
    workers: int | None = Field(None, ge=1, description="Start this many Dask workers, one for each GPU.")
    scheduler: str | None = Field(None, description="Use the workers of the Dask scheduler at this address.")
    replace: bool = Field(False, description="Replace a stored dataset that differs. Held states are reused.")
    repair: bool = Field(False, description="Check every stored chunk, and recompute the damaged blocks.")
    dry_run: bool = Field(False, description="Show the chosen tokens and the disk needed. Loads no weights.")

    @field_validator("chat_args", mode="before")
    @classmethod
    def _from_json(cls, value: Any) -> Any:
        try:
            return json.loads(value) if isinstance(value, str) else value
        except ValueError:
            raise ValueError("""write a JSON object, such as '{"enable_thinking": false}'""") from None

    @field_validator("template")
    @classmethod
    def _line_breaks(cls, template: str | None) -> str | None:
        """A shell passes `\\n` as two characters. LaTeX such as `\\neq` needs its backslash doubled."""
        return template and re.sub(r"\\([n\\])", lambda m: "\n" if m[1] == "n" else "\\", template)


class SteerOptions(Options):
    probe: str = Field(description="The saved probe whose direction is added.")
    test: str | None = Field(None, description="The slice to steer. Default: the probe's training slice.")
    test_where: str | None = Field(None, description="An SQL condition on those rows.")
    n: int = Field(100, ge=2, description="How many of its rows, as a seeded sample.")
    strengths: Annotated[list[float], Field(min_length=1, max_length=100), BeforeValidator(_split)] = Field(
        [-8, -4, -2, 0, 2, 4, 8],
        description="Multiples of the states' standard deviation along the direction.",
    )
    directions: int = Field(5, ge=0, le=100, description="Random directions of the same norm, as a control.")
    question: str = Field(
        "Is this step right? Answer yes or no.", min_length=1, description="Asked after the read token."
    )
    replace: bool = Field(False, description="Replace a stored measurement that had other options.")
    model: str | None = Field(None, description="Where the probe's model is, if it has moved.")
    seed: int = Field(0, ge=0, description="Seed for the sample and the random directions.")
    device: str | None = Field(None, description="cpu, mps, cuda, cuda:N, or spread for all GPUs.")


class ScoreOptions(Options):
    """How to understand text that is to be scored. Template and chat settings are the probe's own."""

    read: Annotated[str | None, AfterValidator(_known_read)] = Field(
        None, description="Where to read, such as every for each token. Default: as the probe was trained."
    )
    text: str | None = Field(None, description="In a file, the column with the text. Default: by name.")
    steps: str | None = Field(None, description="In a file, the column with the steps. Default: by name.")
    encoding: str | None = Field(None, description="The file's encoding. Default: detected.")
