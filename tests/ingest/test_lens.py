"""The logit lens against the model's own head, and the probe on its tokens against plain numpy."""

import numpy as np
import oracle
import pytest
import torch
from support import shell
from tiny_models import load, make_model, make_tokenizer, save_model

import analyses
import featurestore
import ingest
from featurestore.storage.records import LensRecord

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def stored(store, name, layer, vocabulary):
    """(rows, vocabulary) probabilities, zero outside each row's top 50."""
    snapshot = store.snapshot()
    (dataset,) = [item for item in snapshot.datasets if item.name == name]
    (entry,) = snapshot.derived(LensRecord, dataset.states_id)
    table = snapshot.table(entry, f"layer-{layer}.parquet", name).to_pydict()
    dense = np.zeros((len(table["ids"]), vocabulary))
    np.put_along_axis(dense, np.array(table["ids"]), np.array(table["probabilities"]), axis=1)
    return dense


def top_50(logits):
    top = logits.softmax(-1).topk(50)
    return torch.zeros_like(logits).scatter(-1, top.indices, top.values).numpy()


def soft_capped():
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "head_dim": 8}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "vocab_size": len(make_tokenizer())}
    config = AutoConfig.for_model(
        "gemma2", final_logit_softcapping=1.0, initializer_range=0.2, **sizes, **heads
    )
    return AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "soft cap"])
@torch.no_grad()
def test_the_last_layer_is_the_models_output_and_lower_ones_are_normed_once(tmp_path, architecture):
    model, tokenizer = (
        soft_capped() if architecture == "soft cap" else make_model(architecture),
        make_tokenizer(),
    )
    norm = model.transformer.ln_f if architecture == "gpt2" else model.model.norm
    norm.weight.copy_(torch.linspace(0.5, 2, 32))  # or a second norm would change nothing
    ingest.run("capitals", store=tmp_path, model=model, tokenizer=tokenizer, n=8)
    assert ingest.lens("capitals", store=tmp_path, model=model, tokenizer=tokenizer) == {"capitals": "stored"}
    store = featurestore.open(tmp_path)
    found = {layer: stored(store, "capitals", layer, model.config.vocab_size) for layer in (1, 3)}
    for row, prompt in enumerate(store.sql("SELECT prompt FROM chains")["prompt"].to_pylist()):
        output = model(torch.tensor([tokenizer(prompt)["input_ids"]]), output_hidden_states=True)
        assert found[3][row] == pytest.approx(top_50(output.logits[0, -1]), abs=1e-5)
        early = model.lm_head(norm(output.hidden_states[1][0, -1]))
        assert found[1][row] == pytest.approx(
            top_50(early.tanh() if architecture == "soft cap" else early), abs=1e-5
        )


@pytest.fixture(scope="module")
def lensed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lensed")
    model = save_model(folder / "model")
    for name in ("arithmetic", "capitals"):
        ingest.run(name, store=folder / "store", model=model, n=120)
    shell("ingest", "lens", "--dataset", "arithmetic,capitals", "--store", folder / "store")
    return featurestore.open(folder / "store"), model


@pytest.mark.slow
@pytest.mark.parametrize("test", ["arithmetic", "capitals"])
def test_the_probe_on_tokens(lensed, test):
    store, model = lensed
    sides = [oracle.Side(store, name, 2) for name in ("arithmetic", test)]
    for side, name in zip(sides, ("arithmetic", test), strict=True):
        side.states = stored(store, name, 2, load(model)[0].config.vocab_size)

    class OnBestTokens:
        def __init__(self, x, y):
            one, other = x[y == 1], x[y == 0]
            pooled = np.sqrt((len(one) * one.var(0) + len(other) * other.var(0)) / (len(x) - 2))
            d = np.abs(one.mean(0) - other.mean(0)) / np.where(pooled > 0, pooled, np.inf)
            self.kept = np.argsort(-d.round(12), kind="stable")[:50]
            self.model = oracle.fitted(x[:, self.kept], y, pca=0)

        def decision_function(self, x):
            return self.model.decision_function(x[:, self.kept])

    result = analyses.auc(store, layer=2, train="arithmetic", test=test, features="tokens")
    expected = oracle.cross_fit(*sides, result.folds, OnBestTokens)
    assert result.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-3 * expected.std())


@pytest.mark.slow
def test_a_repeat_does_nothing_and_wrong_inputs_are_refused(lensed, tmp_path):
    store, model = lensed
    assert ingest.lens("capitals", store=store) == {"capitals": "unchanged"}
    assert [item["lens"] for item in store.datasets()] == [True, True]
    ingest.run("capitals", store=tmp_path / "s", model=model, n=4, site="mlp")
    with pytest.raises(featurestore.InputError, match="--site residual"):
        ingest.lens("capitals", store=tmp_path / "s")
    ingest.run("arithmetic", store=tmp_path / "t", model=save_model(tmp_path / "model"), n=4)
    save_model(tmp_path / "model", seed=1)
    with pytest.raises(featurestore.InputError, match="have changed"):
        ingest.lens("arithmetic", store=tmp_path / "t")
