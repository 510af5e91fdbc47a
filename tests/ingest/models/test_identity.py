"""The same weights are one model, however they are given. The hub is faked, with its cache in a test's folder."""

import hashlib
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub as hub
import numpy as np
import peft
import pytest
import safetensors.torch
from store_tools import command
from tiny_models import load, save_lora, save_model

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError
from ingest.models import identity, resolver
from ingest.options import RunOptions

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
FIRST, CARD_EDITED, RETRAINED = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEATURESTORE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def push(tmp_path, monkeypatch):
    """`push(commit, seed)` puts a model at the head of org/tiny, and downloads it."""
    repository = tmp_path / "hub" / "models--org--tiny"
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def listing(_, name, revision):
        files = {path.name: path.read_bytes() for path in (repository / "snapshots" / revision).iterdir()}
        for path, data in {**files, "pytorch_model.bin": b"never downloaded"}.items():
            lfs = SimpleNamespace(sha256=hashlib.sha256(data).hexdigest())
            yield SimpleNamespace(path=path, lfs=None if path.endswith("json") else lfs)

    def pushed(commit, seed=0):
        folder = save_model(repository / "snapshots" / commit, seed=seed)
        Path(folder, "README.md").write_text(commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / "main").write_text(commit)
        return folder

    monkeypatch.setattr(hub.HfApi, "list_repo_tree", listing)
    return pushed


def run(model, dataset="arithmetic", **options):
    return ingest.run(dataset, model=model, n=40, **options)


def ids():
    return {row["weights_id"] for row in featurestore.open().datasets()}


def run_with_the_commit_as_its_id(monkeypatch, **options):
    with monkeypatch.context() as patch:
        patch.setattr(identity, "files_hash", lambda _, commit: commit)
        run("org/tiny", **options)


def test_the_id_is_that_of_the_files_with_or_without_the_hubs_listing(push, monkeypatch):
    wanted = identity.identify(push(FIRST)).weights_id
    assert identity.identify("org/tiny").weights_id == wanted
    push(RETRAINED, seed=1)
    assert identity.identify("org/tiny").weights_id != wanted
    push(CARD_EDITED)
    monkeypatch.delattr(hub.HfApi, "list_repo_tree")
    assert identity.identify("org/tiny").weights_id == wanted


@pytest.mark.slow
@pytest.mark.parametrize("holds_a_commit", [False, True])
def test_an_edit_of_the_model_card_changes_nothing(push, monkeypatch, holds_a_commit):
    push(FIRST)
    run_with_the_commit_as_its_id(monkeypatch) if holds_a_commit else run("org/tiny")
    analyses.fit_probe("store", "p", train="arithmetic", layer=2)
    push(CARD_EDITED)
    assert run("org/tiny").status == run(None).status == "unchanged"
    assert run("org/tiny", name="again").computed_chains == 0
    assert run(load("org/tiny")[0], name="loaded").computed_chains == 0
    assert len(ids()) == 1 and (ids() == {FIRST}) == holds_a_commit
    for model in (None, "org/tiny", load("org/tiny")[0]):
        assert ingest.Monitor("p", model=model).model.dtype.itemsize == 4
    push(RETRAINED, seed=1)
    with pytest.raises(ConflictError, match="weights_id"):
        run("org/tiny")


@pytest.mark.slow
def test_states_under_a_commit_and_under_its_files_hash_are_compared(push, monkeypatch):
    push(FIRST)
    run_with_the_commit_as_its_id(monkeypatch, store="old")
    run("org/tiny", "capitals")
    command("featurestore", "copy", "old", "store")
    assert len(ids()) == 2
    assert len(featurestore.open().select("arithmetic,capitals")) == 80


def test_a_revision_leaves_the_stores_adapter_as_it_is(push):
    adapter = save_lora("lora", push(FIRST))
    run("org/tiny", adapter=adapter)
    push(RETRAINED, seed=1)
    stored = featurestore.open().snapshot().datasets
    for options, revision in [({}, FIRST), ({"revision": "main"}, RETRAINED), ({"adapter": adapter}, FIRST)]:
        source = resolver.choose_model(None, None, RunOptions(**options), stored).source
        assert (source["revision"], source["adapter"]) == (revision, adapter)


def test_a_loaded_model_is_its_checkpoint_until_it_is_edited():
    folder = save_model("model")
    model = load("./model")[0]
    model.config.pad_token_id = 1
    assert run(model).model == folder
    assert run(folder).status == "unchanged"
    analyses.fit_probe("store", "p", train="arithmetic", layer=2)
    assert ingest.Monitor("p", model=folder).model is not model
    with pytest.raises(InputError, match="dtype="):
        ingest.Monitor("p", model=load(folder, dtype="bfloat16")[0])
    with model.model.norm.register_forward_hook(lambda *_: None), pytest.raises(InputError, match="hooks"):
        ingest.Monitor("p", model=model)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] += 1
    with pytest.raises(InputError, match="other weights"):
        ingest.Monitor("p", model=model)
    assert run(model, name="edited").computed_chains == 40


@pytest.mark.slow
def test_a_loaded_adapter_is_the_one_that_a_probe_was_fitted_on():
    base = save_model("model")
    run(base, adapter=save_lora("lora", base))
    analyses.fit_probe("store", "p", train="arithmetic", layer=2)
    text = "Finish the statement by writing only a period.\n1 + 1 = 2"
    monitors = [
        ingest.Monitor("p", model=model)
        for model in (None, peft.PeftModel.from_pretrained(load(base)[0], "lora"))
    ]
    np.testing.assert_allclose(*(monitor.score(text).table["score"] for monitor in monitors), atol=1e-4)
    for other in (
        load(base)[0],
        peft.PeftModel.from_pretrained(load(base)[0], save_lora("other", base, seed=1)),
    ):
        with pytest.raises(InputError, match="other weights"):
            ingest.Monitor("p", model=other)


@pytest.mark.parametrize(
    "damage",
    [
        lambda weights: {key.replace("model.layers", "model.text.layers"): w for key, w in weights.items()},
        lambda weights: {key: w for key, w in weights.items() if "layers.2" not in key},
        lambda weights: (
            weights | {key.replace("layers.2", "layers.7"): w.clone() for key, w in weights.items()}
        ),
    ],
    ids=["no key matches", "some are missing", "some match nothing"],
)
def test_an_adapter_whose_weights_do_not_all_load_is_refused(damage):
    base = save_model("model")
    path = Path(save_lora("lora", base), "adapter_model.safetensors")
    safetensors.torch.save_file(damage(safetensors.torch.load(path.read_bytes())), path)
    with pytest.raises(InputError, match="does not fit"):
        run(base, adapter="./lora")
    assert featurestore.open().datasets() == []
