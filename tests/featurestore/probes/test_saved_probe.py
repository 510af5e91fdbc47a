"""A saved probe's file: faults are named, and warnings have codes."""

import json
import re
from pathlib import Path

import pytest

import featurestore
from featurestore import InputError, SavedProbe


@pytest.fixture
def fields():
    store = featurestore.open(Path(__file__).parents[2] / "fixtures/format1/derived")
    source = {"model": "tiny", "revision": None, "adapter": None, "adapter_revision": None}
    return {**json.loads(store.probes["p"].model_dump_json(exclude={"warning_codes"})), "source": source}


def loaded(path, fields):
    (path / "probe.json").write_text(json.dumps(fields))
    return SavedProbe.load(path / "probe.json")


@pytest.mark.parametrize("fault", ["missing", "mistyped"])
@pytest.mark.parametrize(
    "place",
    [
        *("direction", "seen", "source.revision", "prompt.kind", "prompt.template", "prompt.roles"),
        *("training.query", "training.query.target", "training.n_train", "training.token_kinds"),
        *("training.datasets.0.dataset", "training.has_line_breaks"),
        *("metrics.auc", "metrics.auc.ci_low", "metrics.accuracy.value"),
    ],
)
def test_a_faulty_field_is_named(tmp_path, fields, place, fault):
    *parents, name = place.split(".")
    holder = fields
    for key in parents:
        holder = holder[int(key) if key.isdigit() else key]
    del holder[name]
    if fault == "mistyped":
        holder[name] = [{}]
    named = "lack auc" if fault == "missing" and "auc" in place else rf"\({re.escape(place)}\b"
    with pytest.raises(InputError, match=f"{named}.*Export the probe again"):
        loaded(tmp_path, fields)


def test_empty_training_is_refused_in_a_store_too(tmp_path, fields):
    with pytest.raises(InputError, match=r"training\.query: Field required"):
        loaded(tmp_path, {**fields, "training": {}})
    store = featurestore.open(tmp_path / "store", create=True)
    store.probes.add(loaded(tmp_path, fields).model_copy(update={"training": {}}))
    with pytest.raises(InputError, match=r"training\.query.*probe rm"):
        store.probes["p"]


def test_warnings_saved_without_codes_get_them(tmp_path, fields):
    fields["warnings"] = [
        "The template differs: a has none, b has 'Q: {text}'.",
        "Few rows.",
        "The read rule differs: …",
    ]
    assert loaded(tmp_path, fields).warning_codes == ["template_differs", "other", "read_rule_differs"]
    assert loaded(tmp_path, {**fields, "warnings": []}).warning_codes == []
    coded = {**fields, "warnings": ["In other words."], "warning_codes": ["template_differs"]}
    assert loaded(tmp_path, coded).warning_codes == ["template_differs"]
