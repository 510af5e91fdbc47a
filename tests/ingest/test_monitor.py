"""Scoring new text with a fitted probe, and steering along it."""

import json

import numpy as np
import pyarrow.compute as pc
import pytest
import torch
from store_tools import command
from tiny_models import load, save_model

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    model = save_model(folder / "model")
    ingest.run("cot_chains", store=folder / "store", model=model, n=30)
    store = featurestore.open(folder / "store")
    analyses.fit_probe(store, "steps", train="intermediate", layer=2, fpr=0.3, bootstrap=0)
    return store, model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        *(
            pytest.param(more, marks=pytest.mark.slow)
            for more in ({"chat": True}, {"read": "mean", "site": "mlp"})
        ),
    ],
)
@pytest.mark.parametrize("dataset", ["capitals", "steps"])
def test_scores_equal_those_of_the_same_text_ingested(live, tmp_path, dataset, settings):
    data = [
        {
            "question": f"Task {i}",
            "steps": [f"{i} + 1", f"So {i}."],
            "mistake_index": [i % 4 // 2, None][i % 2],
        }
        for i in range(20)
    ]
    ingest.run(
        data if dataset == "steps" else dataset, name="d", store=tmp_path, model=live[1], n=20, **settings
    )
    store = featurestore.open(tmp_path)
    analyses.fit_probe(store, "p", train="d", layer=2, bootstrap=0)
    expected = analyses.apply_probe(store, "p", test="d").scores["score"].to_numpy()
    monitor = ingest.Monitor("p", store=store)
    texts = store.sql("SELECT text FROM chains")["text"].to_pylist()
    assert monitor.score(texts).table["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
    if dataset == "capitals":  # each line is a statement
        assert monitor.score("\n".join(texts)).table["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
    table = data if dataset == "steps" else [{"text": text} for text in texts]
    assert monitor.score(table).table["score"].to_numpy() == pytest.approx(expected, abs=1e-3)


def test_scoring_chains_runs_only_the_blocks_needed_and_marks_steps(live, tmp_path):
    store, _ = live
    expected = analyses.apply_probe(store, "steps", test="cot_chains").scores.slice(0, 5)
    text = store.sql("SELECT text FROM chains")["text"][0].as_py()
    monitor, calls = ingest.Monitor("steps", store=store), []
    monitor.score(text)  # the first pass is compared with a whole plain one
    monitor._extractor.anatomy.decoder_layers[2].register_forward_hook(lambda *_: calls.append(1))
    scored = monitor.score(text.partition("\n")[2])  # the first line is added when it is missing
    assert not calls
    assert scored.table["score"].to_numpy() == pytest.approx(expected["score"].to_numpy(), abs=1e-3)
    assert scored.table["flagged"].equals(expected["flagged"])
    assert (
        scored.text().count("FLAG")
        == scored._repr_html_().count("outline")
        == sum(expected["flagged"].to_pylist())
        > 0
    )
    tokens = monitor.score_text("<b>1</b> + 1 = 2", read="every")
    assert len(tokens.table) > 5
    assert "<b>" not in tokens._repr_html_()
    assert "no threshold" in " ".join(tokens.warnings)
    assert "such as '.'" in monitor.score_text("83 + 2 = 93.").warnings[-1]

    (tmp_path / "trace.txt").write_text(text)
    done = command(
        "featurestore",
        "score",
        "--probe",
        "steps",
        tmp_path / "trace.txt",
        "--json",
        "--store",
        store.location,
    )
    assert json.loads(done.stdout)["chains"][0]["score"] == pytest.approx(scored.chains[0]["score"], abs=1e-3)
    for data, error in (("missing.csv", NotFoundError), (" ", InputError), ("1 " * 600, InputError)):
        with pytest.raises(error):
            monitor.score(data)
    with pytest.raises(InputError, match="means nothing on"):
        ingest.Monitor("steps", store=store, model=save_model(tmp_path / "other", seed=1))
    weights, tokenizer = load(live[1])
    loaded = ingest.Monitor("steps", store=store, model=weights, tokenizer=tokenizer)
    assert loaded.model is weights
    assert loaded.score(text).chains[0].score == pytest.approx(scored.chains[0].score, abs=1e-3)
    with pytest.raises(InputError, match="dtype"):
        ingest.Monitor("steps", store=store, model=weights.bfloat16(), tokenizer=tokenizer)


@torch.no_grad()
def test_steering_against_a_plain_hook(live):
    store, folder = live
    with pytest.raises(NotFoundError, match="ingest steer"):
        analyses.steering(store, "steps")
    table = ingest.steer(store=store, probe="steps", n=6, strengths=[-2, 3], directions=2)
    (model, tokenizer), saved = load(folder), store.probes["steps"]
    unit = torch.tensor(saved.direction / np.linalg.norm(saved.direction), dtype=torch.float32)
    question = tokenizer(
        "\nQuestion: Is this step right? Answer yes or no.\nAnswer:", add_special_tokens=False
    )
    from ingest.prompts.yes_no import _first_tokens

    yes, no = (sorted(_first_tokens(tokenizer, word)) for word in ("yes", "no"))
    places = {row["row"]: row for row in store.sql("FROM examples JOIN chains USING (chain_id)").to_pylist()}
    for row in table.filter(pc.field("direction") == "probe").to_pylist():
        at = places[row["row"]]["token_index"]

        def push(_module, _inputs, output, strength=row["strength"], at=at):
            output[0, at] += (-(output[0, at] @ unit) if strength is None else strength * saved.spread) * unit

        ids = tokenizer(places[row["row"]]["prompt"])["input_ids"][: at + 1] + question["input_ids"]
        with model.model.layers[1].register_forward_hook(push):
            logits = model(torch.tensor([ids])).logits[0, -1]
        assert row["log_odds"] == pytest.approx(
            float(logits[no].logsumexp(0) - logits[yes].logsumexp(0)), abs=1e-4
        )

    frame = table.to_pandas()
    untouched = frame.query("direction == 'untouched'").log_odds.to_numpy()
    assert frame.query("direction == 'probe' and strength == 0").log_odds.tolist() == untouched.tolist()
    curve = analyses.steering(store, "steps")
    assert [dose.strength for dose in curve.doses] == [-2, 0, 3, None]
    assert (curve.doses[1].effect, curve.doses[1].ci_high) == (0, 0)
    at_three = frame.query("strength == 3").groupby("direction").log_odds.mean() - untouched.mean()
    dose = curve.doses[2]
    assert (dose.effect, dose.random_high) == pytest.approx((at_three["probe"], at_three.drop("probe").max()))
    assert dose.ci_low < dose.effect < dose.ci_high
    assert "projected out" in command("featurestore", "steering", "steps", "--store", store.location).stdout
    assert "Strength" in curve.plot().to_json()

    with pytest.raises(ConflictError, match="--replace"):
        ingest.steer(store=store, probe="steps", n=3)
    analyses.fit_probe(store, "top", train="final", layer=3, bootstrap=0)
    with pytest.raises(InputError, match="model's last"):
        ingest.steer(store=store, probe="top")


def test_the_last_layers_sublayers_cannot_be_steered_either(live, tmp_path):
    ingest.run("capitals", store=tmp_path, model=live[1], n=40, site="mlp")
    analyses.fit_probe(tmp_path, "p", train="capitals", layer=3, fpr=0.3, bootstrap=0)
    with pytest.raises(InputError, match="no later token"):
        ingest.steer(store=tmp_path, probe="p")


@pytest.mark.parametrize("architecture", ["llama", pytest.param("bloom", marks=pytest.mark.slow)])
def test_strength_zero_changes_no_bit_in_a_batch_of_unlike_rows(tmp_path, architecture):
    model = save_model(tmp_path / "model", architecture)
    ingest.run("cot_chains", store=tmp_path / "s", model=model, n=30, read="mean", dtype="bfloat16")
    analyses.fit_probe(tmp_path / "s", "p", train="cot_chains", layer=1, fpr=0.3, bootstrap=0)
    frame = ingest.steer(store=tmp_path / "s", probe="p", n=40, strengths=[-4], directions=0).to_pandas()
    untouched = frame.query("direction == 'untouched'").log_odds.tolist()
    assert frame.query("direction == 'probe' and strength == 0").log_odds.tolist() == untouched
    assert frame.query("strength == -4").log_odds.tolist() != untouched
