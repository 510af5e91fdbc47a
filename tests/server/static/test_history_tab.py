"""A past result is shown as it was, and says when its data has changed."""

import re

import numpy as np
import pytest
from browsing import MARKUP, POINTS, card, copied, csv_rows, download, figures, press, python_result, tab
from playwright.sync_api import expect
from serving import served
from support import add
from target_stores import places

import analyses
import featurestore

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def put(store, seed):
    hidden = np.random.default_rng(seed).normal(size=(40, 2, 4))
    add(store, MARKUP, hidden, "/srv/private/zebra", settings={"replace": True}, label=[0, 1] * 20)


@pytest.mark.slow
def test_a_past_result_is_as_it_was(page, tmp_path):
    store = featurestore.open(tmp_path / "store", create=True)
    put(store, 0)
    old = analyses.auc(store, train=MARKUP, layer=1, C=0.5)
    with served(store) as client:
        page.goto(f"{client.url}/#history")
        page.locator(".entries a", has_text="C=0.5").click()
        past = card(page, f"auc: {MARKUP} → {MARKUP} at layer 1")
        assert python_result(copied(past, "Python")).matches
        press(past, "Replay and compare")
        expect(page.locator(".verdict")).to_contain_text("The numbers match")
        assert len(store.history()) == 1
        (tmp_path / "past.png").write_bytes(download(past, "PNG")[1])
        assert analyses.replay(store, tmp_path / "past.png").matches

        put(store, 1)
        expect(page.locator(".verdict")).to_contain_text("The numbers differ")
        expect(past.locator(".notice").first).to_contain_text("of zebra has changed")
        expect(past.locator(".metrics")).to_contain_text(figures(old.auc, old.ci_low, old.ci_high))
        assert "private" not in page.locator("body").inner_text()
        past.get_by_role("link", name="Run it on the present data").click()
        new = analyses.auc(store, train=MARKUP, layer=1, C=0.5)
        expect(page.locator(".point .metrics")).to_contain_text(figures(new.auc, new.ci_low, new.ci_high))
        tab(page, "History")
        page.get_by_label("Data since").select_option("changed")
        expect(page.locator(".entries a", has_not_text="data changed")).to_have_count(0)
        expect(page.locator(".entries a").last).to_contain_text(f"AUC {old.auc:.3f}")


@pytest.mark.slow
def test_each_kind_of_query_opens_and_can_be_run_again(page, tmp_path):
    store, asked = places(tmp_path), {"train": "places", "bootstrap": 20}
    sweep = analyses.sweep(store, target="north", C=1, layers="1-2", **asked)
    compared = analyses.compare(store, layer=[1, 2], **asked)
    analyses.project(store, slice="places", layer=[1, 2])
    probe = analyses.fit_probe(store, "ants", layer=2, **asked)
    analyses.apply_probe(store, probe, test="places")
    with served(store) as client:

        def opened(operation):
            page.goto(f"{client.url}/#history?operation={operation}")
            page.locator(".entries a", has_text=re.compile(rf"^\s*{operation}\b")).last.click()
            expect(page.locator(".stack .body .submit")).to_be_visible()
            return page.locator(".stack .card")

        assert float(csv_rows(opened("compare"))[-1]["value"]) == compared.difference
        expect(opened("apply")).to_contain_text(
            re.compile("apply with ants.*the history does not keep", re.S)
        )
        opened("project").get_by_role("link", name="present data").click()
        expect(card(page, "places at layers 1,2").locator(POINTS)).to_have_count(320)
        values = [cell.value for cell in sweep.cells]
        assert [float(row["value"]) for row in csv_rows(opened("sweep"))] == values
        n_recorded = len(store.history())
        page.get_by_role("link", name="present data").click()
        assert [float(row["value"]) for row in csv_rows(card(page, "places → places, by layer"))] == values
        assert len(store.history()) == n_recorded
