"""`ingest check`, and the GPU benchmark's code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from store_tools import command
from tiny_models import make_model, make_tokenizer, save_model

import ingest
from featurestore.errors import InputError
from ingest.forward import attention
from ingest.forward.batching import cache

ROOT = Path(__file__).parents[2]
# It runs the check and the benchmark on a tiny shape, where the job's own libraries are the only ones.
BARE = """
import os, sys, tempfile, pathlib
os.environ["HF_HUB_OFFLINE"] = "1"
sys.modules.update(dict.fromkeys(["altair", "vl_convert", "fastapi", "starlette", "uvicorn", "dask", "peft"]))
import ingest
from ingest.models import random_weights as random
random.SMOL_135M.update(hidden_size=36, intermediate_size=48, num_hidden_layers=2, vocab_size=512)
assert ingest.check(device="cpu").ok
import benchmarks.__main__
from benchmarks import gpu
gpu.FOLDER = pathlib.Path(sys.argv[1])
print(gpu.race("tiny", random.random_model(random.SMOL_135M, "cpu", "bfloat16"), 20).note)
"""


def statuses(result):
    return [check["status"] for check in result["checks"]]


@pytest.mark.slow
def test_it_needs_no_network_and_no_chart_or_server_library(tmp_path):
    done = subprocess.run([sys.executable, "-c", BARE, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert "states within" in done.stdout, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "trees"), [("llama", "passed"), ("bloom", "not used")])
def test_a_sound_model_passes(tmp_path, architecture, trees):
    folder = save_model(tmp_path, architecture)
    result = json.loads(command("ingest", "check", "--model", folder, "--device", "cpu", "--json").stdout)
    assert result["ok"] and statuses(result) == [trees, *["passed"] * 5]
    rates = ("tokens_per_second", "plain_tokens_per_second", "writer_bytes_per_second", "peak_memory_bytes")
    assert all(result[rate] > 0 for rate in rates) and 0 < result["share_of_matrix_product"] < 1


@pytest.mark.slow
def test_a_wrong_layout_fails_the_check(tmp_path, monkeypatch):
    mask = attention.TiledMask.mask
    monkeypatch.setattr(attention.TiledMask, "mask", lambda *given: torch.zeros_like(mask(*given)))
    done = command("ingest", "check", "--model", save_model(tmp_path), "--device", "cpu", "--json", ok=False)
    assert statuses(json.loads(done.stdout)) == ["failed", "passed", "passed", "failed", "passed", "passed"]


def test_a_fault_in_decoding_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_copy", lambda *_: None)
    result = ingest.check(save_model(tmp_path), device="cpu")
    assert [check.name for check in result.checks if check.status == "failed"] == ["decoding"]


@pytest.mark.slow
def test_states_that_overflow_fail_the_check(tmp_path):
    model = make_model()
    model.model.layers[1].mlp.down_proj.weight.data *= 1e5
    model.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    assert ingest.check(tmp_path, device="cpu").ok
    result = ingest.check(tmp_path, device="cpu", dtype="float16")
    assert not result.ok and "NaN or infinite" in repr(result)


def test_an_adapter_needs_a_model_and_must_be_one(tmp_path):
    model = save_model(tmp_path / "model")
    with pytest.raises(InputError, match="needs its base model"):
        ingest.check(adapter=str(model))
    with pytest.raises(InputError, match="holds a whole model"):
        ingest.check(model, adapter=str(model))
