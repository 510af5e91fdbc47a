"""`ingest check`: whether this machine and model give the right states, and how fast."""

import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from featurestore.errors import InputError, NotFoundError
from featurestore.options import takes
from featurestore.storage.objects import connect
from featurestore.storage.states import BLOCK_ROWS, Floats, StatesArray
from featurestore.utils.display import human_bytes, text_table
from featurestore.utils.machine import cpu_count
from featurestore.utils.progress import say
from featurestore.utils.version import versions
from featurestore.writing.dataset_writer import BlockWriter
from ingest.datasets.builtin import cot_chains
from ingest.forward import packing, self_check
from ingest.forward.decoding import Decoder, Writer
from ingest.forward.extractor import Extractor
from ingest.layouts.chains import refuse
from ingest.models import devices, identity, loading, random_weights
from ingest.models.anatomy import Anatomy, attention_kernel, evaluating
from ingest.models.shapes import expert_share, require_decoder, shape_of
from ingest.options import CheckOptions
from ingest.prompts.plan import make_plan
from ingest.prompts.settings import PromptSettings
from ingest.prompts.tokens import TokenChain

_COMPARED_CHAINS = 8
_PLAIN_BATCH = 16
_WRITTEN_BYTES = 2**29


@dataclass(frozen=True)
class Check:
    """`error` is relative to the plain pass. A layout that the model cannot take is `not used`, and no failure."""

    name: str
    status: Literal["passed", "failed", "not used"]
    error: float | None = None
    tolerance: float | None = None
    note: str = ""


@dataclass(frozen=True)
class CheckResult:
    """What `check` found. Rates of states are in bytes of float32."""

    ok: bool
    model: str
    device: str
    dtype: str
    attention: str
    versions: dict[str, str]
    checks: list[Check]
    tokens_per_second: float
    plain_tokens_per_second: float
    flops: float  # of the decoder layers' weights, on distinct prefixes
    matrix_product_flops: float
    share_of_matrix_product: float
    states_bytes_per_second: float
    writer_bytes_per_second: float | None  # None if the states are not finite
    peak_memory_bytes: int
    peak_device_memory_bytes: int | None

    def to_dict(self) -> dict[str, Any]:
        """As `--json` prints it."""
        return asdict(self)

    def __repr__(self) -> str:
        def brief(value: float | None) -> str | None:
            return None if value is None else f"{value:.1e}"

        rows = [
            {**asdict(one), "error": brief(one.error), "tolerance": brief(one.tolerance)}
            for one in self.checks
        ]
        on_device = self.peak_device_memory_bytes
        lines = [
            f"{self.model}, in {self.dtype} with {self.attention} attention, on {self.device}",
            ", ".join(f"{name} {number}" for name, number in self.versions.items()),
            "",
            text_table(rows),
            "",
            f"Forward pass  {self.tokens_per_second:,.0f} tokens/s; a plain transformers loop does "
            f"{self.plain_tokens_per_second:,.0f}",
            f"Arithmetic    {self.flops / 1e9:,.0f} GFLOP/s, {self.share_of_matrix_product:.0%} of a large matrix "
            f"product's {self.matrix_product_flops / 1e9:,.0f}",
            f"Writer        {human_bytes(self.writer_bytes_per_second or 0)}/s of states; this model yields "
            f"{human_bytes(self.states_bytes_per_second)}/s",
            f"Peak memory   {human_bytes(self.peak_memory_bytes)}"
            + ("" if on_device is None else f", and {human_bytes(on_device)} on the GPU"),
            "",
            "Every check passed." if self.ok else "A check failed. Try another --dtype or --attention.",
        ]
        return "\n".join(lines)


