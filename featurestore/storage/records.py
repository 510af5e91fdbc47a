"""What a commit says about each entry. These keys are part of the format.

Keys and types that this release does not know are kept, since a later release may have written them.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict


class _Stored(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True, defer_build=True)

    def stored(self) -> dict[str, Any]:
        """As a commit holds it. No default is written, so a record goes back just as it was read."""
        return self.model_dump(exclude_unset=True)


class DatasetRecord(_Stored):
    """A dataset's name, and the ids of its two entries."""

    dataset: str
    model: str
    states: str
    metadata: str


class Record(_Stored):
    """Any entry."""

    type: str
    files: dict[str, str] = {}  # the SHA-256 of each, by name

    def stored(self) -> dict[str, Any]:
        return {"type": self.type, **super().stored()}


class StatesRecord(Record):
    type: Literal["states"] = "states"
    n_rows: int
    layers: list[int]
    width: int
    block_rows: int
    weights_id: str
    dtype: str
    site: str
    prompt: dict[str, Any]  # how text became read points; empty for states made elsewhere
    last_layer: int | None
    source: dict[str, Any] | None  # how to load the model; None if it cannot be loaded by name
    versions: dict[str, str]
    fingerprint: str
    hooks: str | None = None  # a random mark, if the model had hooks
    responses: str | None = None  # from `ingest generate`: a hash of what decided the responses, or "given"
    sealed: bool = False  # whether each chunk carries a hash of its place


class DefaultTarget(_Stored):
    """The fields of `extra` that a query predicts in a dataset whose label is not binary."""

    task: str
    fields: list[str]


class Origin(_Stored):
    """What a relabelled dataset was before its first relabel."""

    fingerprint: str
    request: str | None


class BaselineRecord(_Stored):
    """A detector's scores of a dataset's rows."""

    settings: dict[str, Any]  # all that decided them, with the `model` that gave them and its `weights_id`
    cost: float  # extra model tokens for one example
    fields: list[str]  # of `extra`


class JudgeRecord(_Stored):
    """A model that has labelled rows, and what it was asked."""

    model: str
    weights_id: str | None = None  # of a local model
    server: str | None = None  # the address of any other
    rubric: str
    n_rows: int = 0  # that have its label


def _short_name(model: str) -> str:
    """Servers give one model many prefixes."""
    return model.rpartition("/")[2].casefold()


class MetadataRecord(Record):
    type: Literal["metadata"] = "metadata"
    fingerprint: str
    label_means: str
    n_chains: int
    created: str
    counts: dict[str, int]
    slices: dict[str, dict[str, dict[str, int]]]  # column, value, counts
    extra_types: dict[str, str]
    request: str | None = None  # a hash of what an ingest was asked for
    confidence: str | None = None  # a hash of what decided the fields of confidence, if the rows have them
    responses: dict[str, int] | None = None  # from `ingest generate`: how many had each outcome
    generation: dict[str, Any] | None = None  # likewise: the `grader`, `max_new_tokens` and the `defaults`
    target: DefaultTarget | None = None
    made_by: dict[str, Any] | None = None  # the ingest's `command`, and its `files` with their hashes
    notes: list[str] = []
    skipped: list[dict[str, str]] = []
    relabelled: Origin | None = None
    excerpt_of: str | None = None  # the fingerprint of the dataset that this holds some layers of
    baselines: dict[str, BaselineRecord] = {}
    before_baselines: str | None = None  # the fingerprint without them, if it has any
    judges: dict[str, JudgeRecord] = {}  # by the `labelled_by` of their rows

    @property
    def model_labelled(self) -> str | None:
        """A phrase that says which of its labels a model made, if any."""
        n_labels = self.counts["n_positive"] + self.counts["n_negative"]
        n_judged = sum(judge.n_rows for judge in self.judges.values())
        models = " and ".join(dict.fromkeys(judge.model for judge in self.judges.values()))
        return f"model-labelled by {models} ({n_judged} of its {n_labels} labels)" if self.judges else None

    @property
    def written_by(self) -> str | None:
        """The model that a log names as the author of its responses, if that is not the dataset's own."""
        return (self.generation or {}).get("written_by")

    def is_labelled_by(self, settings: Mapping[str, Any]) -> bool:
        """Whether the model with this `model` and `weights_id` made any of its labels. A server's has only a name."""
        return any(
            judge.weights_id == settings["weights_id"] or judge.model == settings.get("model")
            if judge.weights_id and settings.get("weights_id")
            else _short_name(judge.model) == _short_name(settings.get("model") or "")
            for judge in self.judges.values()
        )

    @property
    def origin(self) -> Origin:
        """What it is apart from its baselines."""
        return Origin(fingerprint=self.before_baselines or self.fingerprint, request=self.request)

    def as_written(self, replace: bool) -> Origin:
        """What a repeat of the command that wrote it must match. Only `replace` undoes a relabel."""
        return self.origin if replace else self.relabelled or self.origin


class ProbeRecord(Record):
    type: Literal["probe"] = "probe"
    name: str
    created: str


class DerivedRecord(Record):
    """A measurement on the entry `of`. It lives as long as that does, and an entry has one of each kind."""

    type: Literal["derived"] = "derived"
    kind: str
    of: str
    created: str


class LensRecord(DerivedRecord):
    top: int
    vocabulary: int


class SteeringRecord(DerivedRecord):
    options: dict[str, Any]
    test: str
    datasets: list[dict[str, Any]]


_TYPES: dict[str, type[Record]] = {
    "states": StatesRecord,
    "metadata": MetadataRecord,
    "probe": ProbeRecord,
    "derived": DerivedRecord,
    "derived lens": LensRecord,
    "derived steering": SteeringRecord,
}


def parse_record(fields: dict[str, Any]) -> Record:
    model = _TYPES.get(f"{fields['type']} {fields.get('kind')}") or _TYPES.get(fields["type"], Record)
    return model.model_validate(fields)
