"""The audit, on planted data where the right verdict is known."""

import json

import numpy as np
import oracle
import pytest
from scipy.special import expit
from scipy.stats import norm, rankdata
from serving import served
from sklearn.linear_model import Ridge
from sklearn.metrics import brier_score_loss, roc_auc_score
from store_tools import command
from support import add

import analyses
import featurestore
from analyses.evaluation.audit import nested
from analyses.evaluation.shuffling import LabelShuffler
from analyses.operations import audit as operation

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def plant(path, signal, **meta):
    """Two layers of noise, with `signal` on the first axis of the last."""
    store, n = featurestore.open(path, create=True), len(meta["label"])
    states = np.random.default_rng(1).normal(size=(n, 2, 6))
    states[:, 1, 0] += signal
    add(store, "answers", states, **{"group_id": [f"q{row}" for row in range(n)], **meta})
    return store


def audit(store, **options):
    return analyses.study(store, "audit", train="answers", bootstrap=200, **options)


@pytest.fixture(autouse=True)
def few_fits(monkeypatch):
    """Only `informed`, which is made first, has all of the shuffles and penalties."""
    monkeypatch.setattr(operation, "_SHUFFLES", 1)
    monkeypatch.setattr(nested, "_CS", (0.01,))
    monkeypatch.setattr(nested, "_THINNED_CS", (0.01,))


@pytest.fixture
def two_splits(monkeypatch, one_thread):
    monkeypatch.setattr("analyses.evaluation.refit.SPLITS", 2)


def draws(n):
    rng = np.random.default_rng(0)
    return rng, rng.integers(0, 2, n)


@pytest.fixture(scope="module")
def informed(tmp_path_factory):
    """A probe that knows more than the confidence, in uneven groups, with some rows unlabelled."""
    rng, labels = draws(300)
    meta = {"logprob": rng.normal(-4, 1, 300) - labels, "group_id": rng.integers(0, 150, 300)}
    known = [None if row % 30 == 0 else int(label) for row, label in enumerate(labels)]
    store = plant(tmp_path_factory.mktemp("informed"), 2.5 * labels, label=known, **meta)
    return store, audit(store)


@pytest.mark.slow
def test_beyond_baselines_names_what_was_missing(informed):
    found = informed[1].to_dict()
    assert (found["verdict"], found["missing_baselines"]) == ("beyond_baselines", ["text", "length"])
    assert list(found["detectors"]) == ["probe", "text", "confidence"]
    assert found["detectors"]["text"] == {"auc": None, "ci_low": None, "ci_high": None}
    assert "text, length" in informed[1].verdict
    assert found["unlabelled"] == {"unknown": 10}
    (chance,) = found["tables"]["shuffled_labels"]
    assert (chance["auc"], chance["p_value"]) == (pytest.approx(0.5, abs=0.04), 1 / 21)
    assert [own["share"] for own in found["tables"]["learning_curve"]] == [0.25, 0.5, 0.75, 1]


