"""A whole ingest on the GPU, beside the script. Both use one random model, so nothing is downloaded."""

import json
import shutil
import statistics
import time
from collections.abc import Iterator
from unittest.mock import patch

import torch

import featurestore
import ingest
from benchmarks import script_ingest
from benchmarks.harness import FOLDER, REPEATS, Line, agree, prompts_of, state_error
from ingest.models import in_memory
from ingest.models.random_weights import fitting_shape, random_model, small_tokenizer


def gpu() -> Iterator[Line]:
    if not torch.cuda.is_available():
        yield Line("Ingest cot_chains on a GPU", "not run: no CUDA GPU")
        return
    words, shape = fitting_shape("cuda", "bfloat16")
    case = f"Ingest 4,000 cot_chains, {words}, bfloat16, on {torch.cuda.get_device_name()}"
    yield race(case, random_model(shape, "cuda", "bfloat16"), 4000)


def race(case: str, model, n_chains: int) -> Line:
    tokenizer, store, prompts = (
        small_tokenizer(),
        FOLDER / "scratch" / "store",
        FOLDER / "scratch" / "prompts.json",
    )
    known = in_memory.identify(model, tokenizer, None, [])  # hashing the weights is part of loading them
    script, times = script_ingest.with_loaded(model, tokenizer), []
    for _ in range(REPEATS):
        shutil.rmtree(store, ignore_errors=True)
        began = time.perf_counter()
        with patch.object(in_memory, "identify", lambda *_: known):
            ingest.run("cot_chains", store=store, model=model, tokenizer=tokenizer, n=n_chains)
        own = time.perf_counter() - began
        prompts.write_text(json.dumps(prompts_of(featurestore.open(store), "cot_chains")))
        began = time.perf_counter()
        results = script({"prompts": prompts})
        times.append((own, time.perf_counter() - began))
    found, _ = next(featurestore.open(store).select().batches(1024))
    note = agree("states", state_error(found, results()["states"][:1024]), 6e-2)
    ours, theirs = (statistics.median(side) for side in zip(*times, strict=True))
    ratio = statistics.median(other / own for own, other in times)
    return Line(case, f"{ours:.2f} s", f"script: {theirs:.2f} s", f"{ratio:.1f}×", "1.5×", ratio >= 1.5, note)
