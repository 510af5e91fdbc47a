"""The shuffled-label test, on simulated data in which the truth is known."""

import numpy as np
import pytest
from scipy.stats import binom
from support import add

import analyses
import featurestore
from analyses.evaluation.experiment import Experiment
from analyses.evaluation.shuffling import LabelShuffler
from analyses.utils.execution import Execution
from featurestore.query import AucQuery

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def chains(labels):
    """The columns of one chain, and group, for each list of labels."""
    ids = np.repeat(np.arange(len(labels)), [len(own) for own in labels])
    places = np.concatenate([np.arange(len(own)) for own in labels])
    return {
        "label": np.concatenate(labels).astype(int),
        "chain_id": ids,
        "group_id": ids,
        "token_index": places,
    }


def statements(rng, sizes):
    """Each group leans toward one label."""
    columns = chains([rng.random(size) < rng.choice([0.15, 0.85]) for size in sizes])
    return {name: columns[name] for name in ("label", "group_id")}


def steps(rng, sizes):
    """Half of the chains have one wrong step."""
    return chains([(np.arange(size) == rng.integers(size)) & bool(i % 2) for i, size in enumerate(sizes)])


def tokens(rng, sizes):
    """Half of the chains are wrong from some token on."""
    return chains(
        [(np.arange(4 * size) >= rng.integers(4 * size)) & bool(i % 2) for i, size in enumerate(sizes)]
    )


def p_values(path, kind, is_equal, aggregate, n_datasets, n_layers, n_strong):
    """(datasets, layers). Each layer is a new draw of the states, and the first `n_strong` hold the label."""
    rng, store, found = np.random.default_rng(0), featurestore.open(path, create=True), []
    for name in (f"d{index}" for index in range(n_datasets)):
        columns = kind(rng, np.full(40, 5) if is_equal else rng.integers(1, 13, 40))
        groups = columns["group_id"]
        # A group's states are alike, which a shuffle of single rows would take for a signal.
        hidden = rng.normal(size=(len(groups), n_layers, 3)) + rng.normal(size=(40, n_layers, 3))[groups]
        hidden[:, :n_strong, 0] += 5 * columns["label"][:, None]
        add(store, name, hidden, **columns)
        options = {"probe": "mass-mean", "folds": 2, "bootstrap": 0, "shuffles": 19, "directions": 1}
        results = [
            analyses.controls(store, train=name, layer=layer, seed=layer, aggregate=aggregate, **options)
            for layer in range(n_layers)
        ]
        found.append([result.controls[0].p_value for result in results])
    return np.array(found)


@pytest.mark.slow
@pytest.mark.parametrize("is_equal", [True, False], ids=["equal", "unequal"])
@pytest.mark.parametrize(
    ("kind", "aggregate"), [(statements, "none"), (steps, "none"), (tokens, "none"), (tokens, "max")]
)
def test_it_rejects_rarely_with_no_signal_and_always_with_a_strong_one(
    tmp_path, one_thread, kind, aggregate, is_equal
):
    found = p_values(tmp_path, kind, is_equal, aggregate, n_datasets=3, n_layers=21, n_strong=1)
    strong, null = found[:, :1], found[:, 1:]
    assert (strong <= 0.05).all()
    assert (null <= 0.05).sum() <= binom.ppf(0.99, null.size, 0.05)
    assert null.mean() == pytest.approx(0.525, abs=0.1)  # the mean of 1/20, 2/20, … 20/20


def test_a_signal_beats_the_shuffles_and_noise_does_not(tmp_path, one_thread):
    ((strong, *null),) = p_values(tmp_path, steps, False, "none", n_datasets=1, n_layers=7, n_strong=1)
    assert strong == 0.05 < 0.25 < np.mean(null)


def wrong_from_a_quarter(is_wrong):
    return chains([(np.arange(size) >= size // 4) & is_wrong(size) for size in range(40, 100)])


def stored(path, columns):
    store, labels = featurestore.open(path, create=True), columns["label"]
    add(store, "d", np.random.default_rng(0).normal(size=(len(labels), 4)) + 3 * labels[:, None], **columns)
    return store


@pytest.mark.parametrize("follows_length", [False, True])
@pytest.mark.slow
def test_labels_move_between_chains_that_all_differ_in_length(tmp_path, follows_length):
    store = stored(
        tmp_path, wrong_from_a_quarter(lambda size: size >= 70 if follows_length else size % 2 == 0)
    )
    result = analyses.controls(store, train="d", layer=0, aggregate="max", shuffles=39, bootstrap=0)
    assert (result.probe.auc, result.controls[0].p_value) == (1, 1 / 40)
    assert result.controls[0].auc == pytest.approx(0.5, abs=0.08)
    (length,) = (control for control in result.controls if control.control == "length")
    assert (length.auc > 0.9) == follows_length


def drawn_chains(path, columns):
    question = AucQuery(layer=0, train="d")
    experiment = Experiment(stored(path, columns).snapshot(), question, Execution())
    labels = LabelShuffler(experiment.examples, experiment.pair).draw(np.random.default_rng(0))
    order = np.lexsort([columns["token_index"], columns["chain_id"]])
    assert (labels != columns["label"]).any()
    return np.split(labels[order], np.flatnonzero(np.diff(columns["chain_id"][order])) + 1)


def test_a_chain_keeps_its_structure_whatever_the_order_of_the_rows(tmp_path):
    columns = wrong_from_a_quarter(lambda size: size % 2 == 0)
    order = np.random.default_rng(0).permutation(len(columns["label"]))
    drawn = drawn_chains(tmp_path, {name: values[order] for name, values in columns.items()})
    assert all((np.diff(own) >= 0).all() for own in drawn)
    assert [own.mean() for own in drawn if own.any()] == pytest.approx([0.75] * 30, abs=0.04)


def test_one_wrong_step_stays_one(tmp_path):
    rng = np.random.default_rng(0)
    drawn = drawn_chains(tmp_path, steps(rng, rng.integers(1, 30, 40)))
    assert sorted(own.sum() for own in drawn) == [0] * 20 + [1] * 20


def test_labels_that_cannot_move_are_refused(tmp_path):
    store = stored(tmp_path, wrong_from_a_quarter(lambda size: True))
    with pytest.raises(featurestore.InputError, match="cannot be shuffled"):
        analyses.controls(store, train="d", layer=0)
