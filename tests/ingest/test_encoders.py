"""`ingest run` with encoder models, against a plain pass over each whole text."""

import numpy as np
import pytest
import safetensors.torch
from tiny_models import load_encoder, plain_states, relative_error, save_encoder

import analyses
import featurestore
import ingest
from featurestore import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
STATEMENTS = [{"text": f"{n**5} is{' not' * (n % 4)} in Peru.", "label": n % 2} for n in range(20)]
OTHERS = ("roberta", "distilbert", "modernbert", "albert", "deberta-v2", "mpnet", "convbert")


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("bert"))


def assert_plain(path, name, model):
    store = featurestore.open(path)
    assert relative_error(store.select(name).array(), plain_states(store, name, *load_encoder(model))) < 1e-4


@pytest.mark.parametrize("kind", ["bert", *(pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS)])
def test_states_have_seen_the_whole_text_and_no_padding(kind, tmp_path, capsys):
    model, path = save_encoder(tmp_path / "model", kind), tmp_path / "store"
    ingest.run("cot_chains", n=8, store=path, model=model)
    assert_plain(path, "cot_chains", model)
    ingest.run(STATEMENTS, name="mean", store=path, read="mean", layers="0-2", batch_tokens=60)
    assert_plain(path, "mean", model)
    assert ("Falling back" in capsys.readouterr().err) == (kind == "convbert")


@pytest.mark.slow
def test_padding_is_checked_even_if_the_first_batch_has_none(tmp_path):
    model = save_encoder(tmp_path / "model", "convbert")
    data = [{"text": f"{n} is" + " not" * size, "label": n % 2} for n, size in enumerate([20, 20, 9, 3])]
    ingest.run(data, name="d", store=tmp_path / "store", model=model, batch_tokens=50)
    assert_plain(tmp_path / "store", "d", model)


@pytest.mark.slow
def test_a_real_encoder(tmp_path):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    ingest.run("capitals", n=24, store=tmp_path, model=model, device="cpu")
    assert_plain(tmp_path, "capitals", model)


@pytest.mark.slow
def test_a_probe_scores_finished_text_and_nothing_live(bert, tmp_path):
    ingest.run(STATEMENTS, name="d", store=tmp_path, model=bert, read="mean")
    store = featurestore.open(tmp_path)
    probe = analyses.fit_probe(store, name="p", train="d", layer=1, probe="mass-mean")
    monitor = ingest.Monitor("p", store=tmp_path)
    scores = monitor.score([row["text"] for row in STATEMENTS]).table["score"]
    np.testing.assert_allclose(scores, probe.score(store.select("d").array()[:, 1]), atol=1e-3)
    with pytest.raises(InputError, match="is an encoder"):
        monitor.generate("It is")
    with pytest.raises(InputError, match="is an encoder"):
        ingest.lens("d", store=tmp_path)


@pytest.mark.parametrize("options", [{"confidence": True}, {"site": "mlp"}, None])
def test_what_needs_a_decoder_is_refused(bert, tmp_path, options):
    with pytest.raises(InputError, match="is an encoder"):
        if options:
            ingest.run("capitals", n=4, store=tmp_path, model=bert, **options)
        ingest.generate([{"question": "Why?", "answer": "So."}], name="d", store=tmp_path, model=bert)


@pytest.mark.slow
def test_positions_that_start_after_the_padding_id_shorten_the_context(tmp_path):
    model = save_encoder(tmp_path / "model", "roberta", context=16)
    data = [{"input_ids": [9] * n, "label": n % 2} for n in (12, 13, 14)]
    result = ingest.run(data, name="d", store=tmp_path / "store", model=model, skip_bad=True)
    assert (result.n_chains, len(result.skipped)) == (2, 1)


def test_missing_weights_are_refused(tmp_path):
    model = save_encoder(tmp_path / "model")
    weights = safetensors.torch.load_file(file := f"{model}/model.safetensors")
    safetensors.torch.save_file({key: value for key, value in weights.items() if "1.output" not in key}, file)
    with pytest.raises(InputError, match="lacks weights"):
        ingest.run("capitals", n=4, store=tmp_path / "store", model=model)
