"""Saved probes: fitting, files, scoring new text, and steering."""

import json

import numpy as np
import oracle
import pyarrow.compute as pc
import pytest
import torch
from oracle import Side
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from store_tools import command
from support import add, planted_store, shell
from tiny_models import load, save_model

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError, NotFoundError, SavedProbe

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def store(tmp_path):
    return planted_store(tmp_path / "store")


def test_a_saved_probe_is_the_pipeline_folded_into_one_direction(store):
    saved = analyses.fit_probe(store, "p", train="intermediate", layer=3, pca=20, fpr=0.1)
    train, test = Side(store, "intermediate", 3), Side(store, "facts", 3)
    expected = oracle.fitted(train.states, train.labels, 20).decision_function(test.states)
    assert test.states @ store.probes["p"].direction + saved.bias == pytest.approx(expected, abs=1e-3)
    assert saved.spread == pytest.approx(
        (train.states @ saved.direction).std() / np.linalg.norm(saved.direction)
    )

    folded = analyses.auc(store, train="intermediate", layer=3, pca=20)
    scores = folded.scores["score"].to_numpy()
    assert saved.metrics["auc"]["value"] == folded.auc
    negatives = scores[train.labels == 0]
    assert (negatives > saved.threshold).sum() == int(0.1 * len(negatives))
    platt = LogisticRegression(C=1e9, tol=1e-10).fit(scores[:, None], train.labels)
    assert saved.probability(scores) == pytest.approx(platt.predict_proba(scores[:, None])[:, 1], abs=1e-3)

    applied = analyses.apply_probe(store, "p", test="facts")
    assert applied.scores["score"].to_numpy() == pytest.approx(expected, abs=1e-3)
    assert applied.metrics["auc"].value == pytest.approx(roc_auc_score(test.labels, expected), abs=0.002)
    assert applied.metrics["fpr_at_threshold"].value == (expected[test.labels == 0] > saved.threshold).mean()


def test_a_threshold_by_chain(store):
    saved = analyses.fit_probe(store, "p", train="intermediate", layer=3, fpr=0.2, per="chain")
    chains = analyses.auc(store, train="intermediate", layer=3, aggregate="max").scores.to_pandas()
    clean = chains.score[chains.label == 0]
    assert (clean > saved.threshold).sum() == int(0.2 * len(clean)) > 0
    assert any("lie above the threshold" in warning for warning in saved.warnings)


def test_a_probe_with_no_signal_says_so_and_its_probability_never_falls(store):
    probes = [analyses.fit_probe(store, f"p{seed}", train="final", layer=1, seed=seed) for seed in range(4)]
    assert all("not above chance" in saved.warnings[-1] for saved in probes)
    worse = [saved for saved in probes if saved.metrics["auc"]["value"] < 0.48]
    base_rate = Side(store, "final", 1).labels.mean()
    assert worse[0].probability(np.array([-3.0, 3.0])) == pytest.approx(base_rate)


def test_seen_rows_stay_out_of_the_metrics_and_other_models_are_refused(store):
    analyses.fit_probe(store, "p", train="intermediate", train_where="even", layer=2)
    applied = analyses.apply_probe(store, "p", test="final")
    unseen = applied.scores.to_pandas().query("not seen")
    assert (applied.n_scored, applied.n_seen, set(unseen.chain_id.astype(int) % 2)) == (120, 60, {1})
    assert applied.metrics["auc"].value == pytest.approx(roc_auc_score(unseen.label, unseen.score))
    add(store, "elsewhere", np.ones((4, 5, 48)), model="other", label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="means nothing on other"):
        analyses.apply_probe(store, "p", test="elsewhere", model="other")
    add(store, "truths", np.ones((4, 5, 48)), label_means="true", label=[0, 1, 0, 1])
    with pytest.raises(InputError, match="--flip truths"):
        analyses.apply_probe(store, "p", test="truths")


