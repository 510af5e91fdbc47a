"""`ingest check`: whether this machine and model give the right states, and how fast."""

from __future__ import annotations

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from featurestore.errors import InputError, NotFoundError
from featurestore.options import takes
from featurestore.storage.objects import connect
from featurestore.storage.states import BLOCK_ROWS, Floats, StatesArray
from featurestore.utils.machine import cpu_count
from featurestore.utils.progress import say
from featurestore.utils.version import versions
from featurestore.writing.dataset_writer import BlockWriter
from ingest.checked import Check, CheckResult
from ingest.datasets.arithmetic import cot_chains
from ingest.forward import self_check
from ingest.forward.extractor import Extractor
from ingest.forward.plain import distinct_tokens, plain_states
from ingest.forward.self_check import Layout
from ingest.layouts.chains import refuse
from ingest.models import devices, identity, loading, random_weights
from ingest.models.anatomy import Anatomy
from ingest.models.inference import attention_kernel, evaluating
from ingest.models.shapes import expert_share, shape_of
from ingest.options import CheckOptions
from ingest.prompts.plan import make_plan
from ingest.prompts.settings import PromptSettings
from ingest.prompts.token_chains import TokenChain

_COMPARED_CHAINS = 8
_PLAIN_BATCH = 16
_WRITTEN_BYTES = 2**29


@takes(CheckOptions)
def check(model: str | os.PathLike[str] | None = None, **options: Any) -> CheckResult:
    """Compare each layout of the forward pass with plain transformers, and time the pass and the writer.

    `model` is a hub id or a folder. Without one the weights are random, and nothing is downloaded.
    """
    asked = CheckOptions.of(options)
    if asked.folder and not Path(asked.folder).expanduser().is_dir():
        raise NotFoundError(
            f"{asked.folder} is not a folder. Give one on the disk that the store will be on."
        )
    dtype = asked.dtype or devices.default_dtype(asked.device)
    name, weights, tokenizer = _load(model, dtype, asked)
    anatomy = Anatomy(weights)
    device, is_cuda = anatomy.device, anatomy.device.type == "cuda"
    chains = _chains(weights, tokenizer, 800 if is_cuda else 32)
    say("Comparing the layouts with a plain pass.")
    short, long = chains[:_COMPARED_CHAINS], _long_chains(weights, chains, 2560 if is_cuda else 416)
    checks = [_compare(str(layout), weights, short, layout) for layout in Layout]
    checks.append(_compare(f"a shared prefix of {len(long[0].ids) - 16} tokens", weights, long, None))

    say("Timing the forward pass and the writer.")
    extractor, states = _extractor(weights), _room_for(weights, chains)
    if is_cuda:  # the first call at each length plans its kernels
        plain_states(weights, chains, _PLAIN_BATCH)
    extractor.run(chains, states)  # and the first run checks itself
    seconds = _timed(lambda: extractor.run(chains, states))
    plain_seconds = _timed(lambda: plain_states(weights, chains, _PLAIN_BATCH))
    tokens = sum(len(chain.ids) for chain in chains)
    flops = 2 * _weights_used(anatomy) * distinct_tokens(chains) / seconds
    best = _matrix_product_flops(device, weights.dtype)
    writing, writer_rate = _write(states, asked.folder)
    checks.append(writing)
    return CheckResult(
        ok=all(one.status != "failed" for one in checks),
        model=name,
        device=torch.cuda.get_device_name(device) if is_cuda else f"{device.type}, {cpu_count()} cores",
        dtype=dtype,
        attention=_kernel(weights),
        versions=versions("torch", "transformers"),
        checks=checks,
        tokens_per_second=tokens / seconds,
        plain_tokens_per_second=tokens / plain_seconds,
        flops=flops,
        matrix_product_flops=best,
        share_of_matrix_product=flops / best,
        states_bytes_per_second=states.nbytes / seconds,
        writer_bytes_per_second=writer_rate,
        peak_memory_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        * (1 if sys.platform == "darwin" else 1024),
        peak_device_memory_bytes=(
            sum(map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))) if is_cuda else None
        ),
    )


def _load(model: str | os.PathLike[str] | None, dtype: str, asked: CheckOptions) -> tuple[str, Any, Any]:
    """A name, the model and its tokenizer."""
    if model is None:
        if asked.adapter:
            raise InputError("An adapter needs its base model. Give that as --model.")
        words, shape = random_weights.fitting_shape(asked.device, dtype)
        weights = random_weights.random_model(shape, asked.device, dtype, asked.attention)
        return f"Random weights of {words}", weights, random_weights.small_tokenizer()
    ref = identity.identify(os.fspath(model), adapter=asked.adapter)
    loading.load_shape(ref)  # refuses what is not a decoder
    tokenizer = loading.load_tokenizer(ref)
    return ref.name, loading.load_model(ref, asked.device, dtype, asked.attention), tokenizer


