"""The kinds of checkpoint that people have, each against transformers' own pass."""

import shutil
import socket

import numpy as np
import peft
import pytest
import torch
import transformers
from store_tools import command
from support import shell
from tiny_models import load, make_model, make_tokenizer, plain_states, relative_error, save_model

import analyses
import featurestore
import ingest
from featurestore import InputError, NotFoundError

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
TEXT = {
    "vocab_size": 400,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
PIXTRAL = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
WRAPPERS = {
    "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", **PIXTRAL}),
    "qwen2_5_vl": (MROPE, QWEN_VISION),
    "qwen3_vl": (MROPE, {**QWEN_VISION, "deepstack_visual_indexes": [0]}),
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def error_against(model, tokenizer=None, dataset="cot_chains"):
    store = featurestore.open()
    wanted = plain_states(store, dataset, model.eval(), tokenizer or make_tokenizer())
    return relative_error(store.select(dataset).array(), wanted)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_side_of_a_vision_language_checkpoint(kind, capsys):
    text, vision = WRAPPERS[kind]
    config = transformers.AutoConfig.for_model(kind, text_config={**TEXT, **text}, vision_config=dict(vision))
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.save_pretrained("model")
    make_tokenizer().save_pretrained("model")
    ingest.run("cot_chains", model="./model", n=6, device="cpu")
    assert error_against(model) < 1e-4
    assert "Falling back" not in capsys.readouterr().err
    assert ingest.lens("cot_chains", device="cpu") == {"cot_chains": "stored"}


@pytest.mark.slow
@pytest.mark.parametrize("saved", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
def test_an_adapter_with_added_tokens(saved):
    base, tokenizer = save_model("base", vocab_size=len(make_tokenizer())), make_tokenizer()
    tokenizer.add_tokens(["<step>"])
    model = load(base)[0]
    torch.manual_seed(0)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    settings = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **saved)
    adapted = peft.get_peft_model(model, settings)
    adapted.save_pretrained("adapter", save_embedding_layers=not saved)
    tokenizer.save_pretrained("adapter")
    rows = [{"text": f"{i} <step> is <step>", "label": i % 2} for i in range(4)]
    ingest.run(rows, name="d", model=base, adapter="./adapter", device="cpu")
    assert set(featurestore.open().select().meta["token"].to_pylist()) == {"<step>"}
    assert error_against(adapted, tokenizer, "d") < 1e-4


@pytest.mark.slow
def test_an_added_token_with_no_saved_embedding_is_refused():
    base, tokenizer = save_model("base", vocab_size=len(make_tokenizer())), make_tokenizer()
    tokenizer.add_tokens(["<step>"])
    peft.get_peft_model(load(base)[0], peft.LoraConfig(target_modules=["q_proj"])).save_pretrained("adapter")
    tokenizer.save_pretrained("adapter")
    with pytest.raises(InputError, match="a token that the model lacks"):
        ingest.run([{"text": "<step>", "label": 1}], name="d", model=base, adapter="./adapter")


@pytest.mark.slow
def test_offloaded_weights_give_what_weights_in_memory_give():
    folder = save_model("model")
    places = {"model.layers.0": "cpu", "model.rotary_emb": "cpu"}
    places |= dict.fromkeys(
        ["model.embed_tokens", "model.layers.1", "model.layers.2", "model.norm", "lm_head"], "disk"
    )
    offloaded, tokenizer = load(folder, device_map=places, offload_folder="offload")
    assert offloaded.lm_head.weight.is_meta
    found = {}
    for store, model in (("offloaded", offloaded), ("whole", load(folder)[0])):
        given = {"store": store, "model": model, "tokenizer": tokenizer}
        ingest.run("cot_chains", n=12, **given)
        ingest.lens("cot_chains", **given)
        analyses.fit_probe(store, "p", train="cot_chains", layer=2)
        found[store] = (
            featurestore.open(store).select().array(),
            analyses.auc(store, layer=2, train="cot_chains", features="tokens").scores["score"].to_numpy(),
            ingest.steer(probe="p", n=2, directions=0, **given)["log_odds"].to_numpy(),
        )
    for own, wanted in zip(*found.values(), strict=True):
        np.testing.assert_allclose(own, wanted, atol=1e-4)
    assert len({featurestore.open(store).datasets()[0]["weights_id"] for store in found}) == 1


@pytest.mark.slow
def test_a_checkpoint_saved_in_four_bits():
    pytest.importorskip("bitsandbytes")
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    whole = save_model("whole", width=64, intermediate_size=64)
    for part in load(whole, quantization_config=settings, device_map="cpu"):
        part.save_pretrained("model")
    ingest.run("cot_chains", model="./model", n=4, device="cpu")
    assert error_against(load(whole)[0]) > 0.05
    model, tokenizer = load("model", device_map="cpu")
    ingest.run("cot_chains", name="loaded", model=model, tokenizer=tokenizer, n=4)
    assert max(error_against(model), error_against(model, dataset="loaded")) < 1e-4


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_users_choice_of_attention_runs(attention, monkeypatch):
    calls, sdpa = [], torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional, "scaled_dot_product_attention", lambda *a, **k: calls.append(1) or sdpa(*a, **k)
    )
    ingest.run("cot_chains", model=save_model("model"), n=4, device="cpu", attention=attention)
    assert bool(calls) == (attention == "sdpa")
    assert error_against(make_model()) < 1e-4


def test_attention_that_would_change_the_states_is_refused():
    with pytest.raises(InputError, match="caps its attention"):
        ingest.run("capitals", model=save_model("model", "gemma2"), n=4, attention="sdpa")


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_steering_pushes_the_layer_that_the_probe_read(architecture):
    from ingest.models.anatomy import Anatomy

    model, ids, heard = make_model(architecture), torch.tensor([[4, 9, 33, 7]]), {}
    with Anatomy(model).listening(range(4), "residual", heard.__setitem__):
        hidden = model(ids, output_hidden_states=True, use_cache=False).hidden_states
    assert all(torch.equal(heard[layer], hidden[layer]) for layer in range(4))

    ingest.run("cot_chains", model=save_model("model", architecture), n=12, device="cpu")
    analyses.fit_probe("store", "p", train="cot_chains", layer=2)
    if architecture == "mamba":  # its layer 2 comes after the last of three decoder layers
        with pytest.raises(InputError, match="no later token"):
            ingest.steer(probe="p", n=2, device="cpu")
    else:
        assert len(set(ingest.steer(probe="p", n=2, directions=0, device="cpu")["log_odds"].to_pylist())) > 8


def test_a_load_error_gives_its_whole_cause_and_does_not_blame_the_connection(monkeypatch):
    folder = save_model("model")
    shutil.copytree(folder, "mute", ignore=shutil.ignore_patterns("token*", "chat*"))
    said = command("ingest", "run", "--dataset", "capitals", "--model", "./mute", ok=False).stderr
    assert "no tokenizer files" in said and "connection" not in said

    def fails(*_, **__):
        raise ImportError("This needs one of:\n(1) a library\n(2) another")

    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", fails)
    with pytest.raises(NotFoundError, match=r"one of:\n\(1\) a library\n\(2\) another\nInstall") as raised:
        ingest.run("capitals", model=folder, n=4)
    assert "connection" not in str(raised.value)


@pytest.mark.slow
def test_a_hub_that_does_not_answer_is_blamed_on_the_connection(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        said = shell("ingest", "run", "--dataset", "capitals", "--model", "some/model", ok=False).stderr
    assert "Check the connection" in said
