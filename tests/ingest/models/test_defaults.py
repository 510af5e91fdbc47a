"""Which model is meant when the user names none."""

from types import SimpleNamespace

import huggingface_hub
import pytest
from store_tools import put
from tiny_models import save_model

import featurestore
import ingest
from ingest.models import defaults
from ingest.options import RunOptions


def stored(**source):
    states = SimpleNamespace(prompt={"read": "last"}, source={"model": "org/base", **source})
    return [SimpleNamespace(model="org/base+lora", states=states, metadata=SimpleNamespace(created=""))]


@pytest.mark.parametrize(
    ("given", "weights_id"),
    [
        ({}, "old+old-lora"),
        ({"revision": "other"}, "other+old-lora"),
        ({"adapter": "org/second"}, "old+head of org/second"),
    ],
)
def test_revision_and_adapter_each_leave_the_other_as_stored(given, weights_id, monkeypatch):
    def resolve(_, name, revision, **__):
        return SimpleNamespace(resolved=revision or f"head of {name}")

    monkeypatch.setattr(huggingface_hub.HfApi, "resolve_revision", resolve)
    datasets = stored(revision="old", adapter="org/lora", adapter_revision="old-lora")
    assert defaults.choose_model(None, None, RunOptions(**given), datasets).weights_id == weights_id


def test_states_made_elsewhere_name_no_default(tmp_path, monkeypatch):
    store, folder = featurestore.open(tmp_path / "store", create=True), save_model(tmp_path / "model")
    put(store, model="from vllm")
    monkeypatch.setattr(defaults, "default_model", lambda _: (folder, "the default"))
    assert ingest.run("capitals", store=store, n=4).model == folder
    monkeypatch.setattr(defaults, "default_model", lambda _: pytest.fail("the store has a model"))
    assert ingest.run("arithmetic", store=store, n=4).model == folder
