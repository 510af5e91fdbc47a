"""What a commit says about one dataset."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from featurestore.disk.commits import Commit, Record
from featurestore.errors import InputError

POSITIONS = ("intermediate", "final", "answer", "last")


@dataclass(frozen=True, eq=False)
class Dataset:
    name: str
    model: str
    states_id: str
    metadata_id: str
    states: Record
    metadata: Record

    @property
    def layers(self) -> tuple[int, ...]:
        return tuple(self.states["layers"])

    @property
    def title(self) -> str:
        return f"Dataset {self.name!r} of {self.model}"

    def row(self) -> dict[str, Any]:
        """Its row in the catalog's `datasets` table."""
        states, prompt = self.states, self.states["prompt"]
        return {
            "dataset": self.name,
            "model": self.model,
            "weights_id": states["weights_id"],
            "dtype": states["dtype"],
            "site": states["site"],
            "read": prompt.get("read"),
            "template": prompt.get("template"),
            "chat": bool(prompt.get("chat")),
            "fingerprint": self.metadata["fingerprint"],
            **self.metadata["counts"],
            "n_chains": self.metadata["n_chains"],
            "layers": list(self.layers),
            "last_layer": states["last_layer"],
            "width": states["width"],
            "label_means": self.metadata["label_means"],
            "created": self.metadata["created"],
            "zarr_path": f"entries/{self.states_id}/hidden.zarr",
        }

    def provenance(self) -> dict[str, Any]:
        """What a result records of the data that it was computed from."""
        row = self.row()
        return {key: row[key] for key in ("dataset", "model", "weights_id", "dtype", "site", "fingerprint")}

    def slices(self) -> list[dict[str, Any]]:
        """The names that select part of it, with their label counts."""
        return [
            {"slice": f"step{value}" if column == "step" else value, "kind": column, **counts}
            for column in ("position", "step", "format")
            for value, counts in self.metadata["slices"][column].items()
        ]


def datasets_of(commit: Commit) -> list[Dataset]:
    return [
        Dataset(
            item["dataset"],
            item["model"],
            item["states"],
            item["metadata"],
            commit.entries[item["states"]],
            commit.entries[item["metadata"]],
        )
        for item in sorted(commit.datasets, key=lambda item: (item["dataset"], item["model"]))
    ]


def check_name(name: str) -> str:
    """Refuse a name that a slice could not refer to."""
    if (
        not isinstance(name, str)
        or not 0 < len(name) <= 200
        or name != name.strip()
        or not name.isprintable()
    ):
        problem = "must be 1 to 200 printable characters with no space at either end"
    elif ":" in name or "," in name:
        problem = "cannot hold ':' or ',', which slices use"
    elif name in POSITIONS or re.fullmatch(r"step\d+", name):
        problem = "cannot be the name of a position or a step"
    else:
        return name
    raise InputError(f"A dataset's name {problem}, so {name!r} will not do. Choose another with --name.")