@pytest.mark.slow
def test_the_numbers_are_scikit_learns(informed):
    store, report = informed
    sides = [oracle.Side(store, "answers", layer, where="label IS NOT NULL") for layer in (0, 1)]
    labels, folds = sides[0].labels, sides[0].folds(analyses.auc(store, layer=0, train="answers").folds)
    logprobs = np.array([json.loads(extra)["logprob"] for extra in sides[0].meta["extra"].to_pylist()])
    doubt = norm.ppf(rankdata(-logprobs) / (len(labels) + 1))
    probe, without, together, chances = np.empty((4, len(labels)))
    choices = []

    def inner(states, model, fold):
        scores, aucs = np.zeros(len(labels)), []
        for held in set(folds) - {fold}:
            train, test = ~np.isin(folds, [fold, held]), folds == held
            fitted = oracle.fitted(states[train], labels[train], 0, model)
            scores[test] = getattr(fitted, "decision_function", fitted.predict)(states[test])
            aucs.append(roc_auc_score(labels[test], scores[test]))
        return round(np.mean(aucs), 12), scores

    for fold in range(5):
        train, test = folds != fold, folds == fold
        layer = max((0, 1), key=lambda layer: inner(sides[layer].states, Ridge(alpha=6), fold)[0])
        states = sides[layer].states
        C = max((1e-3, 1e-2, 0.1, 1), key=lambda C: inner(states, oracle.logistic(C), fold)[0])
        choices.append({"fold": fold, "layer": layer, "C": C})
        scores = inner(states, oracle.logistic(C), fold)[1]
        model = oracle.fitted(states[train], labels[train], 0, oracle.logistic(C))
        scores[test] = model.decision_function(states[test])
        probe[test] = scores[test] / scores[train].std()
        for out, columns in ((without, [doubt]), (together, [doubt, scores]), (chances, [scores])):
            both, classifier = np.column_stack(columns), oracle.logistic(balanced=out is not chances)
            out[test] = oracle.fitted(both[train], labels[train], 0, classifier).decision_function(both[test])

    found = report.to_dict()
    assert found["tables"]["choices"] == choices
    assert found["detectors"]["probe"]["auc"] == pytest.approx(
        oracle.within_folds(labels, probe, folds), abs=2e-4
    )
    assert found["detectors"]["confidence"]["auc"] == pytest.approx(
        oracle.within_folds(labels, -logprobs, folds)
    )
    gain = oracle.within_folds(labels, together, folds) - oracle.within_folds(labels, without, folds)
    assert found["gain"]["value"] == pytest.approx(gain, abs=2e-4)
    assert f"Brier score is {brier_score_loss(labels, expit(chances)):.3f}" in repr(report)
    lowest = sides[0].meta["row"].to_numpy()[labels == 1][np.argsort(probe[labels == 1])[:5]]
    assert [own["row"] for own in found["tables"]["worst_examples"][:5]] == lowest.tolist()
    top = found["tables"]["calibration"][-1]
    assert top["predicted"] == pytest.approx(np.sort(expit(chances))[-top["n"] :].mean(), abs=1e-4)


@pytest.mark.slow
def test_explained_where_the_states_only_repeat_the_confidence(tmp_path):
    rng, labels = draws(500)
    doubt = rng.normal(size=500) + 1.5 * labels
    found = audit(plant(tmp_path, 3 * doubt, label=labels, logprob=-5 - doubt)).to_dict()
    assert found["verdict"] == "explained_by_baselines"
    assert found["detectors"]["probe"]["ci_low"] > 0.7


@pytest.mark.slow
def test_explained_where_the_states_only_know_the_kind_of_question(tmp_path):
    rng = np.random.default_rng(0)
    kinds = rng.integers(0, 4, 900)
    labels = (rng.random(900) < np.array([0.03, 0.03, 0.97, 0.97])[kinds]).astype(int)
    names = np.array(["sums", "maps", "dates", "laws"])[kinds]
    store = plant(tmp_path, 0, label=labels)
    states = rng.normal(size=(900, 8)) + 6 * np.eye(8)[kinds]
    meta = {"label": labels, "group_id": range(900), "kind": names}
    texts = [f"question {row:03} on {name}" for row, name in enumerate(names)]
    add(store, "answers", states, settings={"replace": True}, text=texts, **meta)
    found = audit(store, by="kind").to_dict()
    assert found["detectors"]["text"]["auc"] > 0.94 < found["detectors"]["probe"]["auc"]
    assert found["gain"]["ci_low"] <= 0
    assert (found["verdict"], found["missing_baselines"]) == ("explained_by_baselines", ["confidence"])
    within, apart = found["tables"]["kinds_overall"]
    assert within["ci_low"] < 0.5 < within["ci_high"]
    assert apart["auc"] < 0.6


