"""`/score`, and how its work ends."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection

import httpx
import pytest
import torch
from serving import served, until
from tiny_models import save_model
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import analyses
import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
BODY = {"probe": "errors", "text": "12 + 7 = 20\n20 - 5 = 15"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored")
    ingest.run("cot_chains", store=folder / "store", model=save_model(folder / "model"), n=30, device="cpu")
    store = featurestore.open(folder / "store")
    analyses.fit_probe(store, "errors", train="intermediate", layer=2, bootstrap=0)
    return store


@pytest.fixture
def endless(monkeypatch):
    """While it is set, a forward pass goes on calling modules. `passes` are those that are under way."""
    held, real = threading.Event(), LlamaRMSNorm.forward
    held.passes, inner = [], torch.nn.Identity()

    def forward(self, states):
        held.passes.append(self)
        try:
            while held.is_set():
                inner(time.sleep(0.01))
            return real(self, states)
        finally:
            held.passes.pop()

    monkeypatch.setattr(LlamaRMSNorm, "forward", forward)
    held.set()
    yield held
    held.clear()


def test_a_text_gets_the_monitors_scores(store):
    with served(store, with_model=True) as client:
        scored = ingest.Monitor("errors", store=store).score_text(BODY["text"]).to_dict()
        assert client.post("/score", json=BODY).json() == scored
        assert client.post("/score", json={**BODY, "probe": "gone"}).status_code == 404
        assert [probe["name"] for probe in client.ok("/probes").json()] == ["errors"]
        for bad in (
            {"text": " "},
            {"text": "1 " * 900},
            {"txet": "a"},
            {"read": "nowhere"},
            {"read": "regex:20"},
        ):
            assert client.post("/score", json={**BODY, **bad}).status_code == 422


def test_a_malformed_body_is_told_what_to_send(store):
    with served(store, with_model=True) as client:
        for body in (
            {},
            [],
            "a",
            {"probe": "errors"},
            {"probe": "errors", "messages": ["a"]},
            {"input": "a"},
        ):
            answer = client.post("/score", json=body)
            assert answer.status_code == 422 and '{"probe": "NAME", "text"' in answer.json()["detail"]


def test_a_caller_that_hangs_up_stops_the_model_and_nothing_else(store, endless, capfd, caplog):
    with served(store, with_model=True) as client:
        connection = HTTPConnection(client.url.removeprefix("http://"))
        connection.request("POST", "/score", json.dumps(BODY), {"Content-Type": "application/json"})
        until(lambda: endless.passes)
        connection.close()
        until(lambda: torch.nn.Identity()(not endless.passes))  # a module of another thread
        endless.clear()
        assert client.post("/score", json=BODY).status_code == 200
    assert "Falling back" not in capfd.readouterr().err
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []


def test_stopping_the_server_stops_the_model_without_a_traceback(store, endless, caplog):
    with ThreadPoolExecutor(1) as caller:
        with served(store, with_model=True) as client:
            answer = caller.submit(httpx.post, f"{client.url}/score", json=BODY, timeout=120, trust_env=False)
            until(lambda: endless.passes)
        assert "The server is stopping" in answer.result().json()["detail"]
    until(lambda: not endless.passes)
    assert [record for record in caplog.records if record.exc_info] == []