@takes(CheckOptions)
def check(model: str | os.PathLike[str] | None = None, **options: Any) -> CheckResult:
    """Compare the forward pass and decoding with plain transformers, and time the pass and the writer.

    Args:
        model: A hub id or a folder. Without one the weights are random, and nothing is downloaded.

    Returns:
        Each comparison with its error and tolerance, the rates, and `ok` if none failed.

    Raises:
        NotFoundError: If the model cannot be loaded, or `folder` does not exist.
        InputError: If the device is not available, or the model is not a decoder.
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
    say("Comparing the layouts and decoding with a plain pass.")
    short, long = chains[:_COMPARED_CHAINS], _long_chains(weights, chains, 2560 if is_cuda else 416)
    checks = [_compare(str(layout), weights, short, layout) for layout in self_check.Layout]
    checks.append(_compare(f"a shared prefix of {len(long[0].ids) - 16} tokens", weights, long, None))
    checks.append(_compare_decoding(weights, [*short, long[0]]))

    say("Timing the forward pass and the writer.")
    extractor, states = _extractor(weights, chains)
    if is_cuda:  # the first call at each length plans its kernels
        _plain_states(weights, chains, _PLAIN_BATCH)
    extractor.run(chains, states)  # and the first run checks itself
    seconds = _timed(lambda: extractor.run(chains, states))
    plain_seconds = _timed(lambda: _plain_states(weights, chains, _PLAIN_BATCH))
    tokens = sum(len(chain.ids) for chain in chains)
    distinct_tokens = sum(tree.ids.size for tree in packing.trees(chains, tokens))
    flops = 2 * _weights_used(anatomy) * distinct_tokens / seconds
    best = _matrix_product_flops(device, weights.dtype)
    writing, writer_rate = _write(states, asked.folder)
    checks.append(writing)
    with evaluating(weights):
        kernel = attention_kernel(weights)
    return CheckResult(
        ok=all(one.status != "failed" for one in checks),
        model=name,
        device=torch.cuda.get_device_name(device) if is_cuda else f"{device.type}, {cpu_count()} cores",
        dtype=dtype,
        attention=kernel,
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
    require_decoder(loading.load_config(ref), "The check")
    tokenizer = loading.load_tokenizer(ref)
    return ref.name, loading.load_model(ref, asked.device, dtype, asked.attention), tokenizer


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
    return [TokenChain(text, ends, ends, np.arange(16) + 16 * number) for number, text in enumerate(endings)]


def _extractor(model: Any, chains: list[TokenChain]) -> tuple[Extractor, Floats]:
    """For all layers, with room for these chains' states."""
    shape, n_rows = shape_of(model.config), sum(len(chain.rows) for chain in chains)
    extractor = Extractor(model, range(shape.last_layer + 1), "residual", None, lambda _: None)
    return extractor, np.empty((n_rows, shape.last_layer + 1, shape.width), np.float32)


def _compare(name: str, model: Any, chains: list[TokenChain], layout: self_check.Layout | None) -> Check:
    """In this layout, or else in whichever an ingest would take."""
    extractor, states = _extractor(model, chains)
    extractor.layout = layout or extractor.layout
    extractor.run(chains, states)
    for reason, difference in extractor.fallbacks:
        if difference is not None:
            return _judged(name, model, difference, "an ingest would fall back")
        if layout is not None:
            return Check(name, "not used", note=reason)
    return _judged(
        name, model, self_check.difference(model, torch.from_numpy(states), _plain_states(model, chains, 1))
    )


def _compare_decoding(model: Any, chains: list[TokenChain]) -> Check:
    """Prompts of unlike length are answered together, and end one after another."""

    def greedy(ids: list[int], n_tokens: int) -> Writer[tuple[list[int], Any]]:
        logits = [(yield ids)]
        while len(logits) < n_tokens:
            ids.append(int(logits[-1].argmax()))
            logits.append((yield ids[-1:]))
        return ids, torch.stack(logits)

    notes, device = list[str](), Anatomy(model).device
    counts = [min(8 + 2 * number, len(chain.ids) // 2) for number, chain in enumerate(chains)]
    writers = [greedy(chain.ids[:-n].tolist(), n) for chain, n in zip(chains, counts, strict=True)]
    decoded, plain = [], []
    for _, (ids, logits) in list(Decoder(model, None, notes.append).run(writers)):
        with evaluating(model):
            output = model(input_ids=torch.tensor([ids], device=device), use_cache=False)
        decoded.append(logits[:, None])
        plain.append(output.logits[0, -len(logits) :, None])
    return _judged(
        "decoding", model, self_check.difference(model, torch.cat(decoded), torch.cat(plain)), " ".join(notes)
    )


def _plain_states(model: Any, chains: list[TokenChain], batch_size: int) -> Any:
    """(rows, layers, width) as a researcher's own loop gets them: `output_hidden_states=True` on padded batches."""
    device, rows, parts = Anatomy(model).device, [], []
    chains = sorted(chains, key=lambda chain: len(chain.ids))
    with evaluating(model):
        for start in range(0, len(chains), batch_size):
            some = chains[start : start + batch_size]
            ids = np.stack([np.pad(chain.ids, (0, len(some[-1].ids) - len(chain.ids))) for chain in some])
            inputs = torch.from_numpy(ids).long().to(device)
            hidden = model.base_model(
                input_ids=inputs, output_hidden_states=True, use_cache=False
            ).hidden_states
            owners = [index for index, chain in enumerate(some) for _ in chain.ends]
            tokens = [int(token) for chain in some for token in chain.ends]
            parts.append(
                torch.stack([layer[owners, tokens].to(device) for layer in hidden], dim=1).float().cpu()
            )
            rows += [chain.rows for chain in some]
    return torch.cat(parts)[np.concatenate(rows).argsort()]


def _judged(name: str, model: Any, error: float, note: str = "") -> Check:
    tolerance = self_check.tolerance(model)
    if not np.isfinite(error):
        return Check(name, "failed", None, tolerance, "the states are NaN or infinite")
    return Check(name, "passed" if error <= tolerance else "failed", error, tolerance, note)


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

        seconds = _timed(write)
        read = [array.read_block(count - 1, layer) for layer in array.layers]
    return Check(
        name, "passed" if np.array_equal(read, by_layer) else "failed"
    ), count * block.nbytes / seconds
