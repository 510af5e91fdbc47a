"""No city of `capitals` lies in two groups, and a store that has the first edition keeps it."""

from pathlib import Path

import pytest
from tiny_models import save_model

import analyses
import featurestore
import ingest
from ingest.datasets import GENERATORS
from ingest.datasets.shapes import statements

# What release 0.1.0 made for n=8: right and wrong in turn, with the country as the group.
FIRST_EDITION = [
    ("Liberia", "Monrovia"),
    ("Liberia", "Oslo"),
    ("Nigeria", "Abuja"),
    ("Nigeria", "Monrovia"),
    ("Rwanda", "Kigali"),
    ("Rwanda", "Abuja"),
    ("Norway", "Oslo"),
    ("Norway", "Kigali"),
]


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


def test_the_first_edition_is_kept_and_repaired_until_it_is_replaced(model, tmp_path, monkeypatch):
    def run(**options):
        return ingest.run("capitals", store=tmp_path, model=model, n=8, template="{city}? {text}", **options)

    def groups():
        return len(featurestore.open(tmp_path).select().meta["group_id"].unique())

    rows = [
        (f"Capital of {country} = {city}", row % 2, country, {"country": country, "city": city})
        for row, (country, city) in enumerate(FIRST_EDITION)
    ]
    with monkeypatch.context() as patch:
        patch.setitem(GENERATORS, "capitals", (lambda n, seed: statements("capitals", rows), 8))
        run()
    with pytest.warns(featurestore.FeatureStoreWarning, match="first edition.*--replace"):
        assert run().status == "unchanged"
        next(Path(tmp_path).glob("entries/*/hidden.zarr/hidden/c/0/1/0")).unlink()
        assert run(repair=True).status == "repaired"
    assert groups() == 4
    assert (run(replace=True).status, groups()) == ("stored", 2)
    assert run().status == "unchanged"
