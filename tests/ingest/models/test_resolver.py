"""Which model is meant when the user names none."""

import pytest
from store_tools import put
from tiny_models import save_model

import featurestore
import ingest
from ingest.models import resolver


def test_states_made_elsewhere_name_no_default(tmp_path, monkeypatch):
    store, folder = featurestore.open(tmp_path / "store", create=True), save_model(tmp_path / "model")
    put(store, model="from vllm")
    monkeypatch.setattr(resolver, "_default_model", lambda _: folder)
    assert ingest.run("capitals", store=store, n=4).model == folder
    monkeypatch.setattr(resolver, "_default_model", lambda _: pytest.fail("the store has a model"))
    assert ingest.run("arithmetic", store=store, n=4).model == folder
