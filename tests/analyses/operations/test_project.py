"""`project`, and results as DataFrames."""

import json

import numpy as np
import pytest
from serving import served
from sklearn.decomposition import PCA
from sklearn.preprocessing import StandardScaler
from store_tools import command
from support import add
from target_stores import places

import analyses
import featurestore
from featurestore.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture
def store(tmp_path):
    return places(tmp_path / "store")


def points(result):
    return result.to_pandas()[["x", "y"]].to_numpy()


@pytest.mark.parametrize("width", [12, 200])
def test_components_equal_scikit_learns(tmp_path, width):
    store = places(tmp_path, width=width)
    states = store.select().array(2).astype(float)
    result, model = analyses.project(store, slice="places", layer=2), PCA(2, svd_solver="full")
    assert points(result) == pytest.approx(model.fit_transform(states))
    assert [result.axes[0].x_share, result.axes[0].y_share] == pytest.approx(model.explained_variance_ratio_)
    scaled = analyses.project(store, slice="places", layer=2, standardize=True)
    assert points(scaled) == pytest.approx(model.fit_transform(StandardScaler().fit_transform(states)))


def test_components_of_one_slice_draw_another(store):
    more = np.random.default_rng(1).normal(size=(9, 3, 12)).astype("float32")
    add(store, "more", more, label=[0, 1, 0] * 3)
    model = PCA(2, svd_solver="full").fit(store.select("places").array(2).astype(float))
    result = analyses.project(store, slice="more", fit_on="places", layer=2)
    assert points(result) == pytest.approx(model.transform(more[:, 2]))
    assert analyses.project(store, slice="more,places", layer=2).shape == "dataset"


@pytest.mark.parametrize("target", ["label", "north"])
def test_along_a_probe(store, target):
    probe, states = (
        analyses.fit_probe(store, "p", train="places", layer=2, target=target),
        store.select().array(2).astype(float),
    )
    result, unit = (
        analyses.project(store, slice="places", probe="p"),
        probe.direction / np.linalg.norm(probe.direction),
    )
    assert points(result)[:, 0] == pytest.approx(probe.score(states).ravel())
    assert points(result)[:, 1] == pytest.approx(
        PCA(1, svd_solver="full").fit_transform(states - np.outer(states @ unit, unit))[:, 0]
    )
    assert result.warning_codes == ["trained_rows_drawn"]


def test_layers_colour_shape_and_text(store, tmp_path):
    result = analyses.project(store, slice="places", layer="0-2", color="north", shape="kind", max_points=50)
    frame, chart = result.to_pandas(), result.plot().to_dict()
    assert frame.groupby("layer").size().tolist() == [50] * 3 and result.warning_codes == ["rows_sampled"]
    assert frame["color"].equals(frame["north"]) and frame["shape"].equals(frame["kind"])
    assert all(
        text.startswith(f"Place {row} ") for text, row in zip(frame["text"], frame["row"], strict=True)
    )
    assert not points(result)[:50].any()  # a constant layer
    assert all(words in json.dumps(chart) for words in ("Layer 0", "Layer 2", frame["text"][0], "viridis"))
    flags = ["--slice=places", "--layer=2", "--color=kind", f"--store={store.location}"]
    command("featurestore", "project", *flags, "--plot", tmp_path / "map.svg")
    assert "bee" in (tmp_path / "map.svg").read_text()


@pytest.mark.slow
def test_a_server_draws_the_probe_that_is_saved_now(store):
    with served(store) as client:
        remote = featurestore.open(client.url)
        for target in ("label", "kind = 'dog'"):
            analyses.fit_probe(store, "p", train="places", layer=2, target=target, replace=True)
            ours, theirs = (analyses.project(own, slice="places", probe="p") for own in (store, remote))
            assert theirs.table.to_pylist() == ours.table.to_pylist()
        assert remote.select("places").to_pandas().equals(store.select("places").to_pandas())


def test_refusals(store):
    analyses.fit_probe(store, "kind", train="places", layer=2, target="kind")
    for options, cause in (
        ({}, "Give layer"),
        ({"probe": "kind"}, "4 outputs"),
        ({"layer": 2, "where": "row < 2"}, "three rows"),
    ):
        with pytest.raises(InputError, match=cause):
            analyses.project(store, slice="places", **options)


def test_fields_of_extra_are_typed_columns(tmp_path):
    store = featurestore.open(tmp_path, create=True)
    fields = {
        "count": [1, None, 3],
        "share": [0.5, 2, None],
        "ok": [True, None, False],
        "tags": [["a"], [], None],
        "x": ["a", "b", "c"],
    }
    add(store, "d", np.eye(3), label=[0, 1, None], **fields)
    frame = store.select("d").to_pandas()
    assert [str(frame[name].dtype) for name in ("label", "count", "share", "ok")] == [
        "Int32",
        "Int64",
        "float64",
        "boolean",
    ]
    assert frame["count"].sum() == 4 and frame["tags"].tolist() == fields["tags"]
    assert analyses.project(store, slice="d", layer=0).to_pandas()["extra.x"].tolist() == fields["x"]
