"""interval=refit: its coverage, its halves, and every query that takes it."""

import numpy as np
import oracle
import pytest
from sklearn.metrics import roc_auc_score
from support import add

import analyses
import featurestore
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import LabelShuffler
from analyses.utils.execution import Execution
from benchmarks.intervals import CASES, Case, simulate
from featurestore.opening import open_local
from featurestore.query import AucQuery, SweepQuery

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def experiment_of(store, **options):
    return Experiment(open_local(store).snapshot(), AucQuery(**options), Execution())


def bounds(cell):
    return cell.ci_low, cell.ci_high


def test_it_holds_the_truth_where_the_test_interval_does_not(tmp_path, one_thread):
    coverage = simulate(tmp_path, Case("transfer", "rare", "uneven"), 30)
    assert coverage["refit"].share >= 0.9
    assert coverage["refit"].width < 1.6
    assert coverage["test"].share < 0.8


@pytest.mark.slow
def test_it_holds_the_truth_in_every_kind_of_data(tmp_path, one_thread):
    shares = [simulate(tmp_path / str(number), case, 15)["refit"].share for number, case in enumerate(CASES)]
    assert np.mean(shares) >= 0.93
    assert min(shares) >= 0.8


def test_halves_keep_groups_whole_and_never_train_on_a_scored_group(planted):
    experiment = experiment_of(planted, layer=2, train="intermediate", test="final", max_train=100)
    groups, (whole, *halves) = experiment.examples.groups, experiment.evaluator.pairs
    assert len({half.train_rows.tobytes() for half in halves}) == 20
    for first, second in zip(halves[::2], halves[1::2], strict=True):
        assert not np.intersect1d(groups[first.train_rows], groups[second.train_rows]).size
        for fold, fit in whole.fits.items():
            assert np.array_equal(np.union1d(first.fits[fold].rows, second.fits[fold].rows), fit.rows)
            assert not np.isin(groups[whole.rows[whole.folds == fold]], groups[fit.rows]).any()
    inner = experiment.splitter.inner_pair(halves[0].fits[0])
    assert all(
        np.isin(fit.rows, halves[0].train.rows[halves[0].fits[0].subset.is_kept[whole.train.rows]]).all()
        for fit in fits_of([inner])
    )


@pytest.mark.slow
def test_each_refit_chooses_its_own_layer_as_scikit_learn_would(tmp_path):
    rng, store, labels = (
        np.random.default_rng(0),
        featurestore.open(tmp_path, create=True),
        np.arange(120) % 2,
    )
    states = rng.normal(size=(240, 2, 4)).astype("float32")
    states[:, :, 0] += np.tile(labels, 2)[:, None]
    for name, own in (("a", states[:120]), ("b", states[120:])):
        add(store, name, own, label=labels, group_id=[f"{name}{row}" for row in range(120)])
    query = {"layer": "cv", "layers": [0, 1], "train": "a", "test": "b", "folds": 2}
    experiment, states = experiment_of(store, **query), states.astype(float)
    folds, aucs, chosen = experiment.splitter.folds(experiment.pair.train), [], set()

    def auc(layer, train, test):
        model = oracle.fitted(states[train, layer], train % 2)
        return roc_auc_score(test % 2, model.decision_function(states[test, layer]))

    for half in experiment.evaluator.pairs[1:]:
        one, other = (half.train_rows[folds[half.train_rows] == fold] for fold in (0, 1))
        layer = max((0, 1), key=lambda layer: auc(layer, one, other) + auc(layer, other, one))
        aucs.append(auc(layer, half.train_rows, np.arange(120, 240)))
        chosen.add(layer)
    assert chosen == {0, 1}
    training = 2.228 * np.sqrt(np.mean((np.array(aucs[::2]) - aucs[1::2]) ** 2) / 2)
    test, refit = (analyses.auc(store, interval=interval, **query) for interval in ("test", "refit"))
    assert refit.auc - refit.ci_low == pytest.approx(np.hypot(test.auc - test.ci_low, training), abs=1e-4)
    assert refit.ci_high - refit.auc == pytest.approx(np.hypot(test.ci_high - test.auc, training), abs=1e-4)


