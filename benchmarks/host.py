"""Whether the host keeps up with a GPU: whole ingests with a stand-in model that costs nothing."""

import resource
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from numcodecs import blosc

import ingest
from benchmarks.harness import FOLDER, REPEATS, Line
from featurestore.storage.objects import connect
from featurestore.storage.states import BLOCK_ROWS
from featurestore.utils.machine import cpu_count
from ingest.models.random_weights import QWEN_7B, random_model, small_tokenizer


class _Unchanged(torch.nn.Module):
    def forward(self, states, **_):
        return states


class _LookUp(torch.nn.Module):
    """States for each token and position. Columns differ in scale, so they compress about as real ones do."""

    def __init__(self, width):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        scales = torch.randn(width, generator=generator).mul(0.5).exp()
        self.table = (torch.randn(4099, width, generator=generator) * scales).bfloat16()

    def forward(self, states, position_ids, **_):
        tokens = states[..., 0].contiguous().view(torch.int16).long()
        return self.table[(131 * tokens + 17 * position_ids) % len(self.table)]


def stand_in():
    """It has Qwen2.5-7B's 29 layers of 3584 in bfloat16, and goes through all of the product's code."""
    thin = {"intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    model = random_model({**QWEN_7B, **thin, "vocab_size": 512}, "cpu", "bfloat16")
    body = model.model
    body.layers = torch.nn.ModuleList(
        [_LookUp(QWEN_7B["hidden_size"]), *(_Unchanged() for _ in body.layers[1:])]
    )
    body.norm = _Unchanged()
    return model


def _processor_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_SELF)[:2])


def _limits() -> Iterator[Line]:
    """The two steps that no ingest can leave out, each alone on one core."""
    chunk = _LookUp(QWEN_7B["hidden_size"]).table[:BLOCK_ROWS].float().numpy()
    storage, packed = connect(FOLDER / "scratch" / "files"), blosc.compress(chunk, b"lz4", 5, blosc.SHUFFLE)
    for case, step in (
        ("Compressing those states alone", lambda _: blosc.compress(chunk, b"lz4", 5, blosc.SHUFFLE)),
        ("Writing and flushing their files alone", lambda number: storage.create(f"{number}/0", packed)),
    ):
        used = _processor_seconds()
        for number in range(400):
            step(number)
        yield Line(case, f"{400e-9 * chunk.nbytes / (_processor_seconds() - used):.2f} GB a processor second")


def host() -> Iterator[Line]:
    given = {"model": stand_in(), "tokenizer": small_tokenizer(), "batch_tokens": 2048}
    ingest.run("cot_chains", store=FOLDER / "scratch" / "warm", n=8, **given)
    for case, options in (
        ("29 × 3584", {"n": 1600}),
        ("every token at one layer", {"n": 2400, "read": "every", "layers": "27"}),
    ):
        rates, each = [], []
        for _ in range(REPEATS):
            path = Path(tempfile.mkdtemp(dir=FOLDER / "scratch"))
            began, used = time.perf_counter(), _processor_seconds()
            result = ingest.run("cot_chains", store=path, **given, **options)
            values = result.n_examples * len(result.layers) * result.width
            rates.append(4e-9 * values / (time.perf_counter() - began))
            each.append(4e-9 * values / (_processor_seconds() - used))
            size = sum(
                file.stat().st_size for file in path.glob("entries/*/hidden.zarr/**/0") if file.is_file()
            )
            shutil.rmtree(path)
        rate = statistics.median(rates)
        yield Line(
            f"Ingest cot_chains with a free model, {case}",
            f"{rate:.2f} GB/s on {cpu_count()} cores",
            result=f"{rate / cpu_count():.2f} GB/s a core",
            target="0.5 GB/s a core",
            met=rate / cpu_count() >= 0.5,
            note=f"{statistics.median(each):.2f} GB a processor second, {size / values:.2f} bytes a value",
        )
    yield from _limits()
