"""A dataset's page leads with its labels and its verdict."""

import re

import numpy as np
import pytest
from browsing import card, copied, csv_rows, enter, press, python_result, tab
from playwright.sync_api import expect
from serving import Gate, served
from support import add

import analyses
import featurestore
from featurestore.writing.baseline_scores import Scores, add_scores

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")]
N = 240
LABELS = np.r_[0, 1, np.random.default_rng(9).permutation(N - 4) % 2, 0, 1]


def states(seed, strength):
    """Layer 0 is noise, and layer 1 holds the label."""
    hidden = np.random.default_rng(seed).normal(size=(N, 2, 4))
    hidden[:, 1, 0] += strength * LABELS
    return hidden


def put_answers(store, seed=0):
    """Graded answers, of which the last two have no grade."""
    noise = np.random.default_rng(seed).normal(size=N)
    columns = {
        "label": [*LABELS[:-2].tolist(), None, None],
        "chain_id": range(N),
        "text": [f"Riddle {row}? Guess" for row in range(N)],
        "response_text": ["Guess"] * N,
        "reference": [f"Key {row}" for row in range(N)],
        "grade_note": [None] * (N - 2) + ["cut_off"] * 2,
        "logprob": noise - 0.5 * LABELS,
        "rater": np.roll(noise, 1) + LABELS,
    }
    add(
        store,
        "riddles",
        np.repeat(states(seed, 4), 2, axis=0),
        settings={"replace": True},
        position=["response_start", "response"] * N,
        **{name: [value for value in values for _ in "12"] for name, values in columns.items()},
    )


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = featurestore.open(tmp_path_factory.mktemp("audited"), create=True)
    put_answers(store)
    add(store, "easy", states(1, -2), label=LABELS, logprob=-10.0 * LABELS + np.arange(N) / N)
    add(store, "bare", states(2, 4), label_means="unknown", label=LABELS)
    return store


@pytest.fixture(scope="module")
def client(store):
    with served(store) as client:
        yield client


def test_the_first_screen_has_the_labels_the_verdict_and_the_baselines(page, client, store, monkeypatch):
    audit, across = (analyses.audit(store, train="response", test=test) for test in (None, "easy"))
    Gate().hold(monkeypatch, "audit")  # so they can only come from the history
    page.set_viewport_size({"width": 1366, "height": 768})
    page.goto(client.url)
    labels, verdict = page.locator(".shares > div"), page.locator(".verdict")
    expect(labels).to_contain_text(["119 wrong", "119 right", "2 ungraded"])
    expect(labels.first.locator("dd")).to_have_text(["Riddle 1?", "Guess", "Key 1"])
    expect(labels.last).to_contain_text("cut off")
    together, lifted = (audit.others[f"baselines {name}"].auc for name in ("combined", "with the probe"))
    expect(verdict).to_contain_text(re.compile(f"Yes:.*from {together:.3f} to {lifted:.3f}"))
    expect(verdict).to_contain_text(re.compile("high score means a wrong answer.*2 unlabelled rows", re.S))
    for name in audit.cost:
        auc, low, high = dict((audit.detectors | audit.others)[name]).values()
        expect(page.locator(f'[data-key="{name}"]')).to_contain_text(f"{auc:.3f} {low:.3f} to {high:.3f}")
    expect(page.locator('[data-key="confidence"]')).to_contain_text("the probe is better")
    elsewhere, [row] = card(page, "Does it hold on other data?"), across.transfers.to_pylist()
    expect(elsewhere.locator('[data-key="easy"]')).to_contain_text(
        re.compile(f"reversed.*{row['auc']:.3f}", re.S)
    )
    assert [float(line["ceiling"]) for line in csv_rows(elsewhere)] == [row["ceiling"]]
    parts = [labels.first, verdict, page.locator(".compared").first]
    tops = [part.bounding_box()["y"] for part in (*parts, elsewhere, card(page, "Change the audit"))]
    assert tops == sorted(tops)
    page.evaluate("scrollTo(0, 0)")
    for part in parts:
        expect(part).to_be_in_viewport(ratio=1)
    rows = csv_rows(card(page, "Is a probe of riddles:response worth having?"))
    assert {(row["verdict"], float(row["gain"])) for row in rows} == {("beyond_baselines", audit.gain.value)}

    page.set_viewport_size({"width": 360, "height": 740})
    page.evaluate("scrollTo(0, 0)")
    for part in (*page.locator("nav a").all(), verdict.locator(".answer")):
        expect(part).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    tab(page, "History")
    expect(page.locator(".entries")).to_contain_text("beyond baselines, AUC")
    page.locator(".entries a", has_text="→ easy").click()
    expect(page.locator('[data-key="easy"]')).to_contain_text("reversed")


def test_a_layer_and_a_baseline_that_are_chosen_are_used(page, client):
    page.goto(f"{client.url}/#audit?train=riddles:response&baseline=rater&layers=1&bootstrap=100")
    result = card(page, "Is a probe of riddles:response worth having?")
    for layer, answer in ((1, "Yes"), (0, "No|Too early")):
        page.locator(".narrow select").first.select_option(str(layer))
        audit = python_result(copied(result, "Python"))
        assert (audit.layers, audit.query["baseline"]) == ([layer], ["rater"])
        expect(result.locator('[data-key="probe"]')).to_contain_text(f"{audit.detectors['probe'].auc:.3f}")
        expect(result.locator(".answer strong")).to_have_text(re.compile(answer))
        [fifth] = [point for point in audit.cascade if point["share"] == 0.2]
        expect(result.locator(".cascade")).to_contain_text(f"to rater gives AUC {fifth['auc']:.3f}")


