"""Each view of the explorer shows the numbers that Python gives."""

import json
import re
import shlex

import numpy as np
import psutil
import pytest
from browsing import (
    CELLS,
    MARKUP,
    POINTS,
    card,
    click_at,
    copied,
    csv_rows,
    download,
    enter,
    figures,
    point_at,
    press,
    python_result,
    tab,
)
from playwright.sync_api import expect
from serving import ENDLESS, served, until
from support import add, planted_store, shell
from tiny_models import save_model

import analyses
import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = planted_store(tmp_path_factory.mktemp("explored"), n_chains=60, width=12)
    rng, rows = np.random.default_rng(0), range(60)
    add(
        store,
        MARKUP,
        rng.normal(size=(60, 5, 12)),
        label=[row % 2 for row in rows],
        group_id=[f"g{row}" for row in rows],
        text=[f"😀😀 {MARKUP} {row + 10} end" for row in rows],
        char_start=[len(MARKUP) + 4] * 60,
        char_end=[len(MARKUP) + 6] * 60,
        token=[str(row % 10) for row in rows],
    )
    responses = ["Paris", "=Lyon", "it's", ""]
    add(
        store,
        "answers",
        rng.normal(size=(8, 5, 12)),
        label=[0, 0, 1, 1, 1, 1, None, None],
        position=["response_start", "response"] * 4,
        text=[f"Capital? {response}" for response in responses for _ in "12"],
        logprob=[-10, -10, -2, -2, -0.5, -0.5, -9, -9],
        response_text=[response for response in responses for _ in "12"],
        reference=["Paris"] * 8,
        cut_off=[response == "it's" for response in responses for _ in "12"],
    )
    return store


@pytest.fixture(scope="module")
def client(store):
    with served(store, sql_seconds=600, workers=1) as client:
        yield client


@pytest.mark.slow
def test_from_the_datasets_to_the_worst_examples(page, client, store):
    page.goto(f"{client.url}/#datasets")
    expect(card(page, "chains").get_by_role("row", name="intermediate")).to_contain_text("180")
    card(page, "chains").get_by_role("link", name="Probe by layer").click()
    page.get_by_label("Test on chains:intermediate").check()
    page.get_by_label("Test on facts").check()
    page.get_by_text("Options").click()
    enter(page, "C", "0.5")
    enter(page, "train_where", "position <> 'it''s'")
    page.get_by_label("balanced").select_option("false")

    options = {
        "model": "toy",
        "train": "chains:final",
        "C": 0.5,
        "balanced": False,
        "train_where": "position <> 'it''s'",
    }
    sweep = analyses.sweep(store, test=["chains:intermediate", "facts"], **options)
    curves = card(page, "chains:final → chains:intermediate, facts, by layer")
    assert [float(row["auc"]) for row in csv_rows(curves)] == sweep.table["auc"].to_pylist()
    name, svg = download(curves, "SVG")
    assert all(word in svg.decode() for word in ("chains:final → facts", "layers 0-4", "toy"))
    assert python_result(copied(curves, "Python")) == sweep
    assert json.loads(shell(*shlex.split(copied(curves, "Shell")), "--json").stdout) == sweep.to_dict()

    best = max((cell for cell in sweep.cells if cell.test == "facts"), key=lambda cell: cell.auc)
    expect(curves).to_contain_text(
        f"chains:final → facts: best at layer {best.layer}, with AUC {best.auc:.3f}"
    )
    expect(curves.locator(f'svg .best[aria-label^="Layer: {best.layer};"]')).to_have_count(2)
    curves.get_by_text("Table of 10 values").click()
    press(curves, "AUC")
    falling = sorted(sweep.table["auc"].to_pylist(), reverse=True)
    expect(curves.locator("td:nth-child(4)")).to_have_text([f"{value:.3f}" for value in falling])

    click_at(
        page, curves.locator('.mark-symbol [aria-label^="Layer: 3;"][aria-label*="chains:final → facts"]')
    )
    auc, point = (
        analyses.auc(store, layer=3, test="facts", **options),
        card(page, "chains:final → facts at layer 3"),
    )
    expect(point.locator(".metrics")).to_contain_text(figures(auc.auc, auc.ci_low, auc.ci_high))
    expect(point.locator("svg")).to_contain_text(re.compile("True-positive rate.*Score"))
    scores = auc.scores.sort_by("score").to_pylist()
    worst = [s for s in scores if s["label"]][:6] + [s for s in scores[::-1] if not s["label"]][:6]
    expect(page.locator(".chain")).to_have_text([f"fact {score['row']}" for score in worst])
    assert python_result(copied(point, "Python")).auc == auc.auc

    url = copied(point, "URL")
    page.goto("about:blank")
    page.goto(url)
    expect(point.locator(".metrics")).to_contain_text(f"{auc.auc:.3f}")
    expect(curves.locator(".picked")).to_have_count(1)
    page.set_viewport_size({"width": 360, "height": 740})
    until(lambda: float(curves.locator("svg").get_attribute("width")) < 360)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.goto(url.replace("C=0.5", "C=0.4"))
    assert download(curves, "SVG")[0] != name


