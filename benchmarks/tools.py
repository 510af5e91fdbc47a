"""lmprobe and probelab. This runs in the rivals' own environment."""

import json
import os
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks import script_probes
from benchmarks.pools import mapper

_loaded = {}


def _prepare(model):
    os.environ["LMPROBE_CACHE_DIR"] = tempfile.mkdtemp(dir=script_probes.FOLDER / "scratch")
    from lmprobe import UnifiedCache

    settings = {"pooling": "last_token", "cache_pooled": True, "compute_perplexity": False, "batch_size": 16}
    _loaded["cache"] = UnifiedCache(model=model, layers="all", backend="local", dtype="float32", **settings)
    _loaded["cache"].warmup(["Warm up the threads."])


def _extract(run, prompts):
    if _loaded.get("run") != run:
        for path in Path(os.environ["LMPROBE_CACHE_DIR"]).iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        _loaded["run"] = run
    if _loaded["cache"].warmup(prompts).activations_extracted != len(prompts):
        raise AssertionError("lmprobe answered from its cache.")


def _states(prompts):
    return _loaded["cache"].get_activations(prompts)[0].numpy()


def lmprobe_extract(model, processes=1):
    each = mapper(processes, _prepare, model)

    def run(task):
        prompts = [row["prompt"] for row in json.loads(Path(task["prompts"]).read_text())[: task.get("n")]]
        each(partial(_extract, os.urandom(8)), [prompts[part::processes] for part in range(processes)])
        return lambda: {"states": each(_states, [prompts[:16]])[0]}

    return run


def _lmprobe_fit(states, labels, pca):
    from lmprobe import Probe

    steps = f"standard+pca:{pca}" if pca else None
    settings = {"classifier_kwargs": {"class_weight": "balanced"}, "random_state": 0, "backend": "local"}
    probe = Probe(classifier="logistic_regression", preprocessing=steps, **settings).fit_from_activations(
        states, labels
    )
    # Its probabilities saturate, so the logits are taken from its classifier.
    return lambda rows: probe.classifier_.decision_function(probe._apply_inference_transforms(rows))


def _probelab_fit(states, labels, pca):
    """It has neither PCA nor class weights."""
    import probelab
    import torch

    def wrapped(rows):
        return probelab.Activations(torch.from_numpy(np.array(rows)), dims="bh")

    probe = probelab.probes.Logistic(C=1.0, seed=0).fit(wrapped(states), labels.tolist())
    return lambda rows: probe.predict_logits(wrapped(rows)).detach().numpy()


lmprobe_sweep = partial(script_probes.sweep, fitter=_lmprobe_fit)
probelab_sweep = partial(script_probes.sweep, fitter=_probelab_fit)


def probelab_chains(tokens, processes=1):
    """A probe of whole chains at its default settings, on each of our folds."""
    import probelab
    import torch

    given = dict(np.load(tokens))
    sizes, labels, folds = given["sizes"], given["labels"], given["folds"]

    def wrapped(is_kept):
        states = torch.from_numpy(given["states"][np.repeat(is_kept, sizes)])
        offsets, mask = (
            torch.from_numpy(np.append(0, sizes[is_kept].cumsum())),
            torch.ones(len(states), dtype=bool),
        )
        return probelab.Activations(states, dims="bsh", offsets=offsets, detection_mask=mask)

    def run(task):
        family = {"attention": probelab.probes.Attention, "multimax": probelab.probes.MultiMax}[task["probe"]]
        scores = np.empty(len(labels))
        for fold in np.unique(folds):
            probe = family(seed=0).fit(wrapped(folds != fold), labels[folds != fold].tolist())
            with torch.no_grad():
                scores[folds == fold] = probe.predict_logits(wrapped(folds == fold)).numpy()
        return lambda: {"scores": scores, "labels": labels}

    return run
