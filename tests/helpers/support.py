"""Stores and commands that many tests need."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np

import featurestore

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def program(name):
    return str(Path(sys.executable).parent / name)


def shell(name, *arguments, ok=True, **settings):
    """Run an installed command. It must succeed or fail as `ok` says, and never with a traceback."""
    done = subprocess.run(
        [program(name), *map(str, arguments)], capture_output=True, text=True, timeout=600, **settings
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert (done.returncode == 0) == ok, done.stderr + done.stdout
    return done


def add(store, name, hidden, model="toy", label_means="error", settings=None, **meta):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)
        store.add(name, hidden, meta, model=model, label_means=label_means, **(settings or {}))


def planted_store(path, n_chains=120, width=48, seed=0):
    """Five layers of noise. Layer 0 is constant, and only layers 2 and 3 hold the label, on one shared axis.

    `chains` has steps 1 to 3 (intermediate), 4 (final) and 5 (answer); the answer holds it on another axis.
    `facts` are statements that hold it on the shared axis.
    """
    rng = np.random.default_rng(seed)
    store = featurestore.open(path, create=True)

    def states(labels, axes):
        hidden = rng.normal(size=(len(labels), 5, width))
        hidden[:, 0] = 1.5
        for layer, strength in ((2, 3.0), (3, 1.5)):
            hidden[np.arange(len(labels)), layer, axes] += strength * labels
        return hidden.astype("float32")

    steps, chains = np.tile(np.arange(1, 6), n_chains), np.repeat(np.arange(n_chains), 5)
    labels = rng.integers(0, 2, len(steps))
    labels[steps == 5] = labels[steps == 4]
    add(
        store,
        "chains",
        states(labels, (steps == 5).astype(int)),
        label=labels,
        chain_id=chains,
        group_id=[f"c{chain}" for chain in chains],
        step=steps,
        position=[{4: "final", 5: "answer"}.get(step, "intermediate") for step in steps],
        text=[f"chain {chain}" for chain in chains],
        even=chains % 2 == 0,
    )
    labels = np.arange(150) % 2
    add(
        store,
        "facts",
        states(labels, 0),
        label=labels,
        group_id=[f"f{row // 2}" for row in range(150)],
        position=["last"] * 150,
        text=[f"fact {row}" for row in range(150)],
    )
    return store
