"""A repeated ingest changes nothing: not on another day either."""

import datetime

import numpy as np
import pytest
from chat_tools import tokenizer_with, turn
from store_tools import command, write_lines
from tiny_models import load, plain_states, relative_error, save_model
from transformers.utils import chat_template_utils

import analyses
import featurestore
import ingest
from featurestore import ConflictError, InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")

ASK = turn("user", "12 + 7?")
CHAT = [
    ASK,
    turn("assistant", "<think>12</think>18"),
    ASK,
    turn("assistant", "<think>12 + 7</think>It is 19."),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return {name: save_model(folder / name, tokenizer=tokenizer_with(name)) for name in ("qwen3", "llama3_2")}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(rows, model, **options):
    return ingest.run(rows, model=model, **{"name": "d", "device": "cpu", **options})


def stored(column):
    return featurestore.open().sql(f"SELECT {column} FROM datasets WHERE dataset = 'd'")[0][0].as_py()


def prompts():
    return featurestore.open().sql("SELECT prompt FROM chains")["prompt"].to_pylist()


def test_reasoning_is_stored_as_a_plain_pass_gives_it_and_selected_by_where(models):
    run([{"messages": CHAT, "label": 1}], models["qwen3"], read="every", drop="reasoning")
    store = featurestore.open()
    assert relative_error(store.select("d").array(), plain_states(store, "d", *load(models["qwen3"]))) < 1e-4
    tokens = store.select("d", where="reasoning").meta["token"]
    assert "".join(tokens.to_pylist()) == "12 + 7"


def move_clock(monkeypatch, days):
    class Later(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return super().now(tz) + datetime.timedelta(days=days)

    monkeypatch.setattr(chat_template_utils, "datetime", Later)


@pytest.mark.slow
def test_another_day_repeats_reuses_repairs_and_scores_alike(models, monkeypatch, tmp_path):
    model = models["llama3_2"]
    rows = [
        {"messages": [turn("user", f"{n} + 7?"), turn("assistant", f"It is {n}")], "label": n % 2}
        for n in range(20)
    ]
    run(rows, model, chat_date="2030-05-06")
    run(rows[:2], model, name="default")
    analyses.fit_probe("store", name="p", train="d", layer=2, bootstrap=0)
    move_clock(monkeypatch, 400)
    assert run(rows, model).status == "unchanged"
    assert run(rows[:1], model, name="part").computed_chains == 0
    assert {prompt.partition("Today Date: ")[2][:11] for prompt in prompts()} == {
        "06 May 2030",
        "01 Jan 2026",
    }
    with pytest.raises(ConflictError, match="prompt"):
        run(rows, model, chat_date="2030-05-07")
    store = featurestore.open()
    expected = store.probes["p"].score(store.select("d").array(layer=2))
    assert np.allclose(ingest.score(rows, probe="p", device="cpu").table["score"], expected, atol=1e-3)
    next((tmp_path / "store" / stored("zarr_path")).glob("hidden/c/0/0/*")).write_bytes(b"damaged")
    assert run(rows, model, repair=True).status == "repaired"


def test_a_dry_run_shows_whole_prompts(models, tmp_path):
    rows = [
        {"id": name, "prompt": "Lodz\x1b is in", "completion": " Peru.", "label": 0} for name in ("a", "b")
    ]
    (shown,) = run(rows, models["qwen3"], dry_run=True, show_prompt="b", read="every").prompts
    assert shown == {"chain_id": "b", "prompt": "Lodz\x1b is in Peru.", "marked": "Lodz\x1b is in⟦ Peru.⟧"}
    write_lines(tmp_path / "rows.jsonl", rows)
    flags = ["--dataset", "rows.jsonl", "--model", models["qwen3"], "--dry-run", "--show-prompt", "all"]
    assert command("ingest", "run", *flags).stdout.count("Lodz\\x1b is in ⟦Peru.⟧\n") == 2
    with pytest.raises(NotFoundError, match="one of: a, b"):
        run(rows, models["qwen3"], dry_run=True, show_prompt="c")
    with pytest.raises(InputError, match="--dry-run"):
        run(rows, models["qwen3"], show_prompt="a")


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_a_probe_of_pairs_scores_its_file_and_plain_text_as_it_was_trained(models, chat):
    rows = [{"q": f"{n} + 1?\n", "yes": f"It is {n + 1}", "no": f"It is {n}"} for n in range(10)]
    layout = {"pair": "yes,no", "text": "q"}
    run(rows, models["qwen3"], chat=chat, **layout)
    analyses.fit_probe("store", name="p", train="d", layer=2, bootstrap=0)
    store, monitor = featurestore.open(), ingest.Monitor("p", device="cpu")
    expected = store.probes["p"].score(store.select("d").array(layer=2))
    assert np.allclose(monitor.score(rows, **layout).table["score"], expected, atol=1e-3)
    assert np.allclose(monitor.score("0 + 1?\nIt is 1").table["score"], expected[:1], atol=1e-3)
