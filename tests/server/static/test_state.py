"""The explorer never shows one thing under another's name, whatever happens to the URL, the store or the server."""

import itertools
from urllib.parse import urlsplit

import numpy as np
import pytest
from browsing import (
    CELLS,
    POINTS,
    card,
    click_at,
    copied,
    csv_rows,
    enter,
    point_at,
    press,
    tab,
)
from playwright.sync_api import expect
from serving import Gate, served, until
from support import add, planted_store

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return planted_store(tmp_path_factory.mktemp("explored"), n_chains=60, width=12)


@pytest.fixture(scope="module")
def client(store):
    with served(store) as client:
        yield client


def put(store, name, seed, model="toy", layers=(0, 1)):
    hidden = np.random.default_rng(seed).normal(size=(40, 2, 4))
    add(store, name, hidden, model, settings={"replace": True, "layers": layers}, label=[0, 1] * 20)


def auc_text(store, **options):
    return f"AUC{analyses.auc(store, **options).auc:.3f}"


@pytest.mark.slow
def test_the_page_follows_the_store(page, tmp_path):
    store = featurestore.open(tmp_path, create=True)
    with served(store) as client:
        page.goto(f"{client.url}/#datasets")
        expect(page.locator("pre")).to_have_text(f"ingest run --dataset capitals --store {tmp_path}")
        put(store, "mine", 0)
        card(page, "mine").get_by_role("link", name="Probe by layer").click()
        click_at(page, page.locator(POINTS).first)
        curve, old = card(page, "mine → mine, by layer"), auc_text(store, train="mine", layer=0)
        expect(page.locator(".metrics")).to_contain_text(old)
        expect(curve).to_contain_text("store version 1")

        # No new detail comes under the old curve, even before the page's next look at the store.
        put(store, "mine", 1)
        click_at(page, curve.locator(POINTS).last)
        expect(page.locator(".metrics")).to_contain_text(auc_text(store, train="mine", layer=1))
        assert ["store version 2" in text for text in page.locator(".source").all_inner_texts()] == [True] * 2
        new = analyses.sweep(store, train="mine").table["auc"].to_pylist()
        assert [float(row["auc"]) for row in csv_rows(curve)] == new
        assert f"AUC{new[0]:.3f}" != old

        put(store, "other", 2)
        store.remove("mine")
        expect(curve.get_by_role("alert")).to_contain_text("No slice is named 'mine'")
        page.get_by_label("Train on mine").click()
        page.get_by_label("Train on other").check()
        expect(card(page, "other → other, by layer").locator(POINTS)).to_have_count(2)


@pytest.mark.slow
def test_a_link_keeps_its_model(page, tmp_path):
    store, folder = featurestore.open(tmp_path, create=True), "/srv/private/zebra"
    put(store, "mine", 0, folder)
    with served(store) as client:
        page.goto(f"{client.url}/#sweep?train=mine&at_layer=1&at_train=mine&at_test=mine")
        first = auc_text(store, train="mine", layer=1)
        expect(page.locator(".metrics")).to_contain_text(first)
        url = copied(card(page, "mine → mine, by layer"), "URL")
        assert "private" not in url + page.locator("body").inner_text()

        put(store, "mine", 1, "/srv/aardvark")
        expect(page.get_by_label("Model")).to_contain_text("aardvark")
        page.goto(f"{client.url}/#sweep?train=mine")
        expect(page.get_by_text("This link names none")).to_be_visible()
        page.goto(url)
        expect(page.locator(".metrics")).to_contain_text(first)
        store.remove("mine", model=folder)
        expect(page.get_by_text("This store has no model zebra")).to_be_visible()
        page.get_by_label("Model").select_option("aardvark")
        expect(card(page, "mine → mine, by layer").locator(POINTS)).to_have_count(2)
        page.goto(f"{client.url}/#sweep?model=aardvark&train=mine&layers=7")
        expect(page.get_by_role("alert")).to_contain_text("'mine' of aardvark holds layers 0-1")


