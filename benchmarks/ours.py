"""Our side of each case, through the public interface."""

import itertools
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from functools import cache

import httpx
import numpy as np

import analyses
import featurestore
from benchmarks.harness import FOLDER

warnings.simplefilter("ignore", featurestore.FeatureStoreWarning)


def remember_the_model():
    """Finding and loading the model and its tokenizer are remembered, as they are not part of a case."""
    from ingest.models import identity, loading

    for module, name in (
        (identity, "identify"),
        *((loading, f"load_{x}") for x in ("config", "tokenizer", "model")),
    ):
        setattr(module, name, _remembered(getattr(module, name)))


def extract(model):
    import ingest

    remember_the_model()

    def run(task):
        path = tempfile.mkdtemp(dir=FOLDER / "scratch")
        ingest.run(task["dataset"], store=path, model=model, dtype="float32", **task.get("options", {}))

        def results():
            states = {} if task.get("forget") else {"states": featurestore.open(path).select().array()}
            shutil.rmtree(path)
            return states

        return results

    run({"dataset": "arithmetic", "options": {"n": 16}})()
    return run


def _remembered(function):
    kept = []
    return lambda *arguments: kept[0] if kept else kept.append(function(*arguments)) or kept[0]


def auc(store, interval):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    subprocess.Popen([sys.executable, "-m", "featurestore", "serve", "--store", store, "--port", str(port)])
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
    question, caps = {"train": "final", "test": "answer", "interval": interval}, itertools.count(1000)
    for _ in range(300):
        try:
            client.get("/auc", params={**question, "dataset": "hard", "layer": 1}).raise_for_status()
            break
        except httpx.ConnectError:
            time.sleep(0.1)

    def run(task):
        if not task.get("again"):  # a cap above the slice's size changes nothing but the cache's key
            question.update(dataset=task["dataset"], layer=task["layer"], max_train=next(caps))
        answer = client.get("/auc", params=question).raise_for_status().json()
        return lambda: {"aucs": [answer["auc_pooled"]]}

    return run


def sweep(store, **options):
    opened = featurestore.open(store)
    analyses.auc(opened, layer=1, train="hard:final")

    def run(task):
        cells = analyses.sweep(opened, train=["final", "intermediate"], **options, **task).cells
        return lambda: {"aucs": [cell.auc_pooled for cell in cells]}

    return run


def study(store):
    def run(task):
        name = task["study"]
        options = {"dataset": "hard"} if name == "cross-position" else {}
        tables = analyses.study(store, name, out=FOLDER / "scratch" / name, **options).tables
        if name == "cross-position":
            return lambda: {"aucs": tables["depth_profile"]["auc"].to_numpy().reshape(-1, 4)}
        sides = (("arithmetic", "capitals"), ("capitals", "arithmetic"))
        columns = [key for a, b in sides for key in (f"{a} in format", f"{a}, folds by group", f"{a} → {b}")]
        return lambda: {"aucs": np.transpose([tables["by_layer"][key] for key in columns])}

    return run


def read(store):
    opened = featurestore.open(store)

    def run(task):
        for layer in task["layers"]:
            states = opened.select("rows").array(layer=layer)
        return lambda: {"states": states}

    return run


def question(store):
    opened = cache(featurestore.open)

    def run(task):
        result = getattr(analyses, task.pop("operation"))(opened(store), interval="test", **task)
        return lambda: {"auc": result.auc}

    return run