def test_a_probe_is_applied_with_its_own_target_and_groups_and_remembers_its_rows(store):
    asked = {"layer": 2, "target": "label = 0", "group_by": "chain_id::INT % 40", "train_where": "row < 100"}
    analyses.fit_probe(store, "p", train="chains:intermediate", **asked)
    applied = analyses.apply_probe(store, "p", test="final")
    assert applied.n_seen == 60  # 20 chains, and two more in each one's group
    assert applied.scores["label"].to_pylist() == (1 - Side(store, "final", 2).labels).tolist()
    assert applied.metrics["auc"].value > 0.8

    analyses.fit_probe(store, "q", train="chains:intermediate", layer=2, target="even")
    assert analyses.apply_probe(store, "q", test="facts").metrics == {}
    rows = store.select("chains")
    store.add("copy", rows.array(), rows.meta, model="toy")
    store.remove("chains")
    assert analyses.apply_probe(store, "q", test="copy").n_seen == 600


def test_probes_from_the_shell(store, tmp_path):
    def probe(*words, run=command, **settings):
        return run("featurestore", "probe", *words, "--store", store.location, **settings)

    fitted = json.loads(probe("fit", "a", "--train", "final", "--layer", 2, "--json", run=shell).stdout)
    assert fitted == store.probes["a"].summary()
    assert "exists" in probe("fit", "a", "--train", "facts", "--layer", 2, ok=False).stderr
    other = analyses.fit_probe(store, "b", train="answer", layer=2, probe="mass-mean")
    for suffix in ("json", "safetensors"):
        probe("export", "a", "--out", tmp_path / f"a.{suffix}")
        probe("import", tmp_path / f"a.{suffix}", "--name", suffix)
        assert store.probes[suffix].direction.tolist() == store.probes["a"].direction.tolist()
        assert store.probes[suffix].summary() == {**fitted, "name": suffix}
    one = store.probes["a"].direction
    cosine = one @ other.direction / np.linalg.norm(one) / np.linalg.norm(other.direction)
    assert json.loads(probe("cosine", "--json").stdout)["a"]["b"] == pytest.approx(cosine)
    probe("rm", "json")
    assert [line.split()[0] for line in probe("ls").stdout.splitlines()[1:]] == ["a", "b", "safetensors"]
    assert "threshold" in probe("show", "b").stdout
    assert "tpr_at_threshold" in probe("apply", "a", "--test", "facts", "--plot", tmp_path / "f.png").stdout
    (tmp_path / "bad.safetensors").write_bytes(b"not one")
    with pytest.raises(InputError, match="is not a file from"):
        SavedProbe.load(tmp_path / "bad.safetensors")
    with pytest.raises(ConflictError):
        store.probes.add(other)


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    model = save_model(folder / "model")
    ingest.run("cot_chains", store=folder / "store", model=model, n=30)
    store = featurestore.open(folder / "store")
    analyses.fit_probe(store, "steps", train="intermediate", layer=2, fpr=0.3)
    return store, model


@pytest.mark.parametrize("settings", [{}, {"chat": True}, {"read": "mean", "site": "mlp"}])
@pytest.mark.parametrize("dataset", ["capitals", "steps"])
def test_scores_equal_those_of_the_same_text_ingested(live, tmp_path, dataset, settings):
    data = [
        {"question": f"Task {i}", "steps": [f"{i} + 1", f"So {i}."], "mistake_index": [1, None][i % 2]}
        for i in range(20)
    ]
    ingest.run(
        data if dataset == "steps" else dataset, name="d", store=tmp_path, model=live[1], n=20, **settings
    )
    store = featurestore.open(tmp_path)
    analyses.fit_probe(store, "p", train="d", layer=2)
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
    assert "do not hold" in " ".join(tokens.warnings)
    assert "such as '.'" in monitor.score_text("83 + 2 = 93.").warnings[-1]

    (tmp_path / "trace.txt").write_text(text)
    done = shell(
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
    with pytest.raises(InputError, match="Leave model out"):
        ingest.Monitor("steps", store=store, model=monitor.model, tokenizer=monitor.tokenizer)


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
    from ingest.forward.steered import _first_tokens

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
    assert "projected out" in shell("featurestore", "steering", "steps", "--store", store.location).stdout
    assert "Strength" in curve.plot().to_json()

    with pytest.raises(ConflictError, match="--replace"):
        ingest.steer(store=store, probe="steps", n=3)
    analyses.fit_probe(store, "top", train="final", layer=3)
    with pytest.raises(InputError, match="model's last"):
        ingest.steer(store=store, probe="top")
