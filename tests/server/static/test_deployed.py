"""The explorer as a team runs it: on a store in S3, with a token, under a path prefix of a reverse proxy."""

import io
from contextlib import ExitStack
from urllib.parse import parse_qs, urlsplit

import numpy as np
import pyarrow as pa
import pytest
from browsing import (
    POINTS,
    behind_nginx,
    card,
    click_at,
    copied,
    csv_rows,
    download,
    enter,
    press,
    program,
    python_result,
    tab,
    watched_page,
)
from playwright.sync_api import expect
from serving import Client, Gate, served, until
from store_tools import local_s3
from support import add, planted_store

import analyses

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")]
PREFIX, TOKEN = "/lab/probes", "sesame"


@pytest.fixture(scope="module")
def store():
    with local_s3():
        yield planted_store("s3://bucket/team/store", n_chains=60, width=12)


@pytest.fixture(scope="module")
def proxied(store, tmp_path_factory):
    with (
        served(store, token=TOKEN) as client,
        behind_nginx(client.url, PREFIX, tmp_path_factory.mktemp("nginx")) as url,
    ):
        yield url


def open_a_point(page, url, store):
    page.goto(f"{url}#sweep?train=facts&layers=2-3")
    enter(page, "Token", TOKEN)
    click_at(page, page.locator(POINTS).last)
    expect(page.locator(".metrics")).to_contain_text(
        f"AUC{analyses.auc(store, train='facts', layer=3).auc:.3f}"
    )
    expect(page.locator(".chain")).to_have_count(12)


def test_results_downloads_code_and_history(page, proxied, store, monkeypatch):
    open_a_point(page, proxied, store)
    curve = card(page, "facts → facts, by layer")
    assert copied(curve, "Shell").endswith(f"--store {proxied}")
    assert copied(curve, "URL").startswith(f"{proxied}/#sweep?") and TOKEN not in copied(curve, "URL")
    assert download(curve, "PNG")[1].startswith(b"\x89PNG")
    monkeypatch.setenv("FEATURESTORE_TOKEN", TOKEN)
    assert (
        python_result(copied(curve, "Python")).cells
        == analyses.sweep(store, train="facts", layers="2-3").cells
    )
    tab(page, "Examples")
    assert [row["text"] for row in csv_rows(card(page, "Examples of facts"))] == [
        f"fact {n}" for n in range(150)
    ]
    tab(page, "History")
    expect(page.locator(".entries")).to_contain_text("evaluate: facts → facts at layer 3")
    tab(page, "Datasets")
    add(store, "later", np.ones((4, 1, 12)), label=[0, 1, 0, 1])
    expect(card(page, "later")).to_be_visible()


def test_nothing_of_the_store_is_served_without_the_token(proxied):
    with Client(proxied) as client:
        for path in ("/datasets", "/history", "/examples", "/sql?q=FROM+examples", "/show?name=facts"):
            assert "needs its token" in client.refused(401, path)


def test_the_reference_sends_only_what_was_filled_in(page, proxied, store):
    def execute(route, **values):
        block = page.locator(".opblock", has=page.locator(f'[data-path="/{route}"]'))
        block.locator(".opblock-summary-control").click()
        press(block, "Try it out")
        for name, value in values.items():
            control = block.locator(f'[data-param-name="{name}"] :is(input, select)')
            control.select_option(value) if name == "format" else control.fill(value)
        with page.expect_response(f"{proxied}/{route}?*") as answered:
            press(block, "Execute")
        return block, answered.value

    page.goto(f"{proxied}/#datasets")
    enter(page, "Token", TOKEN)
    page.get_by_role("link", name="API").click()
    for route in ("auc", "evaluate"):
        _, response = execute(route, layer="2", train="facts")
        assert parse_qs(urlsplit(response.url).query) == {"layer": ["2"], "train": ["facts"]}
        assert response.json()["value"] == analyses.auc(store, layer=2, train="facts").auc
    block, _ = execute("examples", slice="final", format="arrow")
    with page.expect_download() as started:
        block.get_by_role("link", name="Download file").click()
    assert len(pa.ipc.open_stream(io.BytesIO(started.value.path().read_bytes())).read_all()) == 60


def test_a_view_that_a_restart_broke_tries_again(page, store, tmp_path, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")
    with ExitStack() as proxy:
        with served(store, token=TOKEN) as client:
            url = proxy.enter_context(behind_nginx(client.url, PREFIX, tmp_path))
            page.goto(f"{url}/#sweep?train=facts&layers=2&seed=9")
            enter(page, "Token", TOKEN)
            until(lambda: page.evaluate("1") and gate.entered)
        expect(page.get_by_role("alert")).to_contain_text("That did not work")
        gate.opened.set()
        with served(store, token=TOKEN, port=urlsplit(client.url).port):
            expect(page.locator(POINTS)).to_have_count(1)
            expect(page.locator(".away")).to_have_count(0)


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