@pytest.mark.slow
def test_slice_by_slice_opens_on_slices_that_share_a_layer(page, tmp_path):
    store, long = featurestore.open(tmp_path, create=True), "a_very_long_name_" * 5
    for seed, (name, layers) in enumerate({f"{long}1": (10, 20), "b": (3, 4), f"{long}2": (20, 30)}.items()):
        put(store, name, seed, layers=layers)
    with served(store) as client:
        page.goto(f"{client.url}/#datasets")
        expect(card(page, f"{long}1").locator("dl")).to_contain_text("Layers10, 20Width4")
        tab(page, "Slice × slice")
        matrix = card(page, "Slice × slice at layer 20")
        expect(matrix.locator(CELLS)).to_have_count(4)
        assert {f"{long}1", f"{long}2"} <= set(matrix.locator(".role-axis-label text").all_text_contents())
        assert page.locator(".pick > span").evaluate_all(
            "all => all.every(s => s.scrollWidth <= s.clientWidth)"
        )


@pytest.mark.slow
def test_back_and_the_tabs_lose_nothing(page, client):
    page.goto(f"{client.url}/#sweep?train=facts&bootstrap=0")
    page.get_by_label("Train on facts").uncheck()
    page.get_by_label("Train on chains:answer").check()
    page.go_back()
    expect(page.get_by_text("Choose a slice")).to_be_visible()
    expect(page.locator(":checked[type=checkbox]")).to_have_count(0)

    page.goto(f"{client.url}/#sweep?train=final&test=answer&test=facts&layers=1-2&bootstrap=0")
    tab(page, "Layer × layer")
    expect(card(page, "chains:final → chains:answer, layer × layer").locator(CELLS)).to_have_count(4)
    tab(page, "Slice × slice")
    expect(card(page, "Slice × slice at layer 3").locator(CELLS)).to_have_count(2)
    tab(page, "SQL")
    page.get_by_label("SQL").fill("SELECT 'not yet run'")
    tab(page, "By layer")
    page.reload()
    curves = card(page, "chains:final → chains:answer, facts, by layer")
    expect(curves.locator(POINTS)).to_have_count(4)
    assert "yet" not in copied(curves, "URL")
    tab(page, "SQL")
    expect(page.get_by_label("SQL")).to_have_value("SELECT 'not yet run'")
    expect(page.get_by_text("edited since the result below")).to_be_visible()


@pytest.mark.slow
def test_copy_takes_an_option_that_was_just_typed(page, client):
    page.goto(f"{client.url}/#sweep?train=facts&layers=2")
    page.get_by_text("Options").first.click()
    expect(page.locator("vega-figure svg")).to_have_count(1)
    page.get_by_label("C", exact=True).fill("0.5")
    assert "--C 0.5 " in copied(card(page, "facts → facts, by layer"), "Shell")


@pytest.mark.slow
def test_a_point_is_closed_when_its_query_changes(page, client):
    url = f"{client.url}/#sweep?train=facts&bootstrap=0&at_layer=2&at_train=facts&at_test=facts"
    curve, point = card(page, "facts → facts, by layer"), page.locator(".point")
    page.goto(f"{url}&layers=2")
    page.get_by_text("Options").first.click()
    for change in (
        lambda: enter(page, "C", "0.5"),
        lambda: page.get_by_label("balanced").select_option("false"),
        lambda: page.goto(f"{url}&layers=3"),  # whose chart lacks the point
    ):
        expect(point.locator(".metrics")).to_be_visible()
        change()
        expect(point).to_have_count(0)
        expect(curve.locator(POINTS)).to_have_count(1)
        expect(point).to_have_count(0)
        page.go_back()


@pytest.mark.slow
def test_the_states_of_a_point_are_those_of_its_rows_and_layer(page, client):
    page.goto(f"{client.url}/#projection?slices=facts&layer=1")
    tab(page, "By layer")
    expect(card(page, "facts → facts, by layer")).to_be_visible()  # a tab opens on the dataset that is open
    page.get_by_label("Test on chains:answer").check()
    page.get_by_text("Options").first.click()
    for name, value in {"bootstrap": "0", "layers": "2", "test_where": "row < 200"}.items():
        enter(page, name, value)
    click_at(page, card(page, "facts → chains:answer, by layer").locator(POINTS))
    page.get_by_role("link", name="See the states").click()
    assert [int(row["row"]) for row in csv_rows(card(page, "chains:answer at layer 2"))] == [
        *range(4, 200, 5)
    ]


