"""No interval has zero width or excludes its estimate, and with too few groups there is none."""

import json

import numpy as np
import pytest
from scipy.stats import binomtest, norm
from support import add

import analyses
import featurestore
from analyses.data.targets import Classes
from analyses.evaluation import bootstrap, metrics

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

ROWS = np.arange(120)


def assert_sound(value, low, high):
    assert low <= value <= high
    assert high - low > 1e-4


@pytest.fixture(scope="module")
def easy(tmp_path_factory):
    """Layers 0 and 1 give every target away, and layer 2 is constant."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path_factory.mktemp("easy"), create=True)
    states = np.ones((120, 3, 5))
    states[:, :2] = np.column_stack([ROWS % 2, np.eye(3)[ROWS % 3], ROWS % 7])[:, None] + rng.normal(
        0, 1e-5, (120, 2, 5)
    )
    add(
        store,
        "d",
        states,
        label=ROWS % 2,
        group_id=ROWS,
        kind=[f"k{row % 3}" for row in ROWS],
        size=ROWS % 7 + 0.5,
    )
    return store


@pytest.mark.parametrize("interval", ["test", "refit"])
@pytest.mark.parametrize("layer", [0, 2], ids=["perfect", "constant"])
@pytest.mark.parametrize("target", ["label", "kind", "size"])
def test_perfect_and_constant_probes_have_intervals(easy, target, layer, interval):
    asked = {
        "train": "d",
        "target": target,
        "interval": interval,
        "bootstrap": 200,
        "probe": "ridge",
        "folds": 2,
    }
    result = analyses.evaluate(easy, layer=layer, metrics=True, **asked)
    for estimate in (result, *result.metrics.values()):
        assert_sound(estimate.value, estimate.ci_low, estimate.ci_high)
    gap = analyses.compare(easy, layer=[layer, 1], **asked)
    assert_sound(gap.difference, gap.ci_low, gap.ci_high)


def test_detectors_that_agree_on_every_row_may_still_differ(easy):
    gap = analyses.compare(easy, train="d", layer=2, versus="C=2", interval="test")
    assert gap.ci_low < gap.difference == 0 < gap.ci_high


@pytest.mark.parametrize("n", [40, 1000])
def test_a_share_of_one_has_wilsons_interval(n):
    units = np.arange(n)
    estimate = bootstrap.estimates(
        {"": bootstrap.mean(units >= 0, units)}, bootstrap.Resamples([units], 50, 0)
    )[""]
    assert (estimate.ci_low, estimate.ci_high) == pytest.approx(
        binomtest(n, n).proportion_ci(method="wilson"), abs=1e-4
    )


@pytest.mark.parametrize(("n_negative", "n_positive", "gap"), [(63, 63, 0.3), (200, 40, 2), (600, 300, 1)])
def test_the_tpr_at_a_low_fpr_is_covered(n_negative, n_positive, gap):
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [n_negative, n_positive])
    (tpr,) = (metric for metric in metrics.EXTRA["binary"] if metric.name == "tpr_at_1pct_fpr")
    truth, holds = norm.sf(norm.isf(0.01) - gap), []
    for _ in range(60):
        sample = metrics.Sample(rng.normal(size=len(labels)) + gap * labels, labels, np.arange(len(labels)))
        estimate = metrics.estimate([tpr], sample, 200, 0)[tpr.name]
        assert_sound(estimate.value, estimate.ci_low, estimate.ci_high)
        holds.append(estimate.ci_low <= truth <= estimate.ci_high)
    assert np.mean(holds) >= 0.9


def test_resamples_that_drop_rare_classes_do_not_move_the_interval_off_its_estimate():
    """Classes of one row are always wrong, and a third of them are absent from each resample."""
    labels = np.append(np.arange(400) % 40, np.arange(40, 100))
    scores = np.eye(100)[np.where(labels < 40, labels, 0)]
    target, sample = (
        Classes(labels, tuple(map(str, range(100)))),
        metrics.Sample(scores, labels, np.arange(460)),
    )
    for estimate in metrics.estimate(metrics.all_of(target), sample, 300, 0).values():
        assert estimate.ci_low < estimate.value < estimate.ci_high


@pytest.mark.parametrize("interval", ["test", "refit"])
def test_one_group_on_each_side_gives_no_interval_and_says_why(planted, interval):
    asked = {"train": "facts", "test": "final", "group_by": "dataset", "interval": interval}
    for result in (
        analyses.auc(planted, layer=2, metrics=True, **asked),
        analyses.sweep(planted, layers=[2, 3], **asked),
        analyses.compare(planted, layer=[2, 3], **asked),
    ):
        plain = json.dumps(result.to_dict())
        assert plain.count('"ci_low": ') == plain.count('"ci_low": null') > 0
        assert "few_groups" in result.warning_codes
        assert "None" not in str(result)
        assert result.plot().to_dict()


def test_folds_of_one_label_each_are_refused(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    add(store, "d", np.random.default_rng(0).normal(size=(120, 3)), label=ROWS % 5 % 2, group_id=ROWS % 5)
    with pytest.raises(featurestore.InputError, match="No fold"):
        analyses.auc(store, train="d", layer=0)