@pytest.mark.slow
def test_heat_maps_open_the_cell_that_is_clicked(page, client, store):
    page.goto(f"{client.url}/#layers?train=final&bootstrap=20")
    click_at(page, page.locator(f'{CELLS}[aria-label^="Test layer: 3; Train layer: 2"]'))
    auc = analyses.auc(store, layer=2, test_layer=3, train="final").auc
    expect(card(page, "chains:final → chains:final at layer 2 → 3")).to_contain_text(f"AUC{auc:.3f}")

    tab(page, "Slice × slice")
    page.get_by_label("Train on chains:answer", exact=True).check()
    click_at(
        page, page.locator(f'{CELLS}[aria-label^="Test slice: chains:answer; Train slice: chains:final"]')
    )
    auc = analyses.auc(store, layer=2, train="final", test="answer").auc
    expect(card(page, "chains:final → chains:answer at layer 2")).to_contain_text(f"AUC{auc:.3f}")
    page.go_back()
    page.go_back()
    expect(card(page, "Slice × slice at layer 2").locator(CELLS)).to_have_count(1)


@pytest.mark.slow
def test_the_refit_interval_controls_and_a_fair_layer(page, client, store):
    options = {"train": "facts", "bootstrap": 100, "folds": 3, "interval": "test"}
    page.goto(f"{client.url}/#sweep?train=facts&layers=2-3&bootstrap=100&folds=3&interval=test")
    press(page, "Choose the layer fairly")
    fair = analyses.auc(store, layer="cv", layers="2-3", **options)
    expect(page.locator(".metrics")).to_contain_text(figures(fair.auc, fair.ci_low, fair.ci_high))
    press(page, "Open")
    press(page, "Run controls")
    for row in analyses.controls(store, layer=2, **options).table.to_pylist():
        line = (
            card(page, "Controls for facts → facts at layer 2").get_by_role("row", name=row["control"]).last
        )
        expect(line).to_contain_text(figures(row["value"], row["low"], row["high"]))
    page.go_back()
    press(page, "Count the training rows too")
    refit = analyses.auc(store, layer=2, **options | {"interval": "refit"})
    expect(page.locator(".metrics")).to_contain_text(figures(refit.auc, refit.ci_low, refit.ci_high))
    expect(card(page, "facts → facts at layer 2")).to_contain_text("interval=refit")


