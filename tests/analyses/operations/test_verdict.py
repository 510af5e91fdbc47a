"""The audit beside strong baselines and the user's own columns, on planted data."""

import numpy as np
import oracle
import pytest
from store_tools import command
from support import add

import analyses
import featurestore
from analyses.evaluation.audit import nested
from analyses.operations import audit as operation
from analyses.results.audit import COMBINED

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
CONFIDENCE = ("logprob", "logprob_mean", "logprob_min", "logprob_first", "entropy")


@pytest.fixture(autouse=True)
def few_fits(monkeypatch, one_thread):
    monkeypatch.setattr(operation, "_SHUFFLES", 1)
    monkeypatch.setattr(nested, "_CS", (0.01,))
    monkeypatch.setattr("analyses.evaluation.refit.SPLITS", 2)


def planted(path, labels, signal, seed=0, **meta):
    store, states = (
        featurestore.open(path, create=True),
        np.random.default_rng(seed).normal(size=(len(labels), 4)),
    )
    states[:, 0] += signal
    add(store, "answers", states, label=labels, group_id=range(len(labels)), **meta)
    return store


def audit(store, **options):
    return analyses.audit(store, train="answers", bootstrap=100, **options)


@pytest.mark.parametrize("share", [0.5, pytest.param(0.2, marks=pytest.mark.slow)])
def test_a_dozen_useless_baselines_do_not_spoil_the_best_on_200_rows(tmp_path, share):
    losses = []
    for seed in range(4):
        rng = np.random.default_rng(seed + 10)
        labels = (rng.random(200) < share).astype(int)
        noise = {name: rng.normal(size=200) for name in (*CONFIDENCE, *"abcdefg")}
        store = planted(tmp_path / str(seed), labels, 0, good=rng.normal(size=200) + 1.2 * labels, **noise)
        result = audit(store, baseline=["good", *"abcdefg"])
        losses.append(result.detectors["good"].auc - result.others[COMBINED].auc)
    assert max(losses) < 0.02


def test_baselines_that_each_know_a_part_add_up(tmp_path):
    rng = np.random.default_rng(1)
    labels = rng.integers(0, 2, 600)
    parts = {name: rng.normal(size=600) + 0.7 * labels for name in "abcd"}
    result = audit(planted(tmp_path, labels, sum(parts.values()), **parts), baseline=list(parts))
    assert result.others[COMBINED].auc > result.detectors["a"].auc + 0.1
    assert result.verdict != "beyond_baselines"  # the states know only their sum


def test_rows_that_a_baseline_did_not_score_are_no_win_for_the_probe(tmp_path):
    rng = np.random.default_rng(4)
    labels, is_scored = rng.integers(0, 2, 300), rng.random(300) < 0.6
    signal = 4 * (rng.normal(size=300) + 2 * labels)
    store = planted(tmp_path, labels, signal, part=np.where(is_scored, signal, np.nan))
    result, scores = audit(store, baseline="part"), analyses.auc(store, layer=0, train="answers").scores
    assert result.verdict != "beyond_baselines" and abs(result.gain.value) < 0.02
    probe, part = (
        oracle.within_folds(labels[is_scored], values[is_scored], scores["fold"].to_numpy()[is_scored])
        for values in (scores["score"].to_numpy(), signal)
    )
    assert result.leads["part"].value == pytest.approx(probe - part, abs=0.01)
    assert (
        result.unscored == {"part": pytest.approx(1 - is_scored.mean())} and "no score for" in result.summary
    )


def test_a_baseline_that_was_left_out_stands_in_the_verdict(tmp_path):
    labels, rng = np.arange(120) % 2, np.random.default_rng(5)
    p_true = np.where(np.arange(120) < 40, rng.random(120), np.nan)
    store = planted(
        tmp_path, 1 - labels, 3 * labels, p_true=p_true, judge_score=rng.random(120), other=labels
    )
    result = audit(store, target="other")  # the judge was asked for the label
    assert result.not_run == ["p_true", "judge"] and not result.commands
    assert "not set against p_true, judge." in result.summary


def test_a_column_is_a_detector_and_the_end_of_the_cascade(tmp_path):
    rng = np.random.default_rng(2)
    labels = rng.integers(0, 2, 400)
    safety, weak = rng.normal(size=400) - 3 * labels, rng.normal(size=400)
    store = planted(tmp_path, labels, 1.2 * labels, safety=safety, weak=weak)
    result, cell = audit(store, baseline=["weak", "safety"]), analyses.auc(store, layer=0, train="answers")
    folds = cell.scores["fold"].to_numpy()
    assert result.detectors["safety"].auc == pytest.approx(oracle.within_folds(labels, -safety, folds))
    assert result.cost == {"probe": 0, "weak": None, "safety": None}
    assert "beats weak; it loses to safety" in result.summary
    aucs = [point["auc"] for point in result.cascade]
    assert {point["baseline"] for point in result.cascade} == {"safety"}
    assert [aucs[0], aucs[-1]] == pytest.approx([result.detectors[name].auc for name in ("probe", "safety")])
    # Handing on a half at random would gain about half of the difference.
    half = next(point["auc"] for point in result.cascade if point["share"] == 0.5)
    assert half - aucs[0] > 0.6 * (aucs[-1] - aucs[0])
    controls = analyses.controls(store, layer=0, train="answers", baseline="safety", shuffles=1, directions=1)
    assert controls.controls[-1].auc == result.detectors["safety"].auc


def test_the_verdict_names_what_it_beat_and_what_was_not_run_in_one_sentence(tmp_path):
    rng = np.random.default_rng(3)
    labels = rng.integers(0, 2, 120)
    meta = {"text": [f"row {n}" for n in range(120)], "length": rng.normal(size=120)}
    store = planted(tmp_path / "store", labels, 4 * labels, **meta)
    flags = ["--train", "answers", "--baseline", "length", "--baseline", "row % 7", "--store", store.location]
    printed = command("featurestore", "audit", *flags, "--out", tmp_path / "out").stdout
    opening = printed.split(". ")[0]
    assert opening.startswith("Verdict: beyond baselines (text, length, column length, row % 7)")
    assert (
        "embedding, judge" in opening
        and "`ingest baselines answers --only embedding,judge --judge MODEL`" in opening
    )
    assert "The cascade" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("column", "cause"), [("colour", "no number"), ("absent", "absent"), ("row * 0", "same in every")]
)
def test_a_column_that_ranks_no_rows_is_refused(tmp_path, column, cause):
    store = planted(tmp_path, np.arange(60) % 2, 0, colour=["red", "blue", "green"] * 20)
    with pytest.raises(featurestore.InputError, match=cause):
        audit(store, baseline=column)


def test_the_audit_and_the_controls_warn_of_a_baseline_that_is_reversed(tmp_path):
    """Each city recurs in another group with the opposite label, so the text of the training rows misleads."""
    texts = [f"city{row // 2}x is place{row}y" for row in range(200)]
    store = planted(tmp_path, np.arange(200) % 2, 2, text=texts)
    found, controls = audit(store), analyses.controls(store, train="answers", layer=0, shuffles=2)
    assert found.detectors["text"].ci_high < 0.5
    assert "baseline_reversed" in set(found.warning_codes) & set(controls.warning_codes)
