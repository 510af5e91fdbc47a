"""What every answer passes through: it is marked with how it was made, and recorded in the store's history."""

import hashlib
from functools import cache
from typing import TypeVar

import numpy
import scipy

from analyses.results import Result, captions
from analyses.results.base import Row
from featurestore.catalog.snapshot import Snapshot
from featurestore.history import records
from featurestore.history.answer import Answer, files_hash, lens_inputs, listed, probe_inputs
from featurestore.history.records import tested_slices
from featurestore.options import Options
from featurestore.probes import SavedProbe
from featurestore.probes.collection import probe_entry, read_probe
from featurestore.probes.saved_probe import to_bytes
from featurestore.utils.version import versions

R = TypeVar("R", bound=Result)


@cache
def _versions() -> dict[str, str]:
    """Of what the numbers depend on. A package that is loaded tells its record faster than its metadata does."""
    return {**versions("scikit-learn"), "numpy": numpy.__version__, "scipy": scipy.__version__}


def probe_read(
    snapshot: Snapshot, given: str | SavedProbe, probe: SavedProbe, steering: bool = False
) -> list[Row]:
    """A result's `inputs`, for a probe that was `given` by its name in the store, or as itself."""
    if isinstance(given, str):
        record, *others = probe_inputs(snapshot, probe_entry(snapshot, given), steering)
    else:
        fingerprint = files_hash({"": hashlib.sha256(to_bytes(probe)).hexdigest()})
        record, others = {"kind": "probe", "name": probe.name, "fingerprint": fingerprint}, []
    return [{**record, "layer": probe.layer}, *others]


def marked(name: str, model: type[Options] | None, result: R, inputs: list[Row]) -> R:
    defaults = {option: field.default for option, field in model.model_fields.items()} if model else {}
    if result.query.get("task") == "number" and result.query.get("probe") == "ridge":
        defaults["C"] = "cv"
    if "transfers" in dict(result):
        defaults["probe"] = "cv"
    options = {
        option: value
        for option, value in result.query.items()
        if option in defaults and value != defaults[option] and option != "scores"
    }
    return result.model_copy(
        update={"operation": name, "options": options, "inputs": inputs, "versions": _versions()}
    )


def record(snapshot: Snapshot, result: Result, unless_in: records.History | None = None) -> None:
    if records.is_recording():
        with records.never_failing(snapshot.storage):
            plain = result.to_record()
            test = tested_slices(snapshot, Answer.model_validate(plain))
            records.write(snapshot.storage, plain, captions.headline(plain), test, unless_in)


def answered(
    name: str, model: type[Options], snapshot: Snapshot, result: R, inputs: list[Row] | None = None
) -> R:
    """`model` is that of the query's options, and `inputs` are the saved probes that it read."""
    inputs, probe = list(inputs or []), result.query.get("probe")
    if probe and "train" not in result.query:  # where nothing is fitted, `probe` names a saved one
        inputs += probe_read(snapshot, probe, read_probe(snapshot, probe))
    changes = [change.partition("=")[2] for change in listed(result.query.get("versus"))]
    if "tokens" in (result.query.get("features"), *changes):
        read = [snapshot.find(item["dataset"], item["model"]) for item in result.datasets]
        inputs += lens_inputs(snapshot, filter(None, read))
    record(snapshot, result := marked(name, model, result, inputs))
    return result
