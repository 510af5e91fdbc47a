"""The explorer never shows one thing under another's name, whatever happens to the URL, the store or the server."""

import io
import itertools
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import pytest
from browsing import (
    CELLS,
    POINTS,
    behind_nginx,
    card,
    click_at,
    copied,
    csv_rows,
    download,
    enter,
    point_at,
    press,
    program,
    tab,
    watched_page,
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
        page.goto(client.url)
        expect(page.get_by_text("no datasets yet")).to_be_visible()
        put(store, "mine", 0)
        card(page, "mine").get_by_role("link", name="Probe by layer").click()
        click_at(page, page.locator(POINTS).first)
        curve, old = card(page, "mine → mine, by layer"), auc_text(store, train="mine", layer=0)
        expect(page.locator(".figures")).to_contain_text(old)
        expect(curve).to_contain_text("store version 1")

        # No new detail comes under the old curve, even before the page's next look at the store.
        put(store, "mine", 1)
        click_at(page, curve.locator(POINTS).last)
        expect(page.locator(".figures")).to_contain_text(auc_text(store, train="mine", layer=1))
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
        expect(page.locator(".figures")).to_contain_text(first)
        url = copied(card(page, "mine → mine, by layer"), "URL")
        assert "private" not in url + page.locator("body").inner_text()

        put(store, "mine", 1, "/srv/aardvark")
        expect(page.get_by_label("Model")).to_contain_text("aardvark")
        page.goto(f"{client.url}/#sweep?train=mine")
        expect(page.get_by_text("This link names none")).to_be_visible()
        page.goto(url)
        expect(page.locator(".figures")).to_contain_text(first)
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
        page.goto(client.url)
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
    page.get_by_label("Train on answer").check()
    page.go_back()
    expect(page.get_by_text("Choose a slice")).to_be_visible()
    expect(page.locator(":checked[type=checkbox]")).to_have_count(0)

    page.goto(f"{client.url}/#sweep?train=final&test=answer&test=facts&layers=1-2&bootstrap=0")
    tab(page, "Layer × layer")
    expect(card(page, "final → answer, layer × layer").locator(CELLS)).to_have_count(4)
    tab(page, "Slice × slice")
    expect(card(page, "Slice × slice at layer 3").locator(CELLS)).to_have_count(2)
    tab(page, "SQL")
    page.get_by_label("SQL").fill("SELECT 'not yet run'")
    tab(page, "By layer")
    page.reload()
    curves = card(page, "final → answer, facts, by layer")
    expect(curves.locator(POINTS)).to_have_count(4)
    assert "yet" not in copied(curves, "URL")
    tab(page, "SQL")
    expect(page.get_by_label("SQL")).to_have_value("SELECT 'not yet run'")
    expect(page.get_by_text("edited since the result below")).to_be_visible()


@pytest.mark.slow
def test_copy_takes_an_option_that_was_just_typed(page, client):
    page.goto(f"{client.url}/#sweep?train=facts&layers=2&at_layer=2&at_train=facts&at_test=facts")
    page.get_by_text("Options").first.click()
    for value, title in (("0.5", "facts → facts, by layer"), ("0.25", "facts → facts at layer 2")):
        expect(page.locator("vega-figure svg")).to_have_count(2)
        page.get_by_label("C", exact=True).fill(value)
        assert f"--C {value} " in copied(card(page, title), "Shell")


@pytest.mark.slow
def test_a_click_opens_the_point_that_the_tooltip_names(page, client):
    """At layer 0 the states are constant, so both curves have their point in one place."""
    page.goto(f"{client.url}/#sweep?train=final&test=final&test=facts&layers=0,2&bootstrap=0")
    points, opened = card(page, "final → final, facts, by layer").locator(POINTS), set()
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
def test_a_question_shows_progress_and_can_be_cancelled(page, client, monkeypatch):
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


@pytest.fixture(scope="module")
def proxied(store, tmp_path_factory):
    with (
        served(store, token="sesame") as client,
        behind_nginx(client.url, "/lab/probes", tmp_path_factory.mktemp("nginx")) as url,
    ):
        yield url


def open_a_point(page, url, store):
    page.goto(f"{url}#sweep?train=facts&layers=2-3")
    enter(page, "Token", "sesame")
    click_at(page, page.locator(POINTS).last)
    expect(page.locator(".figures")).to_contain_text(auc_text(store, train="facts", layer=3))
    expect(page.locator(".chain")).to_have_count(12)


@pytest.mark.slow
def test_the_explorer_and_the_reference_behind_a_proxy(page, proxied, store):
    open_a_point(page, proxied, store)
    assert copied(card(page, "facts → facts, by layer"), "Shell").endswith(f"--store {proxied}")
    assert download(card(page, "facts → facts, by layer"), "PNG")[1].startswith(b"\x89PNG")
    page.get_by_role("link", name="API").click()
    sql = store.sql("SELECT position, count(*) AS n FROM examples GROUP BY 1")
    for route, rows in (("sql", len(sql)), ("examples", len(store.select("final")))):
        block = page.locator(".opblock", has=page.locator(f'[data-path="/{route}"]'))
        block.locator(".opblock-summary-control").click()
        press(block, "Try it out")
        block.locator('[data-param-name="format"] select').select_option("arrow")
        press(block, "Execute")
        with page.expect_download() as started:
            block.get_by_role("link", name="Download file").click()
        assert len(pa.ipc.open_stream(io.BytesIO(started.value.path().read_bytes())).read_all()) == rows


@pytest.mark.slow
def test_firefox(playwright, proxied, store):
    # Its own background requests go to our proxy, which refuses them, and so never leave this machine.
    offline = {"network.proxy.type": 1, "network.dns.disabled": True}
    for kind in ("http", "ssl"):
        offline |= {
            f"network.proxy.{kind}": "127.0.0.1",
            f"network.proxy.{kind}_port": urlsplit(proxied).port,
        }
    browser = playwright.firefox.launch(
        channel="moz-firefox", executable_path=program("firefox-esr", "firefox"), firefox_user_prefs=offline
    )
    with browser, watched_page(browser.new_context()) as page:
        open_a_point(page, f"{proxied}/", store)
        tab(page, "SQL")
        page.get_by_label("SQL").fill("SELECT 9007199254740993 AS big")
        press(page, "Run")
        expect(page.locator("td")).to_have_text(["9007199254740993"])
