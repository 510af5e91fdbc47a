"""Refits that are solved together, against scikit-learn on each half alone."""

import numpy as np
import oracle
import pytest
from support import add

import featurestore
from analyses.evaluation.engine import fits_of
from analyses.evaluation.experiment import Experiment
from analyses.solvers import panels
from analyses.utils.execution import Execution, Tuning
from featurestore.query import AucQuery

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def stored(path, shift, n=120, width=90, layers=1):
    rng, labels = np.random.default_rng(0), (np.arange(n) % 3 == 0).astype(int)
    states = rng.normal(size=(n, layers, width)) + shift * labels[:, None, None]
    states = (states * rng.lognormal(size=width) + 40).astype("float32")
    states[..., 7] = 3  # constant
    store = featurestore.open(path, create=True)
    add(store, "rows", states, label=labels, group_id=range(n))
    add(store, "other", states[::-1] + 1, label=labels[::-1], group_id=range(n, 2 * n))
    return store, states[:, 0].astype(float), labels


def halves(store, tuning, **options):
    """Some of the refits, each with its probe."""
    query = AucQuery(layer=0, train="rows", **options)
    with Execution(1, tuning=tuning) as execution:
        experiment = Experiment(store.snapshot(), query, execution)
        pairs = experiment.evaluator.pairs[1:3]
        probes = experiment.engine.fit(experiment.engine.features([0], pairs), pairs)
    start = experiment.pair.train.rows[0]
    return [(fit.rows - start, probes[fit]) for fit in fits_of(pairs)]


def assert_close(scores, expected):
    assert np.abs(scores - expected).max() < 3e-3 * expected.std()


@pytest.mark.parametrize("shift", [0, 2])
def test_one_gram_matrix_gives_each_half_its_own_optimum(tmp_path, monkeypatch, shift):
    sizes, gram = [], panels.Panels.gram
    monkeypatch.setattr(panels.Panels, "gram", lambda self: sizes.append(self.n) or gram(self))
    store, states, labels = stored(tmp_path, shift)
    for rows, probe in halves(store, Tuning(float32_flops=0)):
        assert_close(probe.score(states), oracle.fitted(states[rows], labels[rows]).decision_function(states))
    assert sizes == [120]