def test_other_datasets_get_other_answers(page, client):
    page.goto(f"{client.url}/#audit?train=easy&layers=1&bootstrap=100")
    expect(page.locator(".answer")).to_contain_text(re.compile("No:.*the model's confidence alone 1.000"))
    press(page, "Test on 1 other dataset")
    expect(page.locator('[data-key="riddles:response"]')).to_contain_text("reversed")
    page.get_by_label("Dataset").first.select_option("bare")
    expect(page.locator(".answer")).to_contain_text(re.compile("Perhaps:.*no baseline"))
    expect(page.locator(".verdict")).to_contain_text("A high score means label 1")
    tab(page, "Examples")
    expect(card(page, "Examples of bare")).to_be_visible()


def test_the_labels_are_those_of_the_audits_rows_and_target(page, client):
    url = f"{client.url}/#audit?train=riddles:response&layers=1&bootstrap=100"
    page.goto(f"{url}&train_where=row >= 200")
    wrong = LABELS[100:-2].sum()
    shares = page.locator(".shares > div")
    expect(shares).to_contain_text([f"{wrong} wrong", f"{138 - wrong} right", "2 ungraded"])
    expect(shares.first).to_contain_text(f"Riddle {100 + LABELS[100:].argmax()}?")
    shares.first.get_by_role("link").click()
    expect(card(page, "Examples of riddles:response")).to_contain_text(f"of {wrong} rows")

    page.goto(f"{url}&flip=riddles")
    expect(page.locator(".verdict")).to_contain_text("A high score means a right answer.")
    page.goto(url)
    enter(page, "target", "row < 120")
    expect(page.locator(".verdict")).to_contain_text("That is so for 60 of 240 rows.")
    expect(page.locator(".labelled")).to_contain_text("predicts row < 120")
    expect(shares).to_have_count(0)
    page.goto(f"{client.url}/#audit?train=riddles&layers=1&bootstrap=100")
    expect(page.locator(".labelled")).to_contain_text(re.compile("rows are counted.*238 wrong", re.S))


def test_a_probe_that_is_named_is_also_the_one_that_is_tested_elsewhere(page, client):
    page.goto(f"{client.url}/#audit?train=easy&test=riddles:response&layers=1&bootstrap=100")
    page.locator(".options summary").click()
    menu = page.locator(".options select", has=page.locator("option[value=logistic]"))
    expect(menu).to_have_value("")
    menu.select_option("logistic")
    elsewhere = card(page, "Does it hold on other data?")
    expect(elsewhere.locator(".source")).to_contain_text("probe=logistic")
    expect(elsewhere.locator(".opening")).to_contain_text("the choice is logistic")


def test_baselines_that_cost_tokens_or_skip_rows(page, tmp_path):
    store, noise = featurestore.open(tmp_path, create=True), np.random.default_rng(3).normal(size=(3, N))
    for name, logprob in (("judged", {"logprob": noise[0]}), ("alone", {})):
        add(store, name, states(3, 1.5), label=LABELS, **logprob)
        scores = Scores({"model": "judge"}, 90, {"judge_score": (0.1 + 0.8 * LABELS).tolist()})
        add_scores(store.snapshot(), store.snapshot().find(name, "toy"), "judge", scores)
    partial = np.where(np.arange(N) % 4, noise[1], np.nan)
    add(store, "gaps", states(4, 8), model="other", label=LABELS, rater=partial)
    options = {"layers": [1], "bootstrap": 100}
    with served(store) as client:
        for name, beats in (("judged", "beats every free baseline"), ("alone", "needs no extra tokens")):
            auc = analyses.audit(store, model="toy", train=name, **options).detectors["probe"].auc
            page.goto(f"{client.url}/#audit?model=toy&train={name}&layers=1&bootstrap=100")
            expect(page.locator(".answer")).to_have_text(
                f"To save cost: the probe {beats}, with AUC {auc:.3f}, but adds little to the baselines: "
                "a judge reaches 1.000, for 90 extra tokens a row."
            )
            expect(page.locator(".cascade strong")).to_have_text("Cascade.")

        page.get_by_label("Model").first.select_option("other")
        expect(card(page, "Is a probe of gaps worth having?")).to_be_visible()
        page.goto(f"{page.url}&baseline=rater")
        gain = analyses.audit(store, model="other", train="gaps", baseline="rater", **options).gain.value
        expect(page.locator(".answer")).to_contain_text(f"adds {gain:.3f} to their AUC on the rows that")
        expect(page.locator(".verdict")).to_contain_text("no score for: 25.0% for rater")
        expect(page.locator(".cascade strong")).to_have_text("A cascade does not help.")


def test_a_recorded_audit_stands_only_for_its_own_query_and_data(page, tmp_path, monkeypatch):
    store = featurestore.open(tmp_path, create=True)
    add(store, "mine", states(0, 4), label=LABELS)
    analyses.audit(store, train="mine")
    add(store, "mine", states(1, 4), settings={"replace": True}, label=LABELS)
    analyses.audit(store, train="mine", layers=[0])
    Gate().hold(monkeypatch, "audit")
    with served(store) as client:
        page.goto(client.url)
        expect(page.locator("progress[value='0.5']")).to_be_visible()
        expect(page.locator(".verdict")).to_have_count(0)
