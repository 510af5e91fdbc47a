"""The explorer on classes, numbers and whole chains, and its pictures of the states."""

import re

import numpy as np
import pytest
from browsing import POINTS, card, click_at, copied, csv_rows, enter, figures, point_at, press, python_result
from chain_stores import add_chains
from playwright.sync_api import expect
from serving import served
from support import add
from target_stores import places

import analyses

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
ASKED = {"train": "places", "bootstrap": 50}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return places(tmp_path_factory.mktemp("places"))


@pytest.fixture(scope="module")
def client(store):
    with served(store) as client:
        yield client


def open_the_best(page, client, store, target, metric):
    page.goto(f"{client.url}/#sweep?train=places&bootstrap=50")
    enter(page, "target", target)
    result = analyses.evaluate(store, layer=2, target=target, **ASKED)
    expect(page.locator("div.best")).to_contain_text(f"best at layer 2, with {metric} {result.value:.3f}")
    press(page, "Open")
    for name, own in result.metrics.items():
        if "[" not in name:
            expect(page.locator(".metrics")).to_contain_text(
                f"{figures(own.value, own.ci_low, own.ci_high)}chance {result.chance_levels[name]:.3f}"
            )
    worst = csv_rows(card(page, "Worst examples of places → places at layer 2"))
    return result, [int(row["row"]) for row in worst]


@pytest.mark.slow
def test_classes(page, client, store):
    result, worst = open_the_best(page, client, store, "kind", "accuracy")
    wrong = [row for row in result.scores.to_pylist() if row["label"] != row["predicted"]]
    wrong.sort(key=lambda row: row["score"][result.names.index(row["label"])])
    assert worst == [row["row"] for row in wrong[:12]]
    expect(page.locator(".examples strong").first).to_have_text(
        "{label}, predicted as {predicted}".format(**wrong[0])
    )
    counts = [str(count) for row in result.confusion for count in row if count]
    expect(page.locator(".point .mark-text.role-mark text")).to_have_text(counts)
    press(page, "Run controls")
    controls = card(page, "Controls for places → places at layer 2")
    expect(controls.locator("tr").nth(1)).to_contain_text(
        figures(result.value, result.ci_low, result.ci_high)
    )
    expect(controls.locator("th").nth(1)).to_have_text("Accuracy")


@pytest.mark.slow
def test_numbers(page, client, store):
    result, worst = open_the_best(page, client, store, "north,east", "R²")
    true, predicted = (np.array(result.scores[name].to_pylist()) for name in ("label", "score"))
    errors = np.linalg.norm((predicted - true) / true.std(axis=0), axis=1)
    assert worst == result.scores["row"].to_numpy()[np.argsort(-errors)[:12]].tolist()
    point = card(page, "places → places at layer 2")
    expect(point.locator(POINTS)).to_have_count(2 * len(true))
    expect(point.locator(".source")).to_contain_text("probe=ridge · C=cv")

    # 1 is the usual default, but not that for a number.
    page.get_by_text("Options").first.click()
    enter(page, "C", "1")
    press(page, "Open")
    fixed = analyses.evaluate(store, layer=2, target="north,east", C=1, **ASKED)
    expect(point.locator(".source")).to_contain_text("C=1")
    again = python_result(copied(point, "Python"))
    assert (again.query["C"], again.value) == (1, fixed.value)


@pytest.mark.slow
def test_a_projection_shows_the_text_of_the_point_under_the_pointer(page, client, store):
    page.goto(f"{client.url}/#projection")
    enter(page, "color", "kind")
    enter(page, "Layers, of 0–2", "1,2")
    picture = card(page, "places at layers 1,2")
    expect(picture.locator(POINTS)).to_have_count(320)
    points = analyses.project(store, slice="places", layer="1,2", color="kind").points
    assert python_result(copied(picture, "Python")).points == points
    assert [float(row["x"]) for row in csv_rows(picture)] == points["x"].to_pylist()

    rightmost = max((p for p in points.to_pylist() if p["layer"] == 2), key=lambda p: p["x"])
    across = picture.locator(POINTS).evaluate_all("all => all.map(p => p.getBoundingClientRect().x)")
    mark = picture.locator(POINTS).nth(160 + int(np.argmax(across[160:])))
    point_at(page, mark)
    expect(page.locator(".tip:visible dd").first).to_have_text(rightmost["text"])
    click_at(page, mark)
    expect(page.locator(".listing .chain")).to_have_text([rightmost["text"]])

    analyses.fit_probe(store, "ants", train="places", layer=2, bootstrap=0)
    page.go_back()
    page.get_by_label("Horizontal axis").select_option("ants")
    expect(card(page, "places at layer 2").locator("svg")).to_contain_text("Score of probe ants")


@pytest.mark.slow
def test_a_pooled_chain_is_counted_as_one_and_has_no_token_marked(page, client, store):
    add_chains(store, n=40, lengths=(3, 6), shift=1)
    page.goto(f"{client.url}/#sweep?train=chats&pool=mean&layers=1&at_layer=1&at_train=chats&at_test=chats")
    auc = analyses.auc(store, train="chats", layer=1, pool="mean")
    expect(page.locator(".metrics")).to_contain_text(figures(auc.auc, auc.ci_low, auc.ci_high))
    expect(page.locator(".metrics")).to_contain_text("Tested chains40")
    expect(page.locator(".examples li", has_text="scored as a whole")).to_have_count(12)


@pytest.mark.slow
def test_a_projection_draws_rows_without_a_colour_and_far_outliers(page, client, store):
    hidden = np.random.default_rng(0).normal(size=(60, 1, 12))
    hidden[7] *= 1e4
    add(
        store,
        "stray",
        hidden,
        label=[0, 1] * 30,
        size=[None if row % 3 == 0 else row / 7 for row in range(60)],
    )
    page.goto(f"{client.url}/#projection?slices=stray&color=size")
    picture = card(page, "stray at layer 0")
    expect(picture.locator("svg")).to_contain_text(re.compile("at the edge: 1.*in grey: 20"))
    points = picture.locator(POINTS).evaluate_all(
        "all => all.map(p => [p.getAttribute('fill'), p.getAttribute('stroke'), p.getBoundingClientRect().x])"
    )
    fills, strokes, across = zip(*points, strict=True)
    assert (len(points), fills.count("#999999"), strokes.count("black")) == (60, 20, 1) and all(fills)
    frame = picture.locator("svg").bounding_box()
    assert frame["x"] < min(across) < max(across) < frame["x"] + frame["width"]
    assert np.subtract(*np.percentile(across, [75, 25])) > 50  # pixels
