"""`--task classes|number`, from a file to a saved probe that scores new text."""

import json

import numpy as np
import pytest
from serving import served
from store_tools import command
from tiny_models import save_model

import analyses
import featurestore
import ingest
from featurestore.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ROWS = [(f"Item {n} is {word}", word, n, n % 7) for n, word in enumerate(["red", "green", "blue"] * 12)]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """A file as a European spreadsheet saves it, stored once for its classes and once for two numbers."""
    home = tmp_path_factory.mktemp("targets")
    lines = [f"{text};{word};{'' if n == 4 else f'{n},5'};{day}" for text, word, n, day in ROWS]
    (home / "items.csv").write_text("\r\n".join(["text;label;size;day", *lines]), encoding="utf-8-sig")
    where = {"store": home / "store", "model": save_model(home / "model")}
    ingest.run(home / "items.csv", name="colours", task="classes", **where)
    with pytest.warns(featurestore.FeatureStoreWarning) as caught:
        ingest.run(home / "items.csv", name="sizes", task="number", label="size,day", **where)
    said = " ".join(str(warning.message) for warning in caught)
    assert "empty in 1 of 36 rows" in said and "as 0.5" in said
    return home


def test_a_label_that_is_not_binary_suggests_a_task(home):
    with pytest.raises(InputError, match=r"--task classes.*--task number"):
        ingest.run(home / "items.csv", store=home / "store", model=home / "model")


def test_the_label_becomes_the_default_target(home):
    colours, sizes = (analyses.evaluate(home / "store", train=name, layer=1) for name in ("colours", "sizes"))
    assert colours.scores["label"].to_pylist() == [word for _, word, _, _ in ROWS] and colours.value == 1
    assert sizes.names == ["size", "day"]
    assert sizes.scores["label"].to_pylist() == [[n + 0.5, day] for _, _, n, day in ROWS if n != 4]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "pool"), [("colours", "none"), ("colours", "mean"), ("sizes", "none")])
def test_new_text_gets_the_predictions_of_its_stored_states(home, name, pool):
    store = featurestore.open(home / "store")
    probe = analyses.fit_probe(store, "p", train=name, layer=1, pool=pool, C=0.1, replace=True)
    expected = np.array(
        analyses.apply_probe(store, probe, test=name).scores.sort_by("row")["score"].to_pylist()
    )
    scored = ingest.score(home / "items.csv", probe="p", store=store)
    frame = scored.to_pandas()
    assert np.stack(frame["score"]) == pytest.approx(expected, abs=1e-3)
    assert "predicted" in scored.text(colour=True) and "predicted" in scored._repr_html_()
    if name == "colours":
        assert frame["predicted"].tolist() == [word for _, word, _, _ in ROWS]
    printed = command(
        "featurestore", "score", ROWS[0][0], "--probe=p", f"--store={store.location}", "--json"
    ).stdout
    with served(store, with_model=True) as client:
        assert client.post("/score", json={"probe": "p", "text": ROWS[0][0]}).json() == json.loads(printed)
    with pytest.raises(InputError, match="needs a binary probe"):
        ingest.Monitor(probe).generate("Item")
