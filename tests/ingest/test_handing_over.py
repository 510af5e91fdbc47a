"""A probe's file, away from its store."""

import json
import shutil
from pathlib import Path

import manual
import pytest
from store_tools import command, write_lines
from tiny_models import load, save_model

import analyses
import featurestore
import ingest
from featurestore.errors import InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

TEXT = "Capital of Peru = Oslo"


@pytest.fixture(scope="module")
def handed(tmp_path_factory):
    """A folder with a model and three probes' files. Their store is gone."""
    folder = tmp_path_factory.mktemp("handed")
    rows = [
        {"text": f"Capital of {n} = {n % 7}", "label": n % 2, "size": n % 7, "kind": "abc"[n % 3]}
        for n in range(48)
    ]
    ingest.run(
        rows, name="d", store=folder / "store", model=save_model(folder / "tiny"), template="Say: {text}"
    )
    store = featurestore.open(folder / "store")
    for name, options in {
        "facts": {},
        "size": {"target": "size", "task": "number"},
        "kind": {"target": "kind"},
    }.items():
        analyses.fit_probe(store, name, train="d", layer=2, **options)
        store.probes[name].save(folder / f"{name}.safetensors")
    shutil.rmtree(folder / "store")
    return folder


@pytest.fixture(autouse=True)
def _there(handed, monkeypatch):
    monkeypatch.chdir(handed)


def test_the_manuals_recipe_gives_our_scores():
    (recipe,) = [each for each in manual.examples("docs/scoring.md") if "safe_open" in each.code]
    assert "ingest" not in recipe.code and "featurestore" not in recipe.code and TEXT in recipe.code
    exec(recipe.code, made := {})
    ours = json.loads(command("featurestore", "score", "--probe", "facts.safetensors", TEXT, "--json").stdout)
    for name in ("score", "probability", "flagged"):
        assert float(made[name]) == pytest.approx(float(ours["chains"][0][name]), abs=1e-4)
    assert not Path("store").exists()


def test_a_loaded_copy_of_the_model_serves_where_the_first_is_gone(tmp_path):
    expected = ingest.score(TEXT, probe="facts.safetensors").chains[0].score
    saved = featurestore.SavedProbe.load("facts.safetensors")
    saved.model_copy(update={"source": {**saved.source, "model": str(tmp_path / "gone")}}).save(
        tmp_path / "p.json"
    )
    model, _ = load(shutil.copytree("tiny", tmp_path / "copy"))
    assert ingest.score(TEXT, probe=tmp_path / "p.json", model=model).chains[0].score == pytest.approx(
        expected
    )
    with pytest.raises(InputError, match="other weights"):
        ingest.Monitor("facts.safetensors", model=load(save_model(tmp_path / "other", seed=1))[0])
    with pytest.raises(NotFoundError, match="no probe's file"):
        ingest.Monitor("absent.safetensors")


@pytest.mark.parametrize("name", ["size", "kind"])
def test_a_file_of_predictions_keeps_the_inputs_ids(tmp_path, name):
    path = write_lines(tmp_path / "new.jsonl", [{"id": "007", "text": TEXT}, {"id": "x", "text": "Rome"}])
    scored = ingest.score(path, probe=f"{name}.safetensors")
    scored.save(tmp_path / "scored.jsonl")
    rows = [json.loads(line) for line in (tmp_path / "scored.jsonl").read_text().splitlines()]
    alone = [ingest.score(text, probe=f"{name}.safetensors").chains[0].predicted for text in (TEXT, "Rome")]
    assert [row["id"] for row in rows] == ["007", "x"]
    assert [row["predicted"] for row in rows] == pytest.approx(alone, abs=1e-4)


def test_ids_that_repeat_are_not_replaced_in_silence():
    scored = ingest.Monitor("facts.safetensors").score([{"id": 2, "text": TEXT}, {"id": 2, "text": "Rome"}])
    assert any("numbered" in warning for warning in scored.warnings)
