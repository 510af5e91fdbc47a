"""The audit across datasets, on planted states."""

import json

import numpy as np
import oracle
import pytest
from serving import served
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from store_tools import command
from support import add

import analyses
import featurestore
from analyses.evaluation.audit.held_values import TransferSplitter
from analyses.results import Estimate
from analyses.results.transfers import status_of
from benchmarks import transfers as worlds

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
WIDTH = 6


@pytest.fixture(autouse=True)
def few_fits(monkeypatch, one_thread):
    monkeypatch.setattr("analyses.evaluation.refit.SPLITS", 2)
    monkeypatch.setattr("analyses.evaluation.audit.nested._CS", (0.01, 1.0))


def plant(store, name, shifts, n=160, seed=None, labels=None, **meta):
    """`shifts` has, for each layer, the axis that label 1 moves and how far."""
    rng = np.random.default_rng([*name.encode(), seed or 0])
    labels = rng.integers(0, 2, n) if labels is None else labels
    states = rng.normal(size=(n, len(shifts), WIDTH))
    for layer, (axis, size) in enumerate(shifts):
        states[:, layer, axis] += size * labels
    add(store, name, states, **{"label": labels, "group_id": [f"{name}{row}" for row in range(n)], **meta})


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """At layer 0, each of a, b and c holds the label clearly, on its own axis. At layer 1 they share a fainter one."""
    store = featurestore.open(tmp_path_factory.mktemp("transfers"), create=True)
    for axis, name in enumerate("abc"):
        plant(store, name, [(axis, 8), (5, 1.5)], hint=np.arange(160.0) % 7)
    plant(store, "back", [(0, -3), (5, -1.5)], hint=np.arange(160.0) % 7)
    plant(store, "traffic", [(0, 0), (0, 0)], label=[None] * 160)
    return store


def audit(store, **options):
    return analyses.audit(store, bootstrap=200, **options)


def rows_of(result):
    return {row["test"]: row for row in result.transfers.to_pylist()}


def test_a_row_has_scikit_learns_auc_ceiling_rates_and_baseline(store):
    options = {"train": "a", "test": ["b", "back"], "control": "traffic", "fpr": 5 / 161, "baseline": "hint"}
    result = audit(store, probe="lda", layers="1", **options)

    def fitted(states, labels):
        return oracle.fitted(
            states, labels, classifier=LinearDiscriminantAnalysis("lsqr", "auto", [0.5, 0.5])
        )

    train, traffic = oracle.Side(store, "a", 1), oracle.Side(store, "traffic", 1)
    model, hints = fitted(train.states, train.labels), np.arange(160) % 7
    threshold = np.sort(model.decision_function(traffic.states))[-5]
    for name, row in rows_of(result).items():
        test = oracle.Side(store, name, 1)
        scores = model.decision_function(test.states)
        assert row["auc"] == pytest.approx(roc_auc_score(test.labels, scores), abs=1e-3)
        assert [row["fpr"], row["tpr"]] == [(scores[test.labels == y] > threshold).mean() for y in (0, 1)]
        folds = analyses.auc(store, train=name, layer=1, bootstrap=0).folds
        itself = oracle.within_folds(
            test.labels, oracle.cross_fit(test, test, folds, fitted), test.folds(folds)
        )
        assert [row["ceiling"], row["gap"]] == pytest.approx([itself, itself - row["auc"]], abs=1e-3)
        sign = np.sign(roc_auc_score(train.labels, hints) - 0.5)
        assert row["baseline_auc"] == pytest.approx(roc_auc_score(test.labels, sign * hints))
    assert result.summary.startswith("The probe holds on ") and "reverses on back." in result.summary


def test_negatives_that_set_the_threshold_are_left_out_of_the_fpr(store):
    options = {"train": "a", "test": "b", "control": "b", "layers": "1", "probe": "mass-mean"}
    result = audit(store, control_where="row < 80", save="half", **options)
    probe, row, test = store.probes["half"], rows_of(result)["b"], oracle.Side(store, "b", 1)
    is_flagged, is_new = probe.score(test.states) > probe.threshold, np.arange(160) >= 80
    assert row["fpr"] == is_flagged[is_new & (test.labels == 0)].mean()
    assert row["tpr"] == is_flagged[test.labels == 1].mean()
    assert row["n_in_control"] == (test.labels[:80] == 0).sum()
    assert f"of the {(test.labels[80:] == 0).sum()} negatives of b" in result.summary
    assert "control_overlaps" in result.warning_codes
    assert rows_of(audit(store, **options))["b"]["fpr"] is None


