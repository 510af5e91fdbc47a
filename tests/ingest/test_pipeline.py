"""`ingest run` from end to end, on tiny models."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from serving import served
from store_tools import command, files, put, write_lines
from tiny_models import load, make_tokenizer, plain_states, relative_error, save_lora, save_model

import featurestore
import ingest
from featurestore import ConflictError, FeatureStoreWarning, InputError, NotFoundError
from ingest.models import loading
from ingest.options import RunOptions


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_weights(monkeypatch):
    """Call it, and from then on loading weights fails the test."""
    return lambda: monkeypatch.setattr(loading, "load_model", lambda *_: pytest.fail("weights were loaded"))


def rows(n, start=0, flip=0):
    return [{"text": f"{i} is {i % 7}", "label": (i + flip) % 2} for i in range(start, start + n)]


def run(data, model=None, **options):
    named = {} if isinstance(data, str | Path) else {"name": "d"}
    return ingest.run(data, model=model, **{"device": "cpu", **named, **options})


def error_of(dataset, model, tokenizer=None, layers=slice(None), **tokenizing):
    store = featurestore.open()
    wanted = plain_states(store, dataset, *((model, tokenizer) if tokenizer else load(model)), **tokenizing)
    return relative_error(store.select(dataset).array(), wanted[:, layers])


@pytest.mark.parametrize("read", ["span", "step-end", "last", "every", "mean", r"regex:[-+]"])
def test_every_read_rule_stores_the_plain_states(tiny, read):
    run("cot_chains", tiny, n=12, read=read, batch_tokens=100)
    assert error_of("cot_chains", tiny) < 1e-4


def test_a_repeat_keeps_new_labels_and_replace_brings_back_the_old(tiny, no_weights):
    def labels():
        return store.select("d").meta["label"].to_pylist()

    run(rows(4), tiny)
    store = featurestore.open()
    store.relabel("d", {"chain_id": store.select("d").meta["chain_id"], "label": [1, 1, 0, 0]})
    assert run(rows(4), tiny).status == "unchanged"
    next(Path().glob("store/entries/*/hidden.zarr/hidden/c/0/1/0")).unlink()
    assert (run(rows(4), tiny).status, labels(), store.verify()) == ("repaired", [1, 1, 0, 0], [])
    no_weights()
    assert (run(rows(4), tiny, replace=True).status, labels()) == ("stored", [0, 1, 0, 1])


def test_the_command_fills_the_catalog(tiny):
    done = command(
        "ingest",
        "run",
        "--dataset",
        "cot_chains",
        "--model",
        tiny,
        "--n",
        170,
        "--layers",
        "0,2",
        "--dtype",
        "float32",
    )
    assert "examples/s" in done.stderr and "Label 1 means error" in done.stderr
    assert error_of("cot_chains", tiny, layers=[0, 2]) < 1e-4  # four blocks, with chains across their edges
    query = """SELECT position, count(*)::INT, bool_and(prompt[char_start + 1 : char_end] SIMILAR TO '\\d\\d')
        FROM examples JOIN chains USING (chain_id) GROUP BY 1 ORDER BY 1"""
    found = [tuple(row.values()) for row in featurestore.open().sql(query).to_pylist()]
    assert found == [("answer", 170, True), ("final", 170, True), ("intermediate", 510, True)]


@pytest.mark.slow
def test_a_model_of_the_papers_shape_gives_29_by_3584(tmp_path):
    settings = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8, "intermediate_size": 8}
    model = save_model(tmp_path / "qwen", "qwen2", decoder_layers=28, width=3584, **settings)
    run("capitals", model, n=20)
    store = featurestore.open()
    assert store.select().array().shape == (20, 29, 3584)
    assert error_of("capitals", model) < 1e-4
    with served(store) as client:
        assert client.ok("/auc", layer=27, train="capitals").json()["n_test"] == 20
        assert featurestore.open(client.url).select().array(layer=28).shape == (20, 3584)


@pytest.mark.slow
def test_chats_and_token_ids_from_files(tiny, tmp_path):
    turns = [
        [{"role": "user", "content": f"{i} + 1?"}, {"role": "assistant", "content": f"It is {i}."}]
        for i in range(4)
    ]
    run(
        write_lines(tmp_path / "chats.jsonl", [{"messages": m, "label": 1} for m in turns]),
        tiny,
        read="every",
    )
    assert error_of("chats", tiny, add_special_tokens=False) < 1e-4
    assert "".join(featurestore.open().select("chats").meta["token"].to_pylist()).startswith(
        "It is 0.It is 1."
    )
    ids = make_tokenizer()("Solve step by step.").input_ids
    run(
        write_lines(
            tmp_path / "ids.jsonl", [{"input_ids": ids, "spans": [{"start": 1, "end": 3, "label": 1}]}]
        )
    )
    assert error_of("ids", tiny, add_special_tokens=False) < 1e-4


@pytest.mark.slow
def test_an_adapter_is_applied_and_makes_another_model(tiny, tmp_path):
    import peft

    adapter = save_lora(tmp_path / "lora", tiny)
    result = run(rows(6), tiny, adapter=adapter)
    base, tokenizer = load(tiny)
    assert error_of("d", base, tokenizer) > 0.01
    adapted = peft.PeftModel.from_pretrained(base, adapter)
    assert error_of("d", adapted, tokenizer) < 1e-4
    assert run(rows(6), name="again").reused_chains == 6  # the store's model has the adapter too
    run(rows(6), adapted, name="loaded", device=None)
    assert error_of("loaded", adapted, tokenizer) < 1e-4
    plain = run(rows(6), tiny)
    assert (plain.computed_chains, result.model) == (6, f"{plain.model}+lora")
    save_lora(adapter, tiny, seed=1)
    assert run(rows(6), tiny, adapter=adapter, replace=True).computed_chains == 6


def test_a_loaded_model_runs_without_dropout_and_is_left_as_it_was(tmp_path):
    folder = save_model(tmp_path / "gpt2", "gpt2")
    model, _ = load(folder)
    run(rows(6), model.train(), device=None)
    assert model.training
    assert error_of("d", folder) < 1e-4
    assert run(rows(6), model, device=None).status == "unchanged"
    model.transformer.h[0].mlp.c_fc.bias.data += 1
    assert run(rows(6), model, device=None, replace=True).computed_chains == 6


def test_a_model_with_hooks_is_a_model_of_its_own(tiny):
    model, shift = load(tiny)[0], [1.0]

    def ingested(name, **options):
        result = run(rows(6), model, device=None, name=name, layers="2", **options)
        return result.computed_chains, featurestore.open("store").select(name).array(layer=2)

    base = ingested("base")
    model.model.layers[1].mlp.register_forward_hook(lambda _, args, output: output + shift[0])
    with pytest.raises(InputError, match="model_name="):
        ingested("steered")
    assert np.allclose(ingested("steered", model_name="pushed")[1], base[1] + 1, atol=1e-4)
    assert len({row["weights_id"] for row in featurestore.open("store").datasets()}) == 2
    shift[0] = 2.0
    assert np.allclose(ingested("more", model_name="pushed")[1], base[1] + 2, atol=1e-4)
    with pytest.raises(ConflictError, match="replace=True"):
        ingested("steered", model_name="pushed")
    assert np.allclose(ingested("steered", model_name="pushed", replace=True)[1], base[1] + 2, atol=1e-4)


def test_a_repeat_loads_no_weights_and_writes_nothing(tiny, no_weights):
    run(rows(10), tiny)
    before = files("store")
    no_weights()
    for options in ({}, {"batch_tokens": 7}, {"replace": True}, {"device": None}, {"layers": "0-3"}):
        assert run(rows(10), **options).status == "unchanged"
    for data, options in [(rows(11), {}), (rows(10, flip=1), {}), (rows(10), {"layers": "1"})]:
        with pytest.raises(ConflictError, match="--replace"):
            run(data, **options)
    assert files("store") == before


@pytest.mark.slow
def test_only_new_chains_are_computed(tiny, capsys):
    run(rows(300), tiny)
    grown = rows(5, 1000) + rows(290)[::-1] + rows(15, 300)
    result = run(grown, replace=True)
    assert (result.computed_chains, result.reused_chains) == (20, 290)
    assert "Computed 20 chains and reused 290" in capsys.readouterr().err
    assert error_of("d", tiny) < 1e-4


def test_new_labels_names_and_fewer_layers_need_no_model(tiny, no_weights):
    run(rows(10), tiny)
    no_weights()
    states = featurestore.open().select("d").array()
    run(rows(10, flip=1), replace=True)
    run(rows(10)[::-1], name="other", layers="1,3")
    assert featurestore.open().select("d").meta["label"].to_pylist() == [1, 0] * 5
    np.testing.assert_array_equal(featurestore.open().select("other").array(), states[::-1, [1, 3]])


@pytest.mark.parametrize(
    "change",
    [
        {"template": "Q: {text}"},
        {"dtype": "bfloat16"},
        {"chat": True},
        {"site": "mlp"},
        {"read": "mean"},
        {"layers": "1-3"},
    ],
)
def test_other_settings_reuse_nothing(tiny, change):
    run(rows(6), tiny, layers="1,2")
    assert run(rows(6), replace=True, **{"layers": "1,2", **change}).reused_chains == 0


@pytest.mark.slow
def test_new_weights_or_a_new_tokenizer_in_the_same_folder_reuse_nothing(tmp_path):
    folder = save_model(tmp_path / "model")
    run(rows(6), folder)
    stat = os.stat(f"{folder}/model.safetensors")
    for change in ({"seed": 1}, {"seed": 1, "tokenizer": make_tokenizer(bos=False)}):
        save_model(folder, **change)
        os.utime(f"{folder}/model.safetensors", ns=(stat.st_atime_ns, stat.st_mtime_ns))
        with pytest.raises(ConflictError):
            run(rows(6))
        assert run(rows(6), replace=True).reused_chains == 0
        assert error_of("d", folder) < 1e-4


def test_weights_that_change_during_a_run_are_refused(tmp_path, monkeypatch):
    folder, load_model = save_model(tmp_path / "model"), loading.load_model
    monkeypatch.setattr(
        loading, "load_model", lambda *given: save_model(folder, seed=1) and load_model(*given)
    )
    with pytest.raises(InputError, match="not those that this run began with"):
        run(rows(6), folder)


@pytest.mark.slow
def test_repair_recomputes_only_the_damaged_blocks(tiny):
    run(rows(600), tiny)
    store = featurestore.open()
    clean, chunks = store.select().array(), Path("store", store.datasets()[0]["zarr_path"], "hidden/c")
    (chunks / "2/1/0").write_bytes((chunks / "2/1/0").read_bytes()[:-1])
    (chunks / "2/3/0").unlink()
    (chunks.parent / "zarr.json").unlink()
    next(Path("store").glob("entries/*/examples.parquet")).write_bytes(b"")
    Path("store/catalog.duckdb").unlink()  # or the next one would take the damaged table's rows from it
    with pytest.warns(FeatureStoreWarning, match="catalog is stale"):
        assert run(rows(600), name="healthy", layers="1").reused_chains == 0
        store.remove("healthy")
    result = run(rows(600), repair=True)
    assert (result.status, result.computed_chains, store.verify()) == ("repaired", 600 - 512, [])
    assert relative_error(featurestore.open().select().array(), clean) < 1e-4


@pytest.mark.slow
def test_a_dry_run_shows_the_tokens_and_touches_nothing(tiny, tmp_path):
    unloadable = shutil.copytree(tiny, tmp_path / "model")
    (unloadable / "model.safetensors").write_bytes(b"")
    arguments = ["run", "--dataset", "cot_chains", "--model", unloadable, "--n", 60, "--dtype", "float32"]
    shown = command("ingest", *arguments, "--dry-run").stdout
    result = json.loads(command("ingest", *arguments, "--dry-run", "--json").stdout)
    assert not Path("store").exists()
    assert "⟦" in shown and "on disk" in shown
    assert "cannot be downloaded or loaded" in command("ingest", *arguments, ok=False).stderr
    run("cot_chains", tiny, n=60)
    assert [row["token"] for row in result["tokens"]] == featurestore.open().select().meta[
        "token"
    ].to_pylist()
    on_disk = sum(len(data) for key, data in files("store").items() if "/hidden/c/" in key)
    assert result["disk_bytes"] == pytest.approx(on_disk, rel=0.5)


def test_bad_rows_are_listed_at_once_or_skipped_and_recorded(tiny, tmp_path):
    lines = [
        *rows(3),
        {"text": "7 " * 600, "label": 1},
        {"text": "", "label": 0},
        {"text": "\ud83d", "label": 1},
    ]
    path = write_lines(tmp_path / "mine.jsonl", lines)
    with pytest.raises(InputError, match=r"(?s)3 rows.*line 4: it has \d+ tokens.*512.*line 5.*line 6"):
        run(path, tiny)
    with pytest.warns(FeatureStoreWarning, match="Skipped"):
        assert run(path, tiny, skip_bad=True).n_examples == 3
    skipped = json.loads(command("featurestore", "show", "mine", "--json").stdout)["skipped"]
    assert [row["origin"] for row in skipped] == [f"mine.jsonl line {line}" for line in (4, 5, 6)]


@pytest.fixture(scope="module")
def broken(tiny, tmp_path_factory):
    """A folder of models that cannot be used."""
    import safetensors.torch
    from transformers import T5Config

    base = tmp_path_factory.mktemp("broken")
    weights = safetensors.torch.load_file(f"{tiny}/model.safetensors")
    key = "model.layers.1.mlp.up_proj.weight"
    for name, changed in [
        ("nan", {**weights, key: weights[key] * torch.nan}),
        ("part", {k: weights[k] for k in weights.keys() - {key}}),
    ]:
        safetensors.torch.save_file(changed, shutil.copytree(tiny, base / name) / "model.safetensors")
    shutil.copytree(tiny, base / "mute", ignore=shutil.ignore_patterns("token*"))
    save_model(base / "plain", tokenizer=make_tokenizer(chat_template=None))
    T5Config().save_pretrained(base / "t5")
    write_lines(base / "outside.jsonl", [{"text": "12", "spans": [{"start": 1, "end": 3, "label": 1}]}])
    return base


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--dataset capitols", "Did you mean 'capitals'"),
        ("--dataset {}/outside.jsonl", "outside.jsonl line 1"),
        ("--layers 4", "layers 0-3, not layer 4"),
        ("--layers 0 --site mlp", "mlp layers 1-3"),
        ("--layers 3-1", "0-8,27"),
        ("--name final", "position"),
        ("--n 0", "n:"),
        ("--read first", "step-end"),
        ("--read regex:(", "regular expression"),
        ("--device gpu", "not a device"),
        ("--device cuda:99", "not available"),
        ("--template {{colour}}{{text}}", "no field"),
        ("--revision main", "no revisions"),
        ("--workers 2 --scheduler inproc://unused", "not both"),
        ("--model ./absent", "not a folder"),
        ("--model not/a/name", "cannot be downloaded"),
        ("--model {}", "no config.json"),
        ("--model {}/nan", "NaN or infinite states at layer 2"),
        ("--model {}/part", "lacks weights"),
        ("--model {}/mute", "tokenizer"),
        ("--model {}/plain --chat", "no chat template"),
        ("--model {}/t5", "Choose a decoder"),
    ],
)
def test_bad_input_gets_a_message_and_leaves_the_store_as_it_was(tiny, broken, arguments, message):
    put(featurestore.open(create=True), n=4)
    before, words = files("store"), arguments.format(broken).split()
    for flag, value in (("--dataset", "capitals"), ("--model", tiny), ("--n", 4)):
        words += [] if flag in words else [flag, value]
    assert message in command("ingest", "run", *words, ok=False).stderr
    after = files("store")
    if "NaN" in message:  # it had begun to write, and files are only deleted under a commit of gc
        assert json.loads(after.pop(max(set(after) - set(before))))["action"] == "gc"
        assert (
            json.loads(after.pop("head.json"))["datasets"] == json.loads(before.pop("head.json"))["datasets"]
        )
        del after["catalog.duckdb"], before["catalog.duckdb"]
    assert after == before


def test_without_a_model_the_stores_only_one_is_used(tiny, tmp_path, capsys):
    run(rows(2), tiny, model_name="mine")
    assert run("capitals", n=4).model == run("arithmetic", "mine", n=4).model == "mine"
    assert "Using mine, the store's model" in capsys.readouterr().err
    run(rows(2), save_model(tmp_path / "second", seed=1))
    with pytest.raises(InputError, match="several models"):
        run("cot_chains")
    with pytest.raises(NotFoundError, match="neither a file"):
        run("absent.csv")


def test_a_repeated_list_flag_is_joined():
    assert RunOptions.of({"roles": ["user,system", "assistant"]}).roles == ["user", "system", "assistant"]
    assert RunOptions.of({"label": ["x", "y"]}).label == "x,y"