def _kernel(model: Any) -> str:
    with evaluating(model):
        return attention_kernel(model)


def _chains(model: Any, tokenizer: Any, count: int) -> list[TokenChain]:
    shape, settings = shape_of(model.config), PromptSettings("spans", "span")
    plan = make_plan(cot_chains(count, 0).chains, settings, tokenizer, shape, "check", "check")
    if plan.bad:
        raise refuse(plan.bad[:1])
    return plan.items(np.arange(len(plan.examples)))


def _long_chains(model: Any, chains: list[TokenChain], length: int) -> list[TokenChain]:
    """Two endings to one prefix, long enough for attention in several tiles if the context allows."""
    length = min(length, shape_of(model.config).context or length)
    ids = np.resize(np.concatenate([chain.ids for chain in chains]), length + 16)
    ends = np.arange(length - 16, length)
    endings = (ids[:length], np.concatenate([ids[: length - 16], ids[length:]]))
    return [TokenChain(own, ends, ends, np.arange(16) + 16 * number) for number, own in enumerate(endings)]


def _extractor(model: Any) -> Extractor:
    return Extractor(model, range(shape_of(model.config).last_layer + 1), "residual", None, lambda _: None)


def _room_for(model: Any, chains: list[TokenChain]) -> Floats:
    shape = shape_of(model.config)
    return np.empty((sum(len(chain.rows) for chain in chains), shape.last_layer + 1, shape.width), np.float32)


def _compare(name: str, model: Any, chains: list[TokenChain], layout: Layout | None) -> Check:
    """In this layout, or else in whichever an ingest would take."""
    extractor, found = _extractor(model), _room_for(model, chains)
    extractor.layout = layout or extractor.layout
    extractor.run(chains, found)
    error = self_check.difference(model, torch.from_numpy(found), plain_states(model, chains, 1))
    result = Check(name, "passed", error, self_check.tolerance(model))
    if not np.isfinite(found).all():
        return replace(result, status="failed", error=None, note="the states are NaN or infinite")
    for fallback in extractor.fallbacks:
        if fallback.difference is not None:
            return replace(
                result, status="failed", error=fallback.difference, note="an ingest would fall back"
            )
        if layout is not None:
            return Check(name, "not used", note=fallback.reason)
    return result if error <= self_check.tolerance(model) else replace(result, status="failed")


def _timed(work: Callable[[], Any]) -> float:
    """The work must end by bringing its result to main memory, so that the device has finished."""
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _weights_used(anatomy: Anatomy) -> float:
    """How many weights of the decoder layers multiply one token."""
    share, total = expert_share(anatomy.config) or 1, 0.0
    for name, part in torch.nn.ModuleList(anatomy.decoder_layers).named_modules():
        # A quantised layer packs its weights, so its own sizes are used.
        size = getattr(part, "in_features", 0) * getattr(part, "out_features", 0)
        size = size or sum(weight.numel() for weight in part.parameters(recurse=False))
        total += size * (share if "experts" in name.split(".") else 1)
    return total


def _matrix_product_flops(device: Any, dtype: Any) -> float:
    size, repeats = (8192, 20) if device.type == "cuda" else (1536, 2)
    matrix = torch.randn(size, size, device=device).to(dtype)

    def multiply() -> None:
        for _ in range(repeats):
            product = matrix @ matrix.T
        product[0, 0].item()

    return repeats * 2 * size**3 / min(_timed(multiply) for _ in range(3))


def _write(states: Floats, folder: str | None) -> tuple[Check, float | None]:
    """Write the states over and over as an ingest does, and read some back."""
    name = "writing and reading back"
    if not np.isfinite(states).all():
        return Check(name, "failed", note="the states are NaN or infinite"), None
    by_layer = np.ascontiguousarray(states[:BLOCK_ROWS].transpose(1, 0, 2))
    block = by_layer.transpose(1, 0, 2)
    (n_rows, n_layers, width), count = block.shape, min(max(_WRITTEN_BYTES // block.nbytes, 2), 32)
    with tempfile.TemporaryDirectory(dir=folder and Path(folder).expanduser()) as scratch:
        array = StatesArray(
            connect(scratch), "check", "The test", n_rows * count, tuple(range(n_layers)), width, n_rows
        )

        def write() -> None:
            with BlockWriter(array) as writer:
                for number in range(count):
                    writer.write(number, block)

        seconds, read = _timed(write), np.empty_like(by_layer)
        for layer in array.layers:
            array.read(np.array(array.rows_of(count - 1)), layer, read[layer])
    return Check(
        name, "passed" if np.array_equal(read, by_layer) else "failed"
    ), count * block.nbytes / seconds
