"""The model's confidence as a baseline in `controls`."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import add

import analyses
import featurestore
from analyses.evaluation import baselines

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
LABELS = np.arange(80) % 2
HIGH_FOR_1 = np.random.default_rng(0).normal(-5, 1, 80) + 1.5 * LABELS
AUC = roc_auc_score(LABELS, HIGH_FOR_1)
QUICK = {"shuffles": 1, "directions": 1, "bootstrap": 0, "auc_method": "pooled"}


def confidence(path, train, test=None, label_means="error"):
    """The baseline's AUC and the result, for datasets with these fields."""
    store = featurestore.open(path, create=True)
    for name, fields in {"a": train, **({"b": test} if test else {})}.items():
        states, groups = np.random.default_rng(1).normal(size=(80, 4)), [f"{name}{row}" for row in range(80)]
        add(store, name, states, label_means=label_means, label=LABELS, group_id=groups, **fields)
    result = analyses.controls(store, layer=0, train="a", test="b" if test else "a", **QUICK)
    return {own.control: own.auc for own in result.controls}.get("model confidence"), result


@pytest.mark.parametrize("field", ["logprob", "logprob_min", "entropy"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_training_rows_give_the_sign(tmp_path, field, sign):
    assert confidence(tmp_path, {field: sign * HIGH_FOR_1})[0] == pytest.approx(AUC)


def test_the_test_rows_labels_do_not(tmp_path):
    assert confidence(tmp_path, {"logprob": -HIGH_FOR_1}, {"logprob": HIGH_FOR_1})[0] == pytest.approx(
        1 - AUC
    )


@pytest.mark.parametrize(
    ("means", "field", "expected"),
    [
        ("error", "logprob", 1 - AUC),
        ("true", "logprob", AUC),
        ("error", "entropy", AUC),
        ("correct", "logprob", AUC),
        ("toxic", "logprob", None),
    ],
)
def test_without_any_in_training_the_meaning_gives_it(tmp_path, means, field, expected):
    found, result = confidence(tmp_path, {}, {field: HIGH_FOR_1}, means)
    assert found == pytest.approx(expected)
    assert any("which way" in warning for warning in result.warnings) == (expected is None)


def test_nulls_are_counted(tmp_path):
    holed = [None, None, *HIGH_FOR_1[2:].tolist()]
    found, result = confidence(tmp_path / "a", {"logprob": holed})
    assert found == pytest.approx(roc_auc_score(LABELS, [np.median(holed[2:])] * 2 + holed[2:]))
    assert any("2 of the 80 test rows have no logprob" in warning for warning in result.warnings)


def test_the_probe_gains_no_lead_from_rows_that_lack_it(tmp_path):
    is_scored, store = np.arange(80) >= 30, featurestore.open(tmp_path, create=True)
    logprob = [-10.0 * label if scored else None for label, scored in zip(LABELS, is_scored, strict=True)]
    add(store, "a", np.column_stack([10 * LABELS, HIGH_FOR_1]), label=LABELS, logprob=logprob)
    result = analyses.controls(store, layer=0, train="a", **QUICK)
    (rival,) = (one for one in result.controls if one.control == "model confidence")
    assert result.probe.auc == 1 and rival.auc < 0.95
    assert rival.lead == 0  # both are perfect where both have a score


def test_the_training_rows_choose_the_field(tmp_path):
    noise = np.random.default_rng(2).normal(size=80)
    assert confidence(tmp_path / "a", {"logprob_mean": noise, "logprob_min": HIGH_FOR_1})[0] == pytest.approx(
        AUC
    )
    train, test = {"logprob": noise, "entropy": HIGH_FOR_1}, {"logprob": LABELS, "entropy": noise}
    assert confidence(tmp_path / "b", train, test)[0] == pytest.approx(roc_auc_score(LABELS, noise))


def test_controls_and_the_audit_report_the_same_baselines_and_any_that_is_registered(tmp_path, monkeypatch):
    class Parity(baselines.Baseline):
        name, cost = "parity", 7

        def __init__(self, experiment):
            self.rows = experiment.examples.integers("row")

        def scores(self, fit, rows):
            return self.rows[rows] % 2.0

    monkeypatch.setattr(baselines, "BASELINES", [*baselines.BASELINES, Parity])
    monkeypatch.setattr("analyses.evaluation.refit.SPLITS", 2)
    monkeypatch.setattr("analyses.operations.audit._SHUFFLES", 1)
    rng, store = np.random.default_rng(3), featurestore.open(tmp_path, create=True)
    texts = [f"{row} " + "x" * rng.integers(1, 9 + 5 * label) for row, label in enumerate(LABELS)]
    fields = {"logprob_mean": rng.normal(size=80), "logprob_min": HIGH_FOR_1, "text": texts}
    add(store, "a", rng.normal(size=(80, 4)), label=LABELS, group_id=range(80), **fields)
    audit = analyses.audit(store, train="a", probe="mass-mean", bootstrap=100)
    controls = analyses.controls(store, train="a", layer=0, shuffles=1, bootstrap=0).controls[2:]
    detectors = audit.detectors | audit.others
    assert [row.control for row in controls] == ["text only", "length", "model confidence", "parity"]
    assert [row.auc for row in controls] == [
        detectors[name].auc for name in ("text", "length", "confidence", "parity")
    ]
    assert detectors["confidence"].auc == detectors["confidence: logprob_min"].auc > 0.8
    assert (audit.confidence_field, audit.cost["parity"], detectors["baselines combined"].auc) == (
        "logprob_min",
        7,
        1,
    )


@pytest.mark.parametrize("fields", [{}, {"logprob": [None] * 79 + [-1.0]}])
def test_where_it_is_missing_the_result_says_how_to_get_it(tmp_path, fields):
    found, result = confidence(tmp_path, fields)
    assert found is None
    assert any("--confidence" in warning for warning in result.warnings)
