"""Saved probes: plain records, fitted by `analyses` and applied to a live model by `ingest`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_serializer, field_validator

from featurestore.dataset import Dataset
from featurestore.disk import commits
from featurestore.disk.commits import Commit
from featurestore.disk.writing import write_entry
from featurestore.errors import ConflictError, InputError, NotFoundError, listing, suggestion
from featurestore.util import token_kind

if TYPE_CHECKING:
    from featurestore.store import Store

Doubles = NDArray[np.float64]
_FILE = "probe.safetensors"
_FAMILIAR = 0.02  # a share of the training rows


class SavedProbe(BaseModel):
    """`score = states @ direction + bias`, on raw states of one layer of one model."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True, allow_inf_nan=False)

    name: str
    direction: np.ndarray = Field(repr=False)
    bias: float
    layer: int = Field(ge=0)
    model: str
    weights_id: str
    site: str
    dtype: str
    source: dict[str, Any] | None = Field(description="How to load the model: id, revision and adapter.")
    prompt: dict[str, Any] = Field(description="Template, chat and read settings of the training data.")
    label_means: str
    training: dict[str, Any] = Field(
        description="The question it was fitted by, and the data's fingerprints."
    )
    metrics: dict[str, Any] = Field(description="Out-of-fold figures.")
    calibration: tuple[float, float] = Field(description="probability = sigmoid(slope × score + intercept)")
    threshold: float = Field(description="A score above this is flagged.")
    fpr: float
    per: Literal["step", "chain"]
    spread: float = Field(description="Standard deviation of the training states along the unit direction.")
    seen: np.ndarray = Field(repr=False, description="Hashes of the training rows' groups and texts.")
    warnings: list[str] = []

    @field_validator("seen", mode="before")
    @classmethod
    def _own_hashes(cls, value: Any) -> NDArray[np.int64]:
        return np.array(value, dtype=np.int64).ravel()

    @field_validator("direction", mode="before")
    @classmethod
    def _own_vector(cls, value: Any) -> Doubles:
        vector = np.array(value, dtype=np.float64)
        if vector.ndim != 1 or not vector.size or not np.isfinite(vector).all():
            raise ValueError("must be one vector of finite numbers")
        vector.flags.writeable = False
        return vector

    @field_serializer("direction", "seen")
    def _as_list(self, array: NDArray[Any]) -> list[Any]:
        return list(array.tolist())

    def __repr__(self) -> str:
        return f"<SavedProbe {self.name}: layer {self.layer} of {self.model}, 1 means {self.label_means}>"

    def score(self, states: Any) -> Doubles:
        """Logits of (n, width) states."""
        return np.einsum("...j,j->...", np.asarray(states, dtype=np.float64), self.direction) + self.bias

    def probability(self, scores: Doubles) -> Doubles:
        """The calibrated chance of label 1, at the training data's class balance."""
        slope, intercept = self.calibration
        return np.exp(-np.logaddexp(0, -(slope * scores + intercept)))

    def _model_in(self, datasets: Sequence[Dataset]) -> str | None:
        """What a store calls this probe's model, if it has one such."""
        names = {item.model for item in datasets if item.states["weights_id"] == self.weights_id}
        return self.model if self.model in names else names.pop() if len(names) == 1 else None

    def _check_model(self, model: str, weights_id: str, site: str) -> None:
        if (weights_id, site) != (self.weights_id, self.site):
            raise InputError(
                f"Probe {self.name!r} was fitted on {self.model} (weights {self.weights_id}, {self.site}), and "
                f"means nothing on {model} (weights {weights_id}, {site}). Fit a probe for that model."
            )

    def _unfamiliar(self, tokens: Sequence[str]) -> list[str]:
        """A warning if some of these are of a kind that the probe hardly saw."""
        known = self.training["token_kinds"]
        strange = [token for token in tokens if known and known.get(token_kind(token), 0) < _FAMILIAR]
        if not strange:
            return []
        return [
            f"{len(strange)} of the {len(tokens)} tokens read, such as {strange[0]!r}, are of a kind that the probe "
            f"was hardly trained on: it read mostly {max(known, key=known.get)}. Their scores may mean nothing."
        ]

    def summary(self) -> dict[str, Any]:
        """Everything but the arrays."""
        return {**self.model_dump(mode="json", exclude={"direction", "seen"}), "width": len(self.direction)}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.safetensors` or `.json` file. Either holds the whole probe."""
        path = Path(path)
        path.write_bytes(self.model_dump_json(indent=1).encode() if _is_json(path) else self._to_bytes())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> SavedProbe:
        path = Path(path)
        is_json, data = _is_json(path), path.read_bytes()
        try:
            return cls.model_validate(json.loads(data)) if is_json else cls._from_bytes(data)
        except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            why = f"{'.'.join(map(str, first['loc']))}: {first['msg']}" if first else repr(error)
            raise InputError(f"{path} is not a file from `featurestore probe export` ({why}).") from error

    def _to_bytes(self) -> bytes:
        tensors = {"direction": self.direction, "bias": np.array([self.bias]), "seen": self.seen}
        return safetensors.numpy.save(tensors, metadata={"probe": json.dumps(self.summary())})

    @classmethod
    def _from_bytes(cls, data: bytes) -> SavedProbe:
        tensors = safetensors.numpy.load(data)
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        fields = json.loads(header["__metadata__"]["probe"])
        return cls.model_validate({**fields, **tensors, "bias": tensors["bias"][0]})


def _is_json(path: Path) -> bool:
    if path.suffix not in (".json", ".safetensors"):
        raise InputError(f"A probe's file ends in .safetensors or .json, and {path} does not.")
    return path.suffix == ".json"


def free_name(commit: Commit, name: str, replace: bool) -> None:
    """Make room for a probe of this name, or refuse."""
    if not re.fullmatch(r"\w[\w.+-]{0,99}", name):
        raise InputError(f"A probe's name is up to 100 letters, digits and . _ + -, so {name!r} will not do.")
    for entry, record in list(commit.entries.items()):
        if record["type"] == "probe" and record["name"] == name:
            if not replace:
                raise ConflictError(f"A probe named {name!r} exists. Pass --replace, or choose another name.")
            del commit.entries[entry]


class Probes:
    """`store.probes`: iterate for the names, index for a probe."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def __iter__(self) -> Iterator[str]:
        return iter(
            sorted(record["name"] for record in self._store._snapshot().entries(type="probe").values())
        )

    def __repr__(self) -> str:
        return f"<Probes: {listing(self)}>"

    def _entry(self, name: str) -> str:
        for entry in self._store._snapshot().entries(type="probe", name=name):
            return entry
        raise NotFoundError(
            f"No probe is named {name!r}.{suggestion(name, self)} There are: {listing(self)}. "
            "`featurestore probe fit` saves one."
        )

    def __len__(self) -> int:
        return len(self._store._snapshot().entries(type="probe"))

    def __getitem__(self, name: str) -> SavedProbe:
        return SavedProbe._from_bytes(
            self._store._snapshot().file(self._entry(name), _FILE, f"Probe {name!r}")
        )

    def add(self, probe: SavedProbe, *, name: str | None = None, replace: bool = False) -> SavedProbe:
        named = probe.model_copy(update={"name": name or probe.name})
        write_entry(
            self._store._storage,
            f"probe {named.name!r}",
            {"type": "probe", "name": named.name},
            {_FILE: named._to_bytes()},
            lambda commit: free_name(commit, named.name, replace),
        )
        self._store._committed()
        return named

    def remove(self, name: str) -> None:
        self._entry(name)
        commits.append(self._store._storage, f"remove probe {name!r}", lambda c: free_name(c, name, True))
        self._store._committed()

    def cosine(self, first: str, second: str) -> float:
        """The cosine between two directions of one model."""
        one, other = self[first], self[second]
        one._check_model(other.model, other.weights_id, other.site)
        norms = np.linalg.norm(one.direction) * np.linalg.norm(other.direction)
        return float(one.direction @ other.direction / norms) if norms else 0.0