@pytest.mark.parametrize("kind", ["row % 3", "row // 2 % 3"])
@pytest.mark.slow
def test_a_signal_that_all_kinds_share_survives_holding_them_out(tmp_path, kind):
    """The first kinds cut across the groups, and the second hold them whole."""
    _, labels = draws(240)
    store = plant(tmp_path, 3.0 * labels, label=labels, group_id=np.arange(240) // 2)
    tables = audit(store, by=kind, layers=[1]).to_dict()["tables"]
    assert sorted(own["kind"] for own in tables["kinds"]) == ["0", "1", "2"]
    assert all(own["auc"] > 0.93 < own["auc_held_out"] for own in tables["kinds"])
    assert min(row["auc"] for row in tables["kinds"]) <= tables["kinds_overall"][0]["auc"]
    assert tables["kinds_overall"][0]["auc"] <= max(row["auc"] for row in tables["kinds"])


@pytest.mark.slow
def test_no_signal_in_plenty_of_noise(tmp_path):
    found = audit(plant(tmp_path, 0, label=draws(2000)[1]), layers=[0]).to_dict()
    assert found["verdict"] == "no_signal"


@pytest.mark.slow
def test_reversed_where_each_state_recurs_with_the_opposite_label(tmp_path):
    store, states = featurestore.open(tmp_path, create=True), np.random.default_rng(0).normal(size=(60, 100))
    add(store, "answers", np.vstack([states, 1.01 * states]), label=np.arange(120) // 60, group_id=range(120))
    assert audit(store).to_dict()["verdict"] == "reversed"


@pytest.mark.slow
def test_inconclusive_with_few_rows_and_with_too_few_to_refit(tmp_path):
    labels = np.arange(50) % 2
    found = audit(plant(tmp_path / "a", 0.3 * labels, label=labels)).to_dict()
    assert found["verdict"] == "inconclusive"
    assert found["detectors"]["probe"]["ci_low"] < 0.5 < 0.6 < found["detectors"]["probe"]["ci_high"]
    labels = (np.arange(50) < 5).astype(int)
    report = audit(plant(tmp_path / "b", 9 * labels, label=labels), out=tmp_path / "out")
    assert report.to_dict()["verdict"] == "inconclusive"
    assert "too_few_to_refit" in report.warning_codes


@pytest.mark.slow
def test_the_shell_writes_a_page_that_opens_with_the_verdict_and_keeps_text_as_text(tmp_path):
    _, labels = draws(80)
    texts = [f"=1+{row} <script>alert(1)</script>" for row in range(80)]
    meta = {"text": texts, "response_text": texts, "reference": texts, "<b>kind": ["<i>", "=x"] * 40}
    store, out = plant(tmp_path / "store", 4.0 * labels, label=labels, **meta), tmp_path / "out"
    flags = ["--train", "answers", "--by", "<b>kind", "--out", out, "--store", store.location]
    done = command("featurestore", "study", "audit", *flags)
    assert done.stdout.splitlines()[1].startswith("Verdict: beyond baselines")
    page = (out / "report.html").read_text(encoding="utf-8")
    assert page.index("Verdict: beyond baselines") < page.index("<h2>")
    assert "&lt;script&gt;" in page
    assert not any(tag in page for tag in ("<script", "<b>", "<i>"))
    assert not any('"=' in path.read_text(encoding="utf-8") for path in (out / "tables").iterdir())
    written = json.loads((out / "results.json").read_text(encoding="utf-8"))
    assert written["missing_baselines"] == ["confidence"]
    assert {name: list(own) for name, own in written["detectors"].items()} == {
        name: ["auc", "ci_low", "ci_high"] for name in ("probe", "text")
    }


@pytest.mark.parametrize("pool", ["none", "mean"])
@pytest.mark.slow
def test_unlabelled_rows_are_counted_by_reason_and_open_the_verdict_above_a_fifth(tmp_path, pool):
    """An empty response has only its prompt's row."""
    notes = [None] * 60 + ["cut_off"] * 12 + ["undecided"] * 3 + ["empty"] * 5
    rows = [
        {
            "chain_id": f"c{chain}",
            "position": position,
            "grade_note": note,
            "label": None if note else chain % 2,
        }
        for chain, note in enumerate(notes)
        for position in ("prompt", "response")
        if (note, position) != ("empty", "response")
    ]
    meta = {name: [row[name] for row in rows] for name in rows[0]}
    store = plant(tmp_path, 0, **meta, group_id=meta["chain_id"])
    asked = {"train": "answers:response", "layers": [0], "bootstrap": 100, "pool": pool}
    result = analyses.audit(store, **asked)
    assert result.unlabelled == {"cut_off": 12, "empty": 5, "undecided": 3}
    assert (result.n_unlabelled, result.unlabelled_share) == (20, 0.25)
    for text in (str(result), result.to_dict()["summary"]):
        assert "25.0% of the rows had no label" in text.split(". ")[0]
    fewer = analyses.audit(store, train_where="grade_note IS NULL OR chain_id IN ('c60', 'c79')", **asked)
    assert fewer.unlabelled == {"cut_off": 1, "empty": 1}
    assert "no label" not in fewer.summary.split(". ")[0]
    assert "3.2% of the rows had no label" in fewer.summary


def test_the_command_prints_the_verdict_with_or_without_a_report(tmp_path, two_splits):
    """The dataset has only the field that earlier releases wrote."""
    labels = [None] * 5 + [0, 1] * 20
    store = plant(tmp_path / "store", 0, label=labels, cut_off=[True] * 2 + [False] * 43)
    flags = ["audit", "--train", "answers", "--layers", "0", "--store", store.location]
    printed = command("featurestore", *flags).stdout
    assert printed.startswith("Verdict: ")
    written = json.loads(command("featurestore", *flags, "--json", "--out", tmp_path / "out").stdout)
    assert written["unlabelled"] == {"unknown": 3, "cut_off": 2}
    assert printed.startswith(written["summary"])
    assert written["summary"] in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_a_server_gives_the_same_audit(informed):
    with served(informed[0]) as client:
        there, here = (audit(store, layers=[1]) for store in (featurestore.open(client.url), informed[0]))
    assert (there.verdict, there.to_dict()["tables"]) == (here.verdict, here.to_dict()["tables"])


def test_a_shuffle_chooses_its_own_layer(tmp_path, monkeypatch, two_splits):
    """The shuffled labels show in the first layer, and the true ones in the second."""
    rng, labels = draws(100)
    other, states = rng.permutation(labels), rng.normal(size=(100, 2, 3))
    states[:, :, 0] += 4 * np.column_stack([other, labels])
    add(
        store := featurestore.open(tmp_path, create=True),
        "answers",
        states,
        label=labels,
        group_id=range(100),
    )
    monkeypatch.setattr(LabelShuffler, "draw", lambda *_: other)
    tables = audit(store).to_dict()["tables"]
    assert {own["layer"] for own in tables["choices"]} == {1}
    assert tables["shuffled_labels"][0]["auc"] > 0.97


@pytest.mark.slow
def test_large_data_thins_the_candidates_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(nested, "_FLOPS", 1)
    store, states = featurestore.open(tmp_path, create=True), np.random.default_rng(0).normal(size=(40, 9, 3))
    add(store, "answers", states, label=np.arange(40) % 2, group_id=range(40))
    assert "thinned to layers 0,2,4,6,8, and C among 0.01" in repr(audit(store))


def test_bad_queries_name_the_cause(tmp_path):
    store = plant(tmp_path, 0, label=draws(40)[1])
    for options, words in (
        ({}, "--train"),
        ({"train": "answers", "by": "dataset"}, "one value"),
        ({"train": "answers", "by": "topic"}, "topic"),
        ({"train": "answers", "stride": 2}, "does not take --stride"),
    ):
        with pytest.raises(featurestore.InputError, match=words):
            analyses.study(store, "audit", **options)
    with pytest.raises(featurestore.InputError, match="does not take --by"):
        analyses.study(store, "cross-position", by="kind")
    with pytest.raises(featurestore.InputError, match="does not take --probe"):
        analyses.study(store, "cross-format", probe="ridge")