def test_the_summary_tells_what_a_status_hides(store):
    result = audit(store, train="a", test="b", layers="1", probe="mass-mean")
    row = rows_of(result)["b"] | {"status": "holds", "n_positive": 50}

    def summary(*changes):
        rows = [row | change for change in changes]
        return type(result)(**result.model_dump(exclude={"summary"}) | {"transfers": rows}).summary

    assert "as few as 4.0% of the 50 positives of deaf" in summary({}, {"test": "deaf", "tpr": 0.04})
    assert "nothing to find" in summary({"status": "absent", "ci_low": 0.45})
    assert "nothing to find" not in summary({"status": "absent", "ci_low": 0.54})


def test_unlabelled_rows_and_values_are_named(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    plant(store, "a", [(0, 3)], n=80)
    plant(store, "half", [(0, 0)], label=[0, 1, None, None] * 40)
    plant(store, "bare", [(0, 0)], label=[None] * 160)
    result = audit(store, train="a,half,bare", hold_out="dataset", probe="mass-mean")
    assert result.transfers["n_unlabelled"].to_pylist() == [0, 80]
    assert "80 of 160 in half" in result.summary
    assert any("no labels" in text and "bare" in text for text in result.warnings)


def test_a_text_that_gives_the_label_away_is_named(tmp_path):
    store, labels = featurestore.open(tmp_path, create=True), np.arange(80) % 2
    for name, words in (("a", ("calm", "dire")), ("same", ("calm", "dire")), ("swapped", ("dire", "calm"))):
        texts = [f"{words[label]} case {name} {100 + row // 2}" for row, label in enumerate(labels)]
        plant(store, name, [(0, 6)], n=80, labels=labels, text=texts)
    result = audit(store, train="a", test=["same", "swapped"], probe="mass-mean")
    assert result.baselines == {"same": {"text": 1, "length": 0.5}, "swapped": {"text": 0, "length": 0.5}}
    assert result.transfers["baseline"].to_pylist() == ["text", "length"]
    assert "A baseline reaches its interval on same." in result.summary


def test_holding_out_chooses_the_layer_that_transfers(store):
    result = audit(store, train="a,b,c", hold_out="dataset", control="traffic", probe="logistic")
    assert {name: row["layer"] for name, row in rows_of(result).items()} == {"a": 1, "b": 1, "c": 1}
    assert result.chosen.layer == 1
    assert (
        audit(store, train="a,b", test="c", probe="mass-mean").chosen.layer == 0
    )  # by folds of its own rows
    for choice, others in zip(result.choices, ("b,c", "a,c", "a,b"), strict=True):
        train, test = oracle.Side(store, others, 1), oracle.Side(store, choice["test"], 1)
        model = oracle.fitted(train.states, train.labels, classifier=oracle.logistic(choice["C"]))
        row = rows_of(result)[choice["test"]]
        assert row["auc"] == pytest.approx(
            roc_auc_score(test.labels, model.decision_function(test.states)), abs=1e-3
        )
        assert (row["ceiling"] > 0.99, row["status"]) == (True, "degrades")  # the ceiling has its own layer


@pytest.mark.slow
def test_a_held_out_value_moves_nothing_of_its_own_probe(tmp_path):
    def choice_for_c(folder, shifts):
        store = featurestore.open(tmp_path / folder, create=True)
        for name in "ab":
            plant(store, name, [(0, 1), (1, 1)], n=80)
        plant(store, "c", shifts, n=80)
        return audit(store, train="a,b,c", hold_out="dataset").choices[2]

    assert choice_for_c("one", [(0, 9), (1, -9)]) == pytest.approx(choice_for_c("other", [(0, -9), (1, 9)]))


@pytest.mark.parametrize(
    "how", [{"train": "english", "test": "german"}, {"train": "english,german", "hold_out": "dataset"}]
)
@pytest.mark.parametrize(("n_shared", "protocol"), [(100, "cross-fit"), (10, "held-out")])
def test_a_translation_does_not_leak(tmp_path, how, n_shared, protocol):
    """The labels are random, and the states so wide that a probe learns each row by heart."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    states, labels = rng.normal(size=(200, 128)), np.arange(200) % 2
    for name, start in (("english", 0), ("german", 100 - n_shared)):
        rows = np.arange(start, start + 100)
        add(store, name, states[rows] + 0.01 * rng.normal(size=(100, 128)), label=labels[rows], group_id=rows)
    for row in rows_of(audit(store, probe="mass-mean", **how)).values():
        assert (row["protocol"], row["n_dropped"]) == (protocol, n_shared % 100)
        assert row["auc"] < 0.65 and row["status"] != "holds"


@pytest.mark.slow
def test_no_inner_fold_shares_a_group_or_value_with_its_fit(tmp_path, monkeypatch):
    store, real, checked = featurestore.open(tmp_path, create=True), TransferSplitter.inner_pair, []
    for name in "abc":
        plant(store, name, [(0, 2)], n=60, group_id=range(60))

    def inner_pair(splitter, outer):
        inner, examples = real(splitter, outer), splitter.examples
        for fold, fit in inner.fits.items() if outer.train is splitter.train else ():
            scored = inner.rows[inner.folds == fold]
            assert set(scored) | set(fit.rows) <= set(outer.rows)
            checked.extend(
                set(of[scored]) & set(of[fit.rows]) for of in (examples.groups, examples.dataset_index)
            )
        return inner

    monkeypatch.setattr(TransferSplitter, "inner_pair", inner_pair)
    audit(store, train="a,b,c", hold_out="dataset", probe="mass-mean")
    assert checked and not any(checked)


@pytest.mark.parametrize("options", [{}, {"control": "traffic", "fpr": 0.02}])
def test_the_saved_probe_is_the_one_that_was_audited(store, options):
    result = audit(store, train="a,b", test="c", hold_out="dataset", save="kept", replace=True, **options)
    probe, row, test = (
        store.probes["kept"],
        rows_of(result)["c"],
        oracle.Side(store, "c", result.chosen.layer),
    )
    scores = probe.score(test.states)
    assert (probe.layer, probe.threshold) == (result.chosen.layer, pytest.approx(result.chosen.threshold))
    assert row["auc"] == pytest.approx(roc_auc_score(test.labels, scores))
    assert [row["fpr"], row["tpr"]] == [(scores[test.labels == y] > probe.threshold).mean() for y in (0, 1)]
    assert probe.audit == result.transfers.to_pylist()
    with pytest.raises(featurestore.ConflictError, match="kept"):
        audit(store, train="a", test="c", save="kept")


@pytest.mark.slow
def test_a_verdict_can_save_its_probe_too(store):
    result = audit(store, train="a", control="traffic", fpr=0.1, save="plain")
    probe = store.probes["plain"]
    assert (result.verdict, probe.layer, probe.fpr) == ("beyond_baselines", 0, 0.1)
    assert (probe.score(oracle.Side(store, "traffic", 0).states) > probe.threshold).sum() == 16


@pytest.mark.slow
@pytest.mark.parametrize(
    "way", [{"pool": "mean"}, {"aggregate": "max"}, {"probe": "softmax"}, {"probe": "mlp"}]
)
def test_whole_chains_and_networks_are_audited_and_saved(tmp_path, way):
    store, chains = featurestore.open(tmp_path, create=True), np.arange(180) // 3
    for name in "ab":
        groups = [f"{name}{chain}" for chain in chains]
        plant(store, name, [(0, 1.5)], n=180, labels=chains % 2, chain_id=chains, group_id=groups)
    row = rows_of(audit(store, train="a", test="b", fpr=0.2, save="p", **way))["b"]
    applied = analyses.apply_probe(store, "p", test="b")
    assert row["n_test"] == (180 if way == {"probe": "mlp"} else 60)
    assert row["auc"] == pytest.approx(applied.metrics["auc"].value)
    assert row["tpr"] * row["n_positive"] + row["fpr"] * (row["n_test"] - row["n_positive"]) == pytest.approx(
        applied.n_flagged
    )


@pytest.mark.slow
def test_a_test_with_one_label_or_few_rows_gets_what_it_can(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    plant(store, "a", [(0, 6)])
    plant(store, "attacks", [(0, 9)], n=20, labels=np.ones(20, int))
    plant(store, "few", [(0, 9)], n=4, labels=np.arange(4) % 2)
    result = audit(store, train="a", test=["attacks", "few"], probe="mass-mean")
    shown = [[row[name] for name in ("status", "auc", "ceiling", "tpr")] for row in rows_of(result).values()]
    assert shown == [["inconclusive", None, None, 1], ["inconclusive", 1, None, 1]]
    assert "metric_left_out" in result.warning_codes and "attacks" in json.dumps(result.plot().to_dict())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"hold_out": "dataset"}, "2 to 100 values"),
        ({"hold_out": "label"}, "one class"),
        ({"test": "traffic"}, "no labelled rows"),
        ({"test": "b", "by": "hint"}, "by"),
        ({"control": "traffic"}, "test, hold_out or save"),
        ({"probe": "cv"}, "test or hold_out"),
        ({"hold_out": "hint", "test_where": "row < 9"}, "test_where"),
        ({"test": "b", "control": "traffic", "fpr": 0.001}, "999"),
        ({"test": "b", "replace": True}, "save"),
    ],
)
def test_what_cannot_be_audited_is_refused(store, options, cause):
    with pytest.raises(featurestore.InputError, match=cause):
        audit(store, train="a", **options)


@pytest.mark.parametrize(
    ("auc", "ceiling", "gap", "status"),
    [
        ((0.3, 0.49), (0.45, 0.55), (0.01, 0.2), "reversed"),
        ((0.51, 0.6), (0.45, 0.59), (-0.1, 0.05), "absent"),
        ((0.8, 0.9), (0.85, 0.95), (0.01, 0.09), "holds"),
        ((0.8, 0.9), (0.85, 0.95), (0.01, 0.11), "degrades"),
        ((0.8, 0.9), (0.85, 0.95), (-0.01, 0.11), "inconclusive"),
        ((0.45, 0.6), (0.85, 0.95), (0.2, 0.5), "fails"),
        ((0.45, 0.6), (0.45, 0.61), (-0.1, 0.09), "inconclusive"),
        ((None, None), (0.85, 0.95), (0.2, 0.5), "inconclusive"),
    ],
)
def test_the_status_is_the_first_that_matches(auc, ceiling, gap, status):
    assert (
        status_of(*(Estimate(value=0.5, ci_low=low, ci_high=high) for low, high in (auc, ceiling, gap)))
        == status
    )


@pytest.mark.slow
def test_planted_worlds_get_their_statuses(tmp_path, monkeypatch):
    monkeypatch.undo()
    assert worlds.statuses(tmp_path, 0) == {name: status for name, (_, status) in worlds.WORLDS.items()}


@pytest.mark.slow
def test_no_signal_seldom_holds(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    plant(store, "a", [(0, 2), (1, 1)])
    plant(store, "noise", [(0, 0), (0, 0)], n=6000, part=np.arange(6000) % 60)
    statuses = [
        audit(
            store, train="a", test="noise", test_where=f"part = {part}", probe="mass-mean", seed=part
        ).transfers
        for part in range(60)
    ]
    assert sum(table["status"][0].as_py() == "holds" for table in statuses) <= 3


@pytest.mark.slow
def test_the_shell_http_the_report_and_the_history_agree(store, tmp_path):
    options = {"train": "a", "test": ["b", "back"], "probe": "logistic", "control": "traffic"}
    local = audit(store, **options)
    flags = ["--train", "a", "--test", "b", "--test", "back", "--probe", "logistic", "--control", "traffic"]
    flags += ["--bootstrap", 200, "--store", store.location]
    printed = command("featurestore", "audit", *flags, "--out", tmp_path, "--save", "shell", "--json").stdout
    assert json.loads(printed)["transfers"] == local.transfers.to_pylist() == store.probes["shell"].audit
    assert local.summary in (tmp_path / "report.html").read_text(encoding="utf-8")
    assert command("featurestore", "audit", *flags).stdout.startswith(local.opening)
    past = store.history(operation="audit", test="back").to_pylist()[0]
    assert analyses.replay(store, past["id"]).matches
    assert analyses.replay(store, tmp_path / "figures" / "transfers.png").n_numbers > 30
    altered = local.to_record()
    altered["transfers"][0]["ceiling"] -= 0.01
    assert [item["field"] for item in analyses.replay(store, altered).differences] == ["transfers[0].ceiling"]
    with served(store) as client:
        assert audit(featurestore.open(client.url), **options).transfers == local.transfers
        assert client.get(f"/history/{past['id']}/chart").status_code == 200
        assert client.get("/audit?train=a&test=b&bootstrap=100").json()["query"]["probe"] == "cv"
