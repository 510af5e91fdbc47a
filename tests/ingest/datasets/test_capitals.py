"""No city of `capitals` lies in two groups."""

import pytest
from tiny_models import save_model

import analyses
import ingest
from ingest.datasets.builtin import GENERATORS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def test_each_city_and_country_is_right_once_and_wrong_once_within_one_group():
    for n in range(4, 361):
        chains = GENERATORS["capitals"][0](n, seed=n).chains
        assert len(chains) == n + n % 2
        assert len({chain.group for chain in chains}) == len(chains) // 4
        for field in ("city", "country"):
            assert len({(chain.extra[field], chain.group) for chain in chains}) == len(chains) // 2
            assert len({(chain.extra[field], chain.label) for chain in chains}) == len(chains)


@pytest.mark.parametrize("n", [360, 61])
def test_the_embedding_layer_is_at_chance(model, tmp_path, n):
    ingest.run("capitals", store=tmp_path, model=model, n=n, layers=[0])
    result = analyses.auc(tmp_path, layer=0, train="capitals")
    assert (result.auc, result.warnings) == (pytest.approx(0.5), [])
