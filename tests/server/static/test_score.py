"""The explorer's Score tab gives a monitor's own figures."""

import json
from urllib.parse import urlencode

import pytest
from browsing import MARKUP, card, csv_rows, enter, press, tab
from playwright.sync_api import expect
from serving import served
from tiny_models import save_model

import analyses
import featurestore
import ingest

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")


def exchange(question, reply):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]


@pytest.fixture(scope="module")
def monitored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("monitored")
    ingest.run("cot_chains", store=folder / "store", model=save_model(folder / "model"), n=30, device="cpu")
    store = featurestore.open(folder / "store")
    with served(store, with_model=True) as client:
        yield store, client


@pytest.mark.slow
def test_a_text_gets_the_scores_of_the_probe_that_is_named(page, monitored):
    def expect_scores(name):
        [chain] = ingest.Monitor(name, store=store).score_text(text).chains
        expect(page.locator("td:nth-child(3)")).to_have_text(
            [f"{read['score']:.2f}" for read in chain["reads"]]
        )
        return chain

    (store, client), text = monitored, f"😀 {MARKUP} 12 + 7 = 20\n20 - 5 = 15"
    page.goto(f"{client.url}/#score")
    expect(page.get_by_text("no saved probes")).to_be_visible()
    for name, layer in (("errors", 1), ("other", 2)):
        analyses.fit_probe(store, name, train="intermediate", layer=layer)
    page.get_by_label("Text").fill("1 " * 900)
    press(page, "Score")
    expect(page.get_by_role("alert")).to_contain_text("cannot be scored")
    page.get_by_label("Text").fill(text)
    press(page, "Try again")
    chain = expect_scores("errors")
    spans = [chain["prompt"][read["char_start"] : read["char_end"]] for read in chain["reads"]]
    expect(page.locator(".chain mark")).to_have_text(spans)

    page.get_by_label("Probe").select_option("other")
    tab(page, "Datasets")
    tab(page, "Score")
    expect_scores("other")
    rows = csv_rows(page.locator("section.card").last)
    assert [(row["probe"], row["line"]) for row in rows] == [("other", line) for line in text.splitlines()]
    analyses.fit_probe(store, "other", train="final", layer=1, replace=True)
    expect_scores("other")
    store.probes.remove("other")
    expect(page.get_by_role("alert")).to_contain_text("No probe is named 'other'")
    expect(page.locator("td")).to_have_count(0)


@pytest.fixture(scope="module")
def chats(monitored, tmp_path_factory):
    store, path = monitored[0], tmp_path_factory.mktemp("chats") / "chats.jsonl"
    rows = (
        {"messages": [{"role": "user", "content": f"Is {n} + 7 = {n + 7 + n % 2}?"}], "label": n % 2}
        | {"size": n + 0.5, "kind": "abc"[n % 3]}
        for n in range(30)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    model = store.datasets()[0]["model"]
    ingest.run(path, store=store.location, model=model, read="every", roles="user", device="cpu")
    return monitored


@pytest.mark.slow
def test_a_conversation_has_each_tokens_score_on_its_text(page, chats):
    store, client = chats
    analyses.fit_probe(store, "whole", train="chats", layer=1, aggregate="max", bootstrap=0)
    turns = [("user", f"Is {MARKUP} 5?"), ("assistant", "No 😀"), ("user", "And 2 + 2?")]
    page.goto(f"{client.url}/#score?probe=whole")
    page.get_by_label("Text").fill(turns[0][1])
    press(page, "Write a conversation")
    for number, text in enumerate(["left out", turns[1][1], turns[2][1]], 2):
        press(page, "Add a turn")
        page.get_by_label(f"Turn {number}").fill(text)
    page.get_by_role("button", name="Remove").nth(1).click()
    page.get_by_label("Role 2").select_option("assistant")
    page.get_by_label("Role 3").select_option("user")
    page.get_by_label("Turn 3").press("Control+Enter")

    messages, monitor = [{"role": r, "content": c} for r, c in turns], ingest.Monitor("whole", store=store)
    [chain] = monitor.score(messages).chains
    result = card(page, f"whole flags {int(chain['flagged'])} of 1 chain")
    expect(result.locator(".metrics")).to_contain_text(f"Score{chain['score']:.2f}")
    expect(result.locator(".turn")).to_have_text([role + text for role, text in turns])
    expect(result.locator(".chain .unscored")).to_have_text([turns[1][1]])
    shown = result.locator(".chain mark").evaluate_all(
        "all => all.map(m => [m.textContent, m.title.split(',')[0], m.matches('.above')])"
    )
    expect(result.locator(".legend .heavy")).to_contain_text("underlined")
    threshold = store.probes["whole"].threshold
    assert shown == [
        [chain["prompt"][r["char_start"] : r["char_end"]], f"score {r['score']:.2f}", r["score"] > threshold]
        for r in chain["reads"]
    ]

    enter(page, "Roles to read", "assistant")
    page.reload()
    [chain] = monitor.score(messages, roles="assistant").chains
    expect(page.locator(".metrics")).to_contain_text(f"Score{chain['score']:.2f}")
    expect(page.locator(".chain .unscored")).to_have_text([turns[0][1], turns[2][1]])
    expect(page.locator(".chain").nth(1)).to_have_text(turns[1][1])
    expect(page.get_by_label("Turn 2")).to_have_value(turns[1][1])


@pytest.mark.slow
def test_a_probe_of_classes_or_numbers_gives_its_prediction(page, chats):
    store, client = chats
    for target in ("kind", "size"):
        analyses.fit_probe(
            store, target, train="chats", layer=1, target=target, pool="mean", C=1, bootstrap=0
        )
        [chain] = ingest.Monitor(target, store=store).score_text("Is 3 odd?").chains
        page.goto(f"{client.url}/#score?probe={target}&text=Is+3+odd?")
        shown = card(page, f"Predictions of {target}").locator(".metrics strong").inner_text()
        if target == "kind":
            assert shown == chain["predicted"]
        else:
            assert float(shown) == pytest.approx(chain["predicted"], rel=1e-3)


@pytest.mark.slow
def test_another_kind_of_box_changes_neither_the_conversation_nor_its_score(page, chats):
    store, client = chats
    rows = [{"messages": exchange(f"Is {n} odd?", f"It is {n % 3}."), "label": n % 2} for n in range(30)]
    ingest.run(rows, name="replies", store=store.location, model=store.datasets()[0]["model"], device="cpu")
    analyses.fit_probe(store, "reply", train="replies", layer=1, bootstrap=0)
    monitor, said = ingest.Monitor("reply", store=store), ["Is 3 odd?", "It is."]
    shared = json.dumps([{"from": "human", "value": said[0]}, {"from": "gpt", "value": said[1]}])
    twice = "\n".join([json.dumps({"messages": exchange(*said)})] * 2)
    for text, boxes in {"\n".join(said): said, shared: said, twice: [twice]}.items():
        page.goto(f"{client.url}/#score?{urlencode({'probe': 'reply', 'text': text})}")
        scores = [f"{read.score:.2f}" for chain in monitor.score_text(text).chains for read in chain.reads]
        for button, shown in (("Write a conversation", boxes), ("Write a text", [text])):
            press(page, button)
            expect(page.locator("textarea")).to_have_count(len(shown))
            assert [box.input_value() for box in page.locator("textarea").all()] == shown
            page.get_by_title("Ctrl+Enter").click()
            expect(page.locator("td:nth-child(3)")).to_have_text(scores)
    expect(page.locator(".hint").first).to_contain_text("A high score means label 1")
