"""`embedding`, against the mean of a plain pass over each text."""

import numpy as np
import pytest
import safetensors.numpy
from store_tools import put
from tiny_models import load_encoder, plain_pass, save_encoder, save_model

import featurestore
import ingest
from featurestore import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("encoder"), context=24)


def assert_embedded(store, encoder, texts):
    snapshot, (model, tokenizer) = store.snapshot(), load_encoder(encoder)
    [dataset] = snapshot.datasets
    tensors = safetensors.numpy.load(snapshot.file(dataset.metadata_id, "embedding.safetensors", ""))
    chains = [[0, *tokenizer(text, add_special_tokens=False).input_ids[-22:], 1] for text in texts]
    means = np.array([plain_pass(model, ids)[:, -1].mean(axis=0) for ids in chains])
    wanted = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(tensors["vectors"][tensors["index"]], wanted, atol=1e-5)
    assert dataset.metadata.baselines["embedding"].cost == np.mean([len(ids) for ids in chains])


def test_states_made_elsewhere_need_only_their_text_and_a_long_one_keeps_its_end(encoder, tmp_path):
    store, texts = (
        featurestore.open(tmp_path, create=True),
        ["Lodz", "It is" + " not" * 40 + " Peru", "Lodz", "7"],
    )
    put(store, n=4, meta={"text": texts})
    result = ingest.baselines("d", store=store, encoder=encoder)
    assert result.status == {"embedding": "stored"} and set(result.left_out) >= {"p_true", "consistency"}
    assert_embedded(store, encoder, texts)


def test_a_row_sees_no_later_text_and_no_lines_that_all_share(encoder, tmp_path):
    data = [
        {"question": question, "steps": ["12", "19"], "labels": [0, 1]} for question in ("Lodz?", "Peru?")
    ]
    options = {
        "model": save_model(tmp_path / "model"),
        "template": "Solve.\nQ: {text}",
        "label_means": "error",
    }
    ingest.run(data, name="d", store=tmp_path / "store", **options)
    ingest.baselines("d", store=tmp_path / "store", only="embedding", encoder=encoder)
    store = featurestore.open(tmp_path / "store")
    rows = store.sql("SELECT prompt[8:char_end] AS t FROM examples JOIN chains USING (chain_id) ORDER BY row")
    assert rows["t"][0].as_py().startswith("Q: Lodz?") and rows["t"][0].as_py().endswith("12")
    assert_embedded(store, encoder, rows["t"].to_pylist())


def test_what_is_refused(encoder, tmp_path):
    put(store := featurestore.open(tmp_path / "store", create=True), n=4)
    with pytest.raises(InputError, match="no text"):
        ingest.baselines("d", store=store, encoder=encoder)
    put(store, n=4, meta={"text": list("abcd")}, replace=True)
    with pytest.raises(InputError, match="not an encoder"):
        ingest.baselines("d", store=store, encoder=save_model(tmp_path / "model"))
