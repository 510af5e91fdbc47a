"""A store that release 0.2.0 wrote, which every later release must open whole. Never write it again.

Its model is a random two-layer Llama. `quiz` is from `ingest generate`, and has cut-off responses. `cities` has one
row for each text, and `tokens` one for each token. The files beside the store hold what 0.2.0 read from it.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from store_tools import command

import analyses
import featurestore

FIXTURE = Path(__file__).parents[1] / "fixtures/release-0.2.0"
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())
WITH_BASELINES = ("controls", "audit")

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def store(tmp_path):
    return featurestore.open(shutil.copytree(FIXTURE / "store", tmp_path / "store"))


def recorded(keep):
    return [
        pytest.param(row["id"], id=row["operation"]) for row in EXPECTED["history"] if keep(row["operation"])
    ]


def test_its_datasets_open_whole(store):
    states = np.load(FIXTURE / "states.npz")
    assert {row["dataset"]: {"slices": row["slices"]} for row in store.datasets()} == EXPECTED["datasets"]
    for name in EXPECTED["datasets"]:
        np.testing.assert_array_equal(store.select(name).array(), states[name])
        assert store.show(name)["origin"]["command"].startswith("ingest")
    for table, order in (("examples", "row"), ("chains", "chain_id")):
        expected = pq.read_table(FIXTURE / f"{table}.parquet")
        rows = store.sql(f"SELECT * FROM {table} ORDER BY dataset, {order}")
        assert rows.select(expected.column_names).to_pylist() == expected.to_pylist()
    assert len(store.select("quiz:response", where="cut_off")) == 8
    assert store.verify() == []


@pytest.mark.parametrize("name", EXPECTED["probes"])
def test_its_probes_give_the_recorded_scores(store, name):
    expected = EXPECTED["probes"][name]
    scores = analyses.apply_probe(store, name, test=expected["test"], bootstrap=0).scores["score"]
    assert scores.to_pylist() == pytest.approx(expected["scores"], abs=1e-4)
    assert store.probes[name].threshold == expected["threshold"]


def test_its_history_lists_and_shows(store):
    rows = store.history()
    assert rows.select(["id", "operation", "headline"]).to_pylist() == EXPECTED["history"]
    assert not any(rows["changed"].to_pylist())
    for row in EXPECTED["history"]:
        (file,) = (FIXTURE / "store/results").glob(f"*-{row['id']}.json")
        assert store.answer(row["id"])["result"] == json.loads(file.read_text())["result"]
        assert (
            row["headline"] in command("featurestore", "history", row["id"], "--store", store.location).stdout
        )


def test_a_copy_of_it_is_whole(store, tmp_path):
    store.copy_to(tmp_path / "copy")
    copy = featurestore.open(tmp_path / "copy")
    assert (copy.datasets(), list(copy.probes)) == (store.datasets(), list(store.probes))
    assert copy.history() == store.history()


@pytest.mark.parametrize("id", recorded(lambda operation: operation not in WITH_BASELINES))
def test_its_history_replays_under_the_settings_of_its_time(store, id, one_thread):
    assert analyses.replay(store, id).differences == []


@pytest.mark.slow
@pytest.mark.parametrize("id", recorded(lambda operation: operation in WITH_BASELINES))
def test_the_probe_replays_beside_todays_baselines(store, id, one_thread):
    replay = analyses.replay(store, id)
    assert replay.n_numbers > 20
    assert not {"auc", "probe.auc", "detectors.probe.auc"} & {item["field"] for item in replay.differences}


def test_its_json_output_replays(store, one_thread):
    assert analyses.replay(store, FIXTURE / "auc.json").matches
