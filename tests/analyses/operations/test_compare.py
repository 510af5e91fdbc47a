"""The interval of a difference whose two sides group their rows in different ways."""

import numpy as np
import pytest
from scipy.stats import t
from support import add

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

ROWS = np.arange(600)
TOPIC, STYLE = ROWS // 30, ROWS % 30 // 2


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Each topic and each style favours one layer over the other. The stored groups are pairs."""
    rng, store = np.random.default_rng(0), featurestore.open(tmp_path_factory.mktemp("compare"), create=True)
    leaning = np.linspace(-1.5, 1.5, 20)[TOPIC] + np.linspace(-1, 1, 15)[STYLE]
    effects = 1 + np.stack([leaning, -leaning], axis=1)[..., None]
    hidden = rng.normal(size=(600, 2, 1)) / 2 + effects * (ROWS % 2)[:, None, None]
    add(store, "d", hidden, label=ROWS % 2, group_id=ROWS // 2, chain_id=ROWS // 2, topic=TOPIC, style=STYLE)
    return store


def variance(store, groupings, units):
    """Of the difference, by a plain bootstrap of these units."""
    one, other = (
        analyses.auc(store, train="d", layer=layer, group_by=group_by, bootstrap=0).scores["score"].to_numpy()
        for layer, group_by in enumerate(groupings)
    )
    wins = [
        scores[1::2, None] > scores[::2] for scores in (one, other)
    ]  # of each positive over each negative
    units = np.unique(units, return_inverse=True)[1][::2]
    count = units.max() + 1
    weights = (
        np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), 4000)[:, units].astype(float)
    )
    first, second = ((weights @ own * weights).sum(axis=1) / weights.sum(axis=1) ** 2 for own in wins)
    return np.var(first - second)


def student(n_groups):
    """The half width of an interval from so few groups, in the bootstrap's standard deviations."""
    return t.isf(0.025, n_groups - 1) * (n_groups / (n_groups - 1)) ** 0.5


def width(store, groupings, **options):
    versus, options = (
        f"group_by={groupings[1]}",
        {"bootstrap": 20_000, "interval": "test", "auc_method": "pooled", **options},
    )
    result = analyses.compare(store, train="d", layer=[0, 1], group_by=groupings[0], versus=versus, **options)
    assert result.paired == options.get("resample", "groups")
    return result.ci_high - result.ci_low


# The stored groups' names overlap with the topics' numbers, and not with the prefixed ones.
@pytest.mark.parametrize("groupings", [(None, "topic"), (None, "'t' || topic"), ("topic", "group_id")])
@pytest.mark.slow
def test_the_coarser_of_two_nested_groupings_is_resampled(store, groupings):
    assert width(store, groupings) == pytest.approx(
        2 * student(20) * variance(store, groupings, TOPIC) ** 0.5, rel=0.08
    )
    assert width(store, groupings, resample="rows") < width(store, groupings) / 2


def test_crossed_groupings_both_count(store):
    groupings = ("topic", "style")
    topics, styles, cells = (variance(store, groupings, units) for units in (TOPIC, STYLE, ROWS // 2))
    squares = student(20) ** 2 * topics + student(15) ** 2 * styles - 1.96**2 * cells
    assert width(store, groupings) == pytest.approx(2 * squares**0.5, rel=0.08)


def test_without_resamples_there_is_no_interval(store):
    assert analyses.compare(store, train="d", layer=0, versus="group_by=topic", bootstrap=0).ci_low is None