@pytest.mark.slow
def test_text_stays_text_and_the_read_token_is_marked(page, client):
    page.goto(f"{client.url}/#datasets")
    card(page, MARKUP).get_by_role("link", name="Probe by layer").click()
    point_at(page, page.locator(POINTS).nth(2))
    expect(page.get_by_role("tooltip")).to_contain_text(MARKUP)
    page.get_by_text("Table of 5 values").click()
    page.get_by_role("button", name="Inspect").first.click()
    rows = [
        int(row["row"]) for row in csv_rows(card(page, f"Worst examples of {MARKUP} → {MARKUP} at layer 0"))
    ]
    expect(page.locator(".chain")).to_have_text([f"😀😀 {MARKUP} {row + 10} end" for row in rows])
    expect(page.locator(".chain u")).to_have_text([str(row + 10) for row in rows])
    expect(page.locator(".chain mark")).to_have_text([str(row % 10) for row in rows])
    expect(page.locator("img[src=x]")).to_have_count(0)


@pytest.fixture
def reads(tmp_path):
    """A served store whose chains are each read at a sign, at the mean of two tokens, and at a line break."""
    spans = [{"start": start, "end": end} for start, end in ((3, 4), (4, 6), (6, 7))]
    rows = [{"text": f"{chain:03}=34\n.", "label": chain % 2, "spans": spans} for chain in range(30)]
    model = save_model(tmp_path / "model")
    ingest.run(rows, name="reads", store=tmp_path / "store", model=model, read="mean", device="cpu")
    with served(store := featurestore.open(tmp_path / "store")) as client:
        yield store, client