@pytest.mark.slow
def test_a_link_keeps_its_dataset(page, tmp_path):
    def put_finals(name, seed):
        hidden = np.random.default_rng(seed).normal(size=(80, 1, 4))
        parts = {"label": [0, 0, 1, 1] * 20, "position": ["final", "answer"] * 40}
        add(store, name, hidden, settings={"replace": True}, **parts)

    store = featurestore.open(tmp_path, create=True)
    put_finals("mine", 0)
    links = {
        "sweep?train=final&bootstrap=0": "mine:final → mine:final, by layer",
        "projection?slices=final": "mine:final at layer 0",
        "examples?slice=final": "Examples of mine:final",
    }
    with served(store) as client:
        seen = {}
        for bare, title in links.items():
            page.goto(f"{client.url}/#{bare}")
            seen[title] = copied(card(page, title), "URL"), csv_rows(card(page, title))
        put_finals("another", 1)
        for title, (url, rows) in seen.items():
            page.goto("about:blank")
            page.goto(url)
            assert csv_rows(card(page, title)) == rows
            expect(page.locator(".away")).to_have_count(0)
        for bare, words in zip(links, ["fits several datasets"] * 2 + ["Choose a dataset"], strict=True):
            page.goto("about:blank")
            page.goto(f"{client.url}/#{bare}")
            expect(page.get_by_text(words)).to_be_visible()

        put_finals("mine", 2)
        page.goto(url)
        expect(page.get_by_text("The data has changed since this link was made")).to_be_visible()
        store.remove("mine")
        page.goto(seen["mine:final at layer 0"][0])
        expect(page.get_by_role("alert")).to_contain_text("No dataset is named 'mine'")


@pytest.mark.slow
def test_a_click_opens_the_point_that_the_tooltip_names(page, client):
    """At layer 0 the states are constant, so both curves have their point in one place."""
    page.goto(f"{client.url}/#sweep?train=final&test=final&test=facts&layers=0,2&bootstrap=0")
    points, opened = card(page, "chains:final → chains:final, facts, by layer").locator(POINTS), set()
    expect(points).to_have_count(4)
    for place, down in itertools.product(range(4), (2, -2)):
        point_at(page, points.nth(place), down=down)
        series, layer = page.locator(".tip:visible dd").all_inner_texts()[:2]
        page.mouse.down()
        page.mouse.up()
        expect(page.locator(".point h2").first).to_have_text(f"{series} at layer {layer}")
        opened.add((series, layer))
    assert len(opened) == 3


@pytest.mark.slow
def test_a_query_shows_progress_and_can_be_cancelled(page, client, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")
    page.goto(f"{client.url}/#sweep?train=facts&seed=5")
    expect(page.locator("progress")).to_have_attribute("value", "0.5")
    press(page, "Cancel")
    until(lambda: gate.left == 1)
    press(page, "Run again")
    until(lambda: page.evaluate("1") and gate.entered == 2)
    tab(page, "Datasets")
    until(lambda: gate.left == 2)
    page.goto(f"{client.url}/#sweep?train=facts&sede=5")
    expect(page.get_by_role("alert")).to_contain_text("sede: there is no such option")
    page.goto(f"{client.url}/#score")
    expect(page.get_by_text("serve --with-model")).to_be_visible()


@pytest.mark.slow
def test_a_new_token_is_asked_for_in_the_open_view(page, store):
    with served(store, token="sesame") as client:
        page.goto(f"{client.url}/#sql?q=SELECT+42+AS+n")
        enter(page, "Token", "barley")
        expect(page.get_by_role("alert")).to_contain_text("not this server's token")
        enter(page, "Token", "sesame")
        expect(page.locator("td")).to_have_text("42")
    expect(page.get_by_text("The server did not answer")).to_be_visible()
    with served(store, token="wheat", port=urlsplit(client.url).port):
        enter(page, "Token", "wheat")
        expect(page.locator("td")).to_have_text("42")