def test_each_shuffle_chooses_its_own_C(tmp_path, monkeypatch):
    """The true labels need a weak penalty, to cancel a shared noise, and the shuffled ones a strong one."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path, create=True)
    labels = np.arange(240) % 2
    other, states = rng.permutation(labels), rng.normal(size=(240, 30))
    states[:, :2] = 0.05 * states[:, :2] + rng.normal(size=(240, 1))
    states[:, 0] += 0.2 * labels
    states[:, 2:] += 0.3 * other[:, None]
    add(store, "a", states, label=labels, other=other, group_id=range(240))
    query = {"layer": 0, "train": "a", "C": "cv", "folds": 3, "interval": "test"}
    true, shuffled = (analyses.auc(store, target=target, **query) for target in ("label", "other"))
    assert min(true.chosen_C) > max(shuffled.chosen_C)
    monkeypatch.setattr(LabelShuffler, "draw", lambda *_: other)
    assert analyses.controls(store, shuffles=1, **query).controls[0].auc == pytest.approx(shuffled.auc)


QUERIES = [
    ("auc", {"layer": 3, "train": "facts", "test": "final", "C": "cv", "folds": 2}, lambda r: [r]),
    ("auc", {"layer": 3, "train": "final", "control": "facts"}, lambda r: [r, *r.metrics.values()]),
    ("auc", {"layer": 3, "train": "intermediate", "aggregate": "mean"}, lambda r: [r]),
    ("sweep", {"train": "facts", "test": "final", "layers": "1,3"}, lambda r: r.cells),
    ("matrix", {"train": "facts", "test": "final", "layers": "1,3"}, lambda r: r.cells),
    ("ensemble", {"train": "facts", "test": "final", "method": "top", "top": 2}, lambda r: [r]),
    ("ensemble", {"train": "facts", "test": "final", "method": "mean"}, lambda r: [r]),
    ("compare", {"train": "facts", "test": "final", "layer": [2, 3]}, lambda r: [r, r.first, r.second]),
    ("controls", {"train": "facts", "test": "final", "layer": 3, "shuffles": 2}, lambda r: [r.probe]),
]


@pytest.mark.parametrize(
    ("name", "query", "estimates"),
    [
        pytest.param(*case, marks=pytest.mark.slow if case[0] in ("auc", "ensemble") else ())
        for case in QUERIES
    ],
)
def test_every_query_widens_its_intervals_and_says_which_it_shows(planted, name, query, estimates):
    ask = getattr(analyses, name)
    test, refit = ask(planted, interval="test", **query), ask(planted, **query)
    for narrow, wide in zip(estimates(test), estimates(refit), strict=True):
        assert wide.ci_low <= narrow.ci_low + 1e-12 <= narrow.ci_high + 1e-12 <= wide.ci_high + 2e-12
        for field in ("auc", "value", "difference"):
            assert getattr(wide, field, None) == getattr(narrow, field, None)
    assert estimates(refit)[0].ci_low < estimates(test)[0].ci_low
    for result, interval in ((test, "test"), (refit, "refit")):
        assert result.query["interval"] == interval
        assert f"interval={interval})" in str(result)
        assert f"interval={interval})" in result.plot().to_json()
    assert "leave out" in str(test)


def test_pairs_with_one_train_slice_share_their_refits(planted):
    query = SweepQuery(train="final", test=["final", "answer", "intermediate"])
    assert len(fits_of(Experiment(planted.snapshot(), query, Execution()).pairs)) == 21 * 5


@pytest.mark.slow
def test_the_queries_agree_with_each_other(planted):
    query = {"train": "final", "test": "intermediate", "interval": "refit"}
    alone = bounds(analyses.auc(planted, layer=3, **query))
    controls = analyses.controls(planted, layer=3, shuffles=1, **query)
    assert bounds(controls.probe) == bounds(analyses.sweep(planted, layers=[3], **query).cells[0]) == alone
    narrow = analyses.controls(planted, layer=3, shuffles=1, **query | {"interval": "test"}).controls[-1]
    assert controls.controls[-1].lead_low < narrow.lead_low


def test_compare_pairs_the_refits(planted):
    close = analyses.compare(planted, train="final", layer=3, probe="ridge", versus="C=1.01")
    assert close.ci_high - close.ci_low < (close.first.ci_high - close.first.ci_low) / 10
    with pytest.raises(featurestore.InputError, match="versus cannot change"):
        analyses.compare(planted, train="final", layer=3, versus="interval=test")


@pytest.mark.parametrize("narrow", [{"train_where": "row < 10"}, {"max_train": 3}])
def test_too_little_data_gives_a_message_and_no_interval(planted, narrow):
    query = {"train": "facts", "test": "final", "interval": "refit", "seed": 1, **narrow}
    for result in (
        analyses.auc(planted, layer=2, **query),
        analyses.compare(planted, layer=[2, 3], **query),
    ):
        assert bounds(result) == (None, None)
        assert "too_few_to_refit" in result.warning_codes