@pytest.mark.slow
def test_a_chain_is_marked_where_its_score_came_from(page, reads):
    store, client = reads
    url = f"{client.url}/#sweep?train=reads&layers=1&at_layer=1&at_train=reads&at_test=reads"
    own = analyses.auc(store, train="reads", layer=1).scores["score"].to_numpy().reshape(30, 3)
    page.goto(f"{url}&aggregate=max")
    rows = [int(row["row"]) for row in csv_rows(card(page, "Worst examples of reads → reads at layer 1"))]
    steps = [own[row // 3].argmax() for row in rows]
    assert ([row % 3 for row in rows], set(steps)) == (steps, {0, 1, 2})
    marks = page.locator(".chain mark")
    assert marks.all_text_contents() == [["=", "34", "\n"][step] for step in steps]
    assert all(mark.bounding_box()["width"] > 5 for mark in marks.all())
    expect(page.locator(".examples li").nth(steps.index(1))).to_contain_text("mean of 2 tokens")
    page.goto(f"{url}&aggregate=mean")
    expect(marks).to_have_text(["=", "34", ""] * 12)
    expect(page.locator(".examples li").first).to_contain_text("mean of 3 scores")


@pytest.mark.slow
def test_examples_with_their_responses_and_grades(page, client):
    page.goto(f"{client.url}/#datasets")
    card(page, "answers").get_by_role("link", name="Examples").click()
    expect(page.locator("td:nth-child(2)")).to_have_text(["right", "wrong", "wrong", "ungraded"])
    expect(page.locator("td:nth-child(4)")).to_have_text(["Paris", "=Lyon", "it's cut off", ""])
    enter(page, "Search", "IT'S")
    expect(page.locator(".chain")).to_have_text(["Capital? it's"])
    enter(page, "where", "referense = 1")
    expect(page.get_by_role("alert")).to_contain_text("no column 'referense'. Did you mean 'reference'?")
    expect(page.get_by_role("alert")).not_to_contain_text(re.compile("Binder|SELECT"))
    enter(page, "where", "")
    enter(page, "Search", "")
    page.get_by_label("Label").select_option("ungraded")
    expect(page.locator("td:nth-child(1)")).to_have_text(["7"])
    page.goto(f"{client.url}/#examples?dataset=facts")
    page.get_by_role("button", name="Next").first.click()
    expect(page.locator(".chain")).to_have_text([f"fact {row}" for row in range(50, 100)])
    assert [row["text"] for row in csv_rows(card(page, "Examples of facts"))] == [
        f"fact {n}" for n in range(150)
    ]
    page.get_by_label("Label").select_option("1")
    assert [int(row["row"]) for row in csv_rows(card(page, "Examples of facts"))] == [*range(1, 150, 2)]


@pytest.mark.slow
def test_sql_shows_values_as_they_are(page, client, store):
    def run(query, button="Run"):
        page.get_by_label("SQL").fill(query)
        press(page, button)

    page.goto(f"{client.url}/#sql")
    values = {"name": MARKUP, "odd": 'a,"b"', "big": "9007199254740993", "long": "-1.234567890123456789012"}
    query = "SELECT min(dataset) AS name, '{odd}' AS odd, {big} AS big, {long} AS long FROM datasets".format(
        **values
    )
    run(query)
    expect(page.locator("td")).to_have_text(list(values.values()))
    assert csv_rows(card(page, "1 row")) == [values]
    assert python_result(copied(card(page, "1 row"), "Python")) == store.sql(query)
    run("SELECT unnest([NULL, 'nan', '-inf', '10', '9'])::DOUBLE AS x")
    press(page, "x")
    expect(page.locator("td")).to_have_text(["10.0", "9.0", "-inf", "NULL", "nan"])
    assert [row["x"] for row in csv_rows(card(page, "5 rows"))] == ["", "nan", "-inf", "10.0", "9.0"]
    run("SELECT unnest(['=1+1', ' ＠x']) AS x")
    assert [row["x"] for row in csv_rows(card(page, "2 rows"))] == ["'=1+1", "' ＠x"]
    run("SELECT DISTINCT logprob FROM examples WHERE logprob < -1 ORDER BY logprob")
    expect(page.locator("td")).to_have_text(["-10.0", "-9.0", "-2.0"])
    run("SELECT min(extra ->> 'logprob') FROM examples")
    expect(page.get_by_text("The column logprob is a number")).to_be_visible()
    run("FROM range(20000)")
    expect(card(page, "The first 10,000 rows")).to_contain_text("The result was cut")

    run("SELECT iiiiiiii FROM examples wher WWWW")
    line, marker = page.locator(".failure pre").inner_text().splitlines()[-2:]
    assert line[marker.index("^") :] == "WWWW"
    expect(page.locator(".failure pre")).to_have_css("font-family", re.compile("monospace"))
    run("FROM examples WHERE false", "Try again")
    expect(page.get_by_text("No row matches")).to_be_visible()
    assert page.url.endswith("#sql?q=FROM+examples+WHERE+false")

    # The server has one worker, and would give this query ten minutes.
    run(ENDLESS)
    until(
        lambda: any(
            own.children() for own in psutil.Process().children() if "server.sandbox.child" in own.cmdline()
        )
    )
    press(page, "Cancel")
    run("SELECT 7")
    expect(page.locator("td")).to_have_text("7")


@pytest.mark.slow
@pytest.mark.parametrize("layers", ["2", "2-3", "0-4"])
def test_no_axis_repeats_a_label(page, client, layers):
    page.goto(f"{client.url}/#sweep?train=facts&bootstrap=0&layers={layers}")
    expect(page.locator(POINTS).first).to_be_visible()
    axes = [axis.locator("text").all_text_contents() for axis in page.locator(".role-axis-label").all()]
    assert [str(layer) for layer in range(int(layers[0]), int(layers[-1]) + 1)] in axes
    assert all(len(set(labels)) == len(labels) for labels in axes)


@pytest.mark.slow
def test_a_search_passes_over_the_template(page, tmp_path):
    said = ["Paris", "Rome", "Oslo"]
    rows = [{"question": f"Capital {row}?", "answer": "Paris", "said": said[row]} for row in range(3)]
    options = {"store": tmp_path / "store", "model": save_model(tmp_path / "model"), "device": "cpu"}
    ingest.generate(rows, name="quiz", response="said", template="Italy: Rome\n{text}", **options)
    with served(featurestore.open(options["store"])) as client:
        page.goto(f"{client.url}/#examples?search=rome")
        expect(page.locator("td:nth-child(4)")).to_have_text(["Rome"])
        expect(page.locator(".chain")).to_contain_text("Italy")
