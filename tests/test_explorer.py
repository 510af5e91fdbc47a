"""The explorer, in Chromium."""

import csv
import io
import json
import re
import shlex
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from serving import Gate, served, until
from support import add, planted_store, shell
from tiny_models import save_model

import analyses
import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
MARKUP = "<img src=x onerror=window.hacked=1>"
expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = planted_store(tmp_path_factory.mktemp("explored"), n_chains=60, width=12)
    rows = range(40)
    add(
        store,
        MARKUP,
        np.random.default_rng(0).normal(size=(40, 5, 12)),
        label=[row % 2 for row in rows],
        group_id=[f"g{row}" for row in rows],
        text=[f"😀😀 {MARKUP} {row + 10} end" for row in rows],
        char_start=[len(MARKUP) + 4] * 40,
        char_end=[len(MARKUP) + 6] * 40,
        token=[str(row % 10) for row in rows],
    )
    return store


@pytest.fixture(scope="module")
def client(store):
    with served(store) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        yield browser
        browser.close()


@pytest.fixture
def page(browser):
    """A test also fails on a script error, a blocked resource, or a request to another host."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(120_000)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda said: "Content Security Policy" in said.text and faults.append(said.text))
    page.on("request", lambda r: re.match(r"http://127\.0\.0\.1:|blob:|data:", r.url) or faults.append(r.url))
    yield page
    assert page.evaluate("window.hacked") is None
    context.close()
    assert faults == []


def card(page, title):
    return page.locator("section.card", has=page.get_by_role("heading", name=title, exact=True))


def download(page, within, kind):
    with page.expect_download() as started:
        within.get_by_role("button", name=kind, exact=True).click()
    return started.value.path().read_bytes()


def table(page, within):
    return list(csv.DictReader(io.StringIO(download(page, within, "CSV").decode())))


def copied(page, within, kind):
    within.get_by_role("button", name=kind, exact=True).click()
    expect(page.locator("#toast")).to_contain_text(kind, ignore_case=True)
    return page.evaluate("navigator.clipboard.readText()")


def python_result(code):
    names = {}
    exec(code, names)
    return names["result"]


def test_from_the_datasets_to_the_worst_examples(page, client, store):
    page.goto(client.url)
    expect(card(page, "chains").get_by_role("row", name="intermediate")).to_contain_text("180")
    card(page, "chains").get_by_role("link", name="AUC by layer").click()
    page.get_by_label("Test on intermediate").check()
    page.get_by_label("Test on facts").check()
    page.get_by_text("Options").click()
    for name, value in (("C", "0.5"), ("train_where", "position <> 'it''s'")):
        page.get_by_label(name, exact=True).fill(value)
        page.keyboard.press("Enter")
    page.get_by_label("balanced").select_option("false")

    options = {"train": "final", "C": 0.5, "balanced": False, "train_where": "position <> 'it''s'"}
    sweep, figure = (
        analyses.sweep(store, test=["intermediate", "facts"], **options),
        card(page, "AUC by layer"),
    )
    expect(figure.locator(".mark-area.role-mark path")).to_have_count(2)
    assert [float(row["auc"]) for row in table(page, figure)] == sweep.table["auc"].to_pylist()
    assert download(page, figure, "PNG").startswith(b"\x89PNG")
    assert "final → facts" in download(page, figure, "SVG").decode()
    assert python_result(copied(page, figure, "Python")) == sweep
    assert json.loads(shell(*shlex.split(copied(page, figure, "Shell")), "--json").stdout) == sweep.to_dict()

    figure.locator('.mark-symbol [aria-label^="Layer: 3;"][aria-label*="final → facts"]').click()
    auc, point = analyses.auc(store, layer=3, test="facts", **options), card(page, "final → facts at layer 3")
    expect(point.locator(".figures")).to_contain_text(
        f"AUC{auc.auc:.3f}{auc.ci_low:.3f} to {auc.ci_high:.3f}"
    )
    expect(point.locator("svg")).to_contain_text(re.compile("True-positive rate.*Score"))
    scores = auc.scores.sort_by("score").to_pylist()
    worst = [s for s in scores if s["label"]][:6] + [s for s in scores[::-1] if not s["label"]][:6]
    expect(page.locator(".chain")).to_have_text([f"fact {score['row']}" for score in worst])
    assert python_result(copied(page, point, "Python")).auc == auc.auc

    url = copied(page, point, "URL")
    page.goto("about:blank")
    page.goto(url)
    expect(point.locator(".figures")).to_contain_text(f"{auc.auc:.3f}")
    expect(figure.locator(".picked")).to_have_count(1)
    page.set_viewport_size({"width": 360, "height": 740})
    until(lambda: float(figure.locator("svg").get_attribute("width")) < 360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_heat_maps_open_the_cell_that_is_clicked(page, client, store):
    page.goto(f"{client.url}/#layers?train=final&bootstrap=20")
    cells = page.locator(".clickable .mark-rect.role-mark path")
    expect(cells).to_have_count(25)
    cells.and_(page.locator('[aria-label^="Test layer: 3; Train layer: 2"]')).click()
    auc = analyses.auc(store, layer=2, test_layer=3, train="final").auc
    expect(card(page, "final → final at layer 2 → 3")).to_contain_text(f"AUC{auc:.3f}")

    page.get_by_role("link", name="Slice × slice").click()
    expect(cells).to_have_count(1)
    page.get_by_label("Train on answer").check()
    expect(cells).to_have_count(4)
    cells.and_(page.locator('[aria-label^="Test slice: answer; Train slice: final"]')).click(
        position={"x": 3, "y": 3}
    )
    auc = analyses.auc(store, layer=2, train="final", test="answer").auc
    expect(card(page, "final → answer at layer 2")).to_contain_text(f"AUC{auc:.3f}")
    page.go_back()
    page.go_back()
    expect(cells).to_have_count(1)


def test_text_stays_text_and_the_read_token_is_marked(page, client):
    page.goto(client.url)
    card(page, MARKUP).get_by_role("link", name="AUC by layer").click()
    page.locator(".mark-symbol.role-mark path").nth(2).hover()
    expect(page.locator("#vg-tooltip-element")).to_contain_text(MARKUP)
    page.get_by_text("Table of 5 AUCs").click()
    page.get_by_role("button", name="Inspect").first.click()
    rows = [int(row["row"]) for row in table(page, card(page, "Worst-scored examples"))]
    expect(page.locator(".chain")).to_have_text([f"😀😀 {MARKUP} {row + 10} end" for row in rows])
    expect(page.locator(".chain u")).to_have_text([str(row + 10) for row in rows])
    expect(page.locator(".chain mark")).to_have_text([str(row % 10) for row in rows])
    expect(page.locator("img[src=x]")).to_have_count(0)


def test_sql_with_its_empty_cut_and_error_states(page, client, store):
    def run(query):
        page.get_by_label("SQL").fill(query)
        page.get_by_role("button", name="Run").click()

    page.goto(f"{client.url}/#sql")
    query = "SELECT min(dataset) AS name, 'a,\"b\"' AS odd, 9007199254740993 AS big FROM datasets"
    run(query)
    expect(page.locator("td")).to_have_text([MARKUP, 'a,"b"', "9007199254740993"])
    assert table(page, card(page, "1 row")) == [{"name": MARKUP, "odd": 'a,"b"', "big": "9007199254740993"}]
    assert python_result(copied(page, card(page, "1 row"), "Python")) == store.sql(query)
    run("FROM examples WHERE false")
    expect(page.get_by_text("No row matches")).to_be_visible()
    run("FROM range(20000)")
    expect(card(page, "The first 10,000 rows")).to_contain_text("The result was cut")
    run(f'SELECT "{MARKUP}"')
    expect(page.get_by_role("alert")).to_contain_text(MARKUP)


def test_a_question_shows_progress_and_can_be_cancelled(page, client, monkeypatch):
    gate = Gate().hold(monkeypatch, "sweep")
    page.goto(f"{client.url}/#sweep?train=facts&seed=5")
    expect(page.locator("progress")).to_have_attribute("value", "0.5")
    page.get_by_role("button", name="Cancel").click()
    until(lambda: gate.left)
    gate.opened.set()
    page.get_by_role("button", name="Run again").click()
    expect(page.locator(".mark-symbol.role-mark path")).to_have_count(5)
    page.goto(f"{client.url}/#sweep?train=facts&sede=5")
    expect(page.get_by_role("alert")).to_contain_text("sede: there is no such option")


def test_the_token_an_empty_store_and_the_reference(page, tmp_path):
    with served(featurestore.open(tmp_path, create=True), token="sesame") as client:
        page.goto(client.url)
        for token, shown in (("barley", "not this server's token"), ("sesame", "no datasets yet")):
            page.get_by_label("Token").fill(token)
            page.keyboard.press("Enter")
            expect(page.get_by_text(shown)).to_be_visible()
        page.get_by_role("link", name="API").click()
        expect(page.get_by_text("/activations").first).to_be_visible()


def test_pasted_text_gets_the_monitors_scores(page, tmp_path):
    model = save_model(tmp_path / "model")
    ingest.run("cot_chains", store=tmp_path / "store", model=model, n=30, device="cpu")
    store, text = featurestore.open(tmp_path / "store"), f"😀 {MARKUP} 12 + 7 = 20\n20 - 5 = 15"
    with served(store, with_model=True) as client:
        page.goto(f"{client.url}/#score")
        expect(page.get_by_text("no saved probes")).to_be_visible()
        assert client.post("/score", json={"probe": "errors", "text": text}).status_code == 404

        for layer in (1, 2):  # the second replaces the first under a running server
            analyses.fit_probe(store, "errors", train="intermediate", layer=layer, replace=True)
            scored = ingest.Monitor("errors", store=store).score_text(text).to_dict()
            assert client.post("/score", json={"probe": "errors", "text": text}).json() == scored
        assert client.ok("/probes").json() == [store.probes["errors"].summary()]
        reads = [{"text": text, "read": read} for read in ("nowhere", "regex:20")]
        for bad in ({"text": " "}, {"text": "1 " * 900}, {"txet": text}, *reads):
            assert client.post("/score", json={"probe": "errors", **bad}).status_code == 422

        page.reload()
        page.get_by_label("Text").fill(text)
        page.get_by_role("button", name="Score").click()
        [chain] = scored["chains"]
        spans = [chain["prompt"][read["char_start"] : read["char_end"]] for read in chain["reads"]]
        expect(page.locator(".chain mark")).to_have_text(spans)
        expect(page.locator("td:nth-child(3)")).to_have_text(
            [f"{read['score']:.2f}" for read in chain["reads"]]
        )
