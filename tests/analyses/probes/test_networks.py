"""The families that are trained by gradient descent."""

import numpy as np
import pytest
from chain_formulas import plain_score, random_probe
from chain_stores import chain_store
from support import add
from tuned import STREAMED, tuned

import analyses
import featurestore
from analyses.api import ask
from analyses.data.features import TokenStates
from analyses.data.sequences import Runs
from analyses.probes import descent
from analyses.probes.families import family_of
from analyses.probes.network import Networks
from analyses.utils.execution import Execution
from featurestore.probes.saved_probe import weight_fields
from featurestore.query import CHAIN_PROBES

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = {"layer": 1, "train": "chats", "bootstrap": 0, "folds": 3}


def scores(result):
    return result.scores["score"].to_numpy()


def untrained(name, count=2):
    """With random parameters, and a mean and scale of its own for each network."""
    rng = np.random.default_rng(0)
    scaling = rng.normal(size=(count, 6)), rng.uniform(0.5, 2, (count, 6))
    networks = Networks(family_of(name).network, *scaling, 0)
    for own in networks.averaged:
        own[:] = rng.normal(size=own.shape) / np.sqrt(own.shape[2])
    return networks


@pytest.mark.parametrize("name", [*CHAIN_PROBES, "mlp"])
def test_training_follows_the_plain_formula_and_its_slope(name):
    rng, networks = np.random.default_rng(1), untrained(name)
    runs = Runs(np.array([1] * 5 if name == "mlp" else [1, 39, 40, 41, 90]))
    states = rng.normal(size=(runs.sizes.sum(), 6)).astype("float32")
    labels, weights = rng.integers(0, 2, (2, 5)), rng.uniform(0.5, 1, (2, 5))
    raw = [own.astype(float) for own in networks.on_raw_states(networks.averaged)]

    def loss(parameters):
        return networks.losses(parameters, states, runs, labels, weights)

    for index in range(2):
        saved = random_probe("rows", 6, **weight_fields(networks.scorer(index)))
        alone = np.array([plain_score(saved, chain) for chain in runs.split(states)])
        expected = weights[index] @ np.log1p(np.exp(np.where(labels[index], -alone, alone)))
        assert loss(raw)[index] == pytest.approx(expected, rel=1e-5)
    for part, gradient in enumerate(networks.gradients(raw, states, runs, labels, weights)):
        step = 1e-7 * rng.normal(size=gradient.shape)
        up, down = (loss([*raw[:part], raw[part] + sign * step, *raw[part + 1 :]]) for sign in (1, -1))
        assert (gradient * step).sum(axis=(1, 2)) == pytest.approx((up - down) / 2, rel=1e-4, abs=1e-13)


@pytest.mark.slow
@pytest.mark.parametrize("name", CHAIN_PROBES)
def test_one_token_is_found_where_the_mean_cannot(tmp_path, name):
    # A window shrinks a token by a fixed factor, so the rest of the chain must hide it from the mean.
    planted = {"spike": 60, "is_offset": True} if name == "rolling" else {"spike": 7}
    store, _ = chain_store(tmp_path, lengths=(100, 140), **planted)
    assert analyses.auc(store, pool="mean", **ASKED).auc < 0.7
    assert analyses.auc(store, probe=name, **ASKED).auc > 0.95


@pytest.mark.slow
def test_an_mlp_learns_what_no_line_can(tmp_path):
    states, store = np.random.default_rng(0).normal(size=(400, 4)), featurestore.open(tmp_path, create=True)
    add(store, "chats", states * [1e3, 1e-3, 1, 0] + 5, label=(states[:, 0] * states[:, 1] > 0).astype(int))
    assert analyses.auc(store, **ASKED | {"layer": 0}).auc < 0.6
    found = analyses.auc(store, probe="mlp", **ASKED | {"layer": 0})
    assert (found.auc > 0.95, found.level) == (True, "row")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return chain_store(tmp_path_factory.mktemp("chains"), n=60, shift=0.5)[0]


@pytest.mark.parametrize("name", CHAIN_PROBES)
def test_a_score_does_not_depend_on_the_chains_or_probes_beside_it(store, name):
    whole = analyses.auc(store, probe=name, **ASKED).scores.to_pylist()
    first = whole[0]
    where = f"chain_id IN ('{first['chain_id']}', '{whole[1]['chain_id']}')"  # one group, so one fit
    alone = analyses.auc(store, probe=name, test_where=where, **ASKED)
    assert scores(alone) == pytest.approx([first["score"], whole[1]["score"]], abs=1e-3)


def test_training_is_seeded_and_the_same_when_streamed_or_threaded(store, monkeypatch):
    monkeypatch.setattr("analyses.data.sequences._PIECE_VALUES", 800)
    options = {"probe": "attention", **ASKED}
    one, three = (scores(ask("auc", store, options, execution=Execution(threads=n))) for n in (1, 3))
    assert one.tolist() == three.tolist() == scores(tuned(STREAMED, store, **options)).tolist()
    assert one.tolist() != scores(analyses.auc(store, seed=1, **options)).tolist()


def test_all_folds_share_each_pass_and_running_out_of_epochs_warns(store, monkeypatch):
    assert "not_converged" not in analyses.auc(store, probe="softmax", **ASKED).warning_codes
    read, ragged = [], TokenStates.ragged
    monkeypatch.setattr(TokenStates, "ragged", lambda self, rows: read.extend(rows) or ragged(self, rows))
    monkeypatch.setattr(descent, "MOST_EPOCHS", 3)
    assert "not_converged" in analyses.auc(store, probe="softmax", **ASKED | {"folds": 10}).warning_codes
    # An origin, the scaling and the scores, and in each epoch the training and the held-out loss.
    assert np.bincount(read).max() <= 3 + 2 * 3


def test_a_probe_never_learns_from_the_fold_that_it_scores(store):
    found = analyses.auc(store, probe="attention", **ASKED)
    held = ", ".join(f"'{group}'" for group, fold in found.folds.items() if fold == 0)
    # Every group has one chain of each label, so this exchanges them.
    changed = analyses.auc(store, probe="attention", target=f"(label = 1) != (group_id IN ({held}))", **ASKED)
    own = found.scores["fold"].to_numpy() == 0
    assert scores(changed)[own] == pytest.approx(scores(found)[own], abs=1e-4)
    assert scores(changed)[~own] != pytest.approx(scores(found)[~own], abs=0.1)
