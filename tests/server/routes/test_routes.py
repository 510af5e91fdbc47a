"""The routes: their numbers, their formats and their schema."""

import io
import json
import re
import tracemalloc
from pathlib import Path

import httpx
import numpy as np
import pyarrow as pa
import pytest
from serving import served, until
from support import add, shell

import analyses
import featurestore
from analyses.operations import OPERATIONS
from server.routes import rows as row_routes

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
QUERIES = {
    "auc": {"layer": 2, "train": "final", "test": "answer", "scores": True},
    "sweep": {"train": "final", "test": ["final", "facts"], "layers": "1-2"},
    "matrix": {"train": "final", "layers": [1, 2]},
    "ensemble": {"train": "final", "balanced": False, "scores": True},
    "compare": {"train": ["final", "answer"], "test": "final", "layer": 2},
    "controls": {"train": "facts", "layer": 2, "shuffles": 2, "directions": 2},
}


@pytest.fixture(scope="module")
def client(planted):
    with served(planted) as client:
        yield client


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "auc" else pytest.mark.slow) for name in QUERIES]
)
def test_a_route_has_pythons_options_numbers_and_chart(client, planted, name):
    result = getattr(analyses, name)(planted, **QUERIES[name])
    assert client.ok(f"/{name}", **QUERIES[name]).json() == result.to_dict()
    parameters = client.ok("/openapi.json").json()["paths"][f"/{name}"]["get"]["parameters"]
    assert {item["name"] for item in parameters} == set(OPERATIONS[name].query.model_fields)
    assert all(item["description"] and ("example" in item or not item["required"]) for item in parameters)
    job = client.start(name, **QUERIES[name]).json()
    assert client.ok(f"/jobs/{job['id']}/chart").json()["datasets"] == result.plot().to_dict()["datasets"]


def test_scores_come_only_on_request(client):
    assert "scores" not in client.ok("/auc?layer=2&train=facts").json()
    scores = client.ok("/auc?layer=2&train=facts&scores=true").json()["scores"]
    assert [score["row"] for score in scores] == list(range(150))


def test_every_route_names_an_unknown_parameter(client):
    for path, methods in client.ok("/openapi.json").json()["paths"].items():
        for method in methods:
            body = {"operation": "auc", "query": QUERIES["auc"]} if method == "post" else None
            response = client.request(method, path, params={"colour": 1}, json=body)
            assert (response.status_code, "colour" in response.json()["detail"]) == (422, True), path


@pytest.mark.parametrize(
    ("status", "url", "words"),
    [
        (422, "/auc?layer=2&train=final&tset=answer", "tset: there is no such option. Did you mean 'test'"),
        (422, "/auc?layer=2&layer=3&train=final", "layer: it is given 2 times"),
        (422, "/auc?train=final", "layer: this is required"),
        (422, "/auc?layer=2&train=final&test=", "test: "),
        (422, "/auc?layer=2&train=final&C=nan", "C: "),
        (422, "/auc?layer=2&train=final&bootstrap=20001", "20000"),
        (422, "/auc?layer=2&train=final&folds=51", "50"),
        (422, "/auc?layer=2&train=final&pca=4097", "4096"),
        (404, "/auc?layer=9&train=final", "holds layers 0-4"),
        (404, "/sweep?train=finl", "Did you mean 'final'"),
        (422, "/activations?layer=1&layers=2", "not both"),
        (404, "/activations?layer=5", "0-4"),
        (422, "/activations?slice=facts&rows=150", "among 150 rows"),
        (422, "/activations?slice=facts&rows=0-149,0-149", "each row once"),
        (422, "/examples?limit=10001", "10000"),
        (409, "/examples?version=old", "Select them again"),
        (404, "/jobs/none", "no such job"),
        (404, "/score", "/docs"),
    ],
)
def test_bad_requests_say_what_is_wrong(client, status, url, words):
    assert words in client.refused(status, url)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("{", "JSON object"),
        ("[]", "JSON object"),
        ('{"operation": "auk", "query": {}}', "not one of auc"),
        ('{"operation": "auc", "querry": {}}', "Did you mean 'query'"),
        ('{"operation": "auc", "query": {"layer": 1, "train": "\\ud800"}}', "train: "),
        ('{"operation": "auc", "query": {"layer": 1, "train": "final", "C": 1' + "0" * 400 + "}}", "C: "),
    ],
    ids=range(6),
)
def test_bad_jobs_say_what_is_wrong(client, body, words):
    response = client.post("/jobs", content=body, headers={"Content-Type": "application/json"})
    assert response.status_code == 422
    assert words in response.json()["detail"]


def test_pages_of_examples_add_up_to_the_slice(client, planted):
    rows, offset = [], 0
    while offset is not None:
        page = client.ok("/examples", slice="final,facts", label=1, limit=50, offset=offset).json()
        rows, offset = rows + page["rows"], page["next_offset"]
    assert rows == planted.select("final,facts", label=1).meta.to_pylist()
    assert page["total"] == len(rows) > 100
    assert client.ok("/examples", offset=10**6).json()["rows"] == []
    picked = client.ok("/examples", slice="final,facts", rows="127,3", text=True).json()["rows"]
    assert [row["text"] for row in picked] == ["fact 7", "chain 3"]


