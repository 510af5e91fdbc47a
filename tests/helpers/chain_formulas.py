"""Each family's published formula, in plain loops, and saved probes of every kind with random weights."""

import math
from pathlib import Path

import numpy as np

import featurestore
from featurestore import SavedProbe

KINDS = [
    *("rows", "mlp", "pool=mean", "pool=max", "pool=last", "mlp pool=max"),
    *("mean", "max", "last", "softmax", "attention", "rolling", "multimax"),
]


def random_probe(kind, width, seed=0, like=None, **fields):
    """`like` gives the fields that are not weights."""
    rng = np.random.default_rng(seed)
    like = like or featurestore.open(Path(__file__).parents[1] / "fixtures/format1/derived").probes["p"]
    own = {
        "direction": rng.normal(size=width),
        "bias": 0.3,
        "tensors": {},
        "pool": kind.partition("=")[2] or "none",
    }
    own["aggregate"] = "none" if kind in ("rows", "mlp") or "=" in kind else kind
    if kind == "attention":
        own["tensors"] = {"query": 3 * rng.normal(size=width)}
    if kind == "multimax" or "mlp" in kind:
        sizes = [width, 7, 5, 3] if kind == "multimax" else [width, 7, 1]
        own |= {"direction": None, "bias": 0.0}
        for i in range(len(sizes) - 1):
            own["tensors"][f"{i}.weight"] = rng.normal(size=(sizes[i + 1], sizes[i]))
            own["tensors"][f"{i}.bias"] = rng.normal(size=sizes[i + 1])
    return SavedProbe(**{**dict(like), **own, **fields})


def _outputs(probe, state):
    if probe.direction is not None:
        return [float(state @ probe.direction) + probe.bias]
    depth = len(probe.tensors) // 2
    for i in range(depth):
        state = probe.tensors[f"{i}.weight"] @ state + probe.tensors[f"{i}.bias"]
        state = state if i == depth - 1 else state * (state > 0)
    return list(state)


def _weighted(logits, values):
    top = max(logits)
    weights = [math.exp(logit - top) for logit in logits]
    return sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights)


def plain_score(probe, states):
    """Of one chain, from the saved tensors alone."""
    states = np.asarray(states, dtype=float)
    if probe.pool != "none":
        return _outputs(
            probe, {"mean": states.mean(0), "max": states.max(0), "last": states[-1]}[probe.pool]
        )[0]
    outputs = [_outputs(probe, state) for state in states]
    z = [own[0] for own in outputs]
    match probe.aggregate:
        case "softmax":
            return _weighted([value / 5 for value in z], z)
        case "attention":
            return _weighted([x @ probe.tensors["query"] / math.sqrt(len(x)) for x in states], z)
        case "rolling":
            size = min(40, len(z))
            return max(sum(z[start : start + size]) / size for start in range(len(z) - size + 1))
        case "multimax":
            return sum(max(head) for head in zip(*outputs, strict=True))
    return {"mean": sum(z) / len(z), "last": z[-1]}.get(probe.aggregate, max(z))