def test_a_version_holds_two_requests_to_the_same_rows(client):
    version = client.ok("/examples", slice="final").json()["version"]
    assert client.ok("/activations", slice="final", version=version).headers["X-Version"] == version
    client.refused(409, "/activations", slice="answer", version=version)


@pytest.mark.parametrize("layers", [{"layer": 3}, {"layers": "4,1"}, {}])
@pytest.mark.parametrize("where", ["step = 4 OR step IS NULL", "false"])
def test_activations_as_npy_and_arrow(client, planted, monkeypatch, layers, where):
    monkeypatch.setattr(row_routes, "BATCH_BYTES", 20_000)
    rows = planted.select(where=where)
    states = rows.array(**layers)
    file = client.ok("/activations", where=where, **layers).content
    np.testing.assert_array_equal(np.load(io.BytesIO(file)), states, strict=True)
    table = pa.ipc.open_stream(
        client.ok("/activations", where=where, format="arrow", **layers).content
    ).read_all()
    assert table.drop_columns("hidden") == rows.meta
    assert tuple(table["hidden"].type.shape) == states.shape[1:]
    assert [
        vector for batch in table["hidden"].chunks for vector in batch.to_numpy_ndarray().tolist()
    ] == states.tolist()


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    store = featurestore.open(tmp_path_factory.mktemp("large"), create=True)
    add(store, "large", np.broadcast_to(np.float32(1), (8192, 2, 1024)), label=[0, 1] * 4096)
    return store


@pytest.mark.slow
def test_a_download_needs_far_less_memory_than_its_size(large, monkeypatch):
    monkeypatch.setattr(row_routes, "BATCH_BYTES", 1 << 20)
    with served(large) as client:
        client.ok("/activations?rows=0")
        tracemalloc.start()
        try:
            with client.stream("GET", "/activations") as response:
                size = sum(map(len, response.iter_raw()))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert size > 64 << 20
    assert peak < size / 4


def test_downloads_are_bounded_and_a_dropped_one_frees_its_slot(large):
    with served(large, downloads=1) as client:
        client.refused(404, "/activations?layer=7")
        with client.stream("GET", "/activations"):
            assert client.get("/activations?rows=0").headers["Retry-After"] == "1"
        until(lambda: client.get("/activations?rows=0").status_code == 200)


@pytest.mark.parametrize("format", ["npy", "arrow"])
def test_damage_in_mid_download_breaks_the_connection(tmp_path, monkeypatch, format):
    monkeypatch.setattr(row_routes, "BATCH_BYTES", 4096)
    store = featurestore.open(tmp_path, create=True)
    add(store, "mine", np.ones((600, 4)), label=[0, 1] * 300)
    (tmp_path / store.datasets()[0]["zarr_path"] / "hidden/c/2/0/0").unlink()
    with served(store) as client, pytest.raises(httpx.TransportError):
        client.get("/activations", params={"format": format})


def test_an_unexpected_fault_keeps_its_details_in_the_log(client, planted, monkeypatch, caplog):
    def fail(_):
        raise PermissionError(13, "Permission denied", planted.location)

    monkeypatch.setattr(featurestore.Store, "datasets", fail)
    assert (
        client.refused(500, "/datasets") == "The server failed with PermissionError. Its log has the cause."
    )
    assert planted.location in caplog.text


def test_the_manual_names_every_route_and_limit(client):
    manual = (Path(__file__).parents[3] / "docs" / "service.md").read_text()
    names = [*client.ok("/openapi.json").json()["paths"], *client.ok("/health").json()["limits"]]
    assert [name for name in names if name not in manual] == []


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(client, tmp_path):
    """Most random names fit no slice, so real ones are mixed in to reach the fits."""
    schema = client.ok("/openapi.json").json()
    real = {
        "slice": ["final", "facts", "step2,answer"],
        "layer": [0, 2],
        "test_layer": [3],
        "layers": ["1-2"],
    }
    real |= {"train": real["slice"], "test": real["slice"], "control": ["facts"], "wait": [0]}
    real |= {
        "bootstrap": [0, 1, 20],
        "repeats": [1, 2],
        "shuffles": [1, 3],
        "directions": [1],
        "folds": [2, 3],
    }
    real |= {"model": ["toy"], "dataset": ["chains,facts"], "flip": ["facts"], "target": ["label", "even"]}
    for methods in schema["paths"].values():
        for parameter in (item for route in methods.values() for item in route.get("parameters", ())):
            if values := real.get(parameter["name"]):
                target = parameter["schema"].get("items", parameter["schema"])
                target.clear()
                target["enum"] = values
                parameter.pop("example", None)
    (tmp_path / "schema.json").write_text(json.dumps(schema))
    done = shell(
        "schemathesis",
        *("run", "schema.json", "--url", client.url, "--seed", 0, "--max-examples", 15),
        *("--phases", "examples,fuzzing", "--generation-database", "none", "--suppress-health-check", "all"),
        *("--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"),
        *("--request-timeout", 120, "--exclude-path", "/audit"),  # an audit takes seconds
        cwd=tmp_path,
    )
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 150
