"""Random writers, interleaved at each storage call, against a model of what the store should hold.

`ROUNDS=500 pytest …` runs longer.
"""

import os
import random
import uuid
from typing import NamedTuple

import numpy as np
import pytest
from store_tools import local_s3
from tiny_models import save_model
from turns import Killed, Turns

import featurestore
import ingest
from featurestore import ConflictError, NotFoundError
from featurestore.catalog.database import Catalog
from featurestore.storage import commits
from featurestore.storage.objects import connect
from featurestore.writing import maintenance

pytestmark = pytest.mark.filterwarnings("ignore::featurestore.FeatureStoreWarning")
IDS = ["a", "b", "c", "d"]
LABELS = {"first": [0, 1, 0, 1], "second": [1, 1, 0, 0], "third": [0, 1, 1, 0]}
BACKED_UP = {"x": ("one", "first"), "y": ("ingested", "first")}
WEIGHTS = {"add": 3, "ingest": 1, "relabel": 1, "rm": 3, "copy": 4, "gc": 4}


class Step(NamedTuple):
    verb: str
    name: str
    content: str  # the states that it adds
    labels: str  # that it relabels with
    force: bool  # --replace, or --unfinished

    def applied(self, held):
        """The model: a store is its datasets' states and labels by name. None if the step must be refused."""
        old = held.get(self.name)
        if self.verb == "gc":
            return held
        if self.verb == "rm":
            return {name: own for name, own in held.items() if name != self.name}
        if self.verb == "relabel":
            return old and held | {self.name: (old[0], self.labels)}
        new = BACKED_UP[self.name] if self.verb == "copy" else (self.content, "first")
        if old in (None, new) or self.force:
            return held | {self.name: new}
        return held if self.verb != "copy" and old[0] == new[0] else None  # a repeat keeps newer labels


class Lab:
    def __init__(self, url, folder, model):
        self.url, self.model, self.storage = url, model, connect(url)
        self.store = featurestore.open(url, create=True)
        self.states = dict(
            zip(("one", "two"), np.random.default_rng(0).normal(size=(2, 4, 2, 3)).astype("f"), strict=True)
        )
        self.do(Step("add", "x", "one", "", False))
        self.do(Step("ingest", "y", "ingested", "", False))
        self.states["ingested"] = self.store.select("y").array()
        self.store.copy_to(folder / "backup")
        self.backup, self.held = featurestore.open(folder / "backup"), BACKED_UP

    def do(self, step):
        store, name, labels = featurestore.open(self.url), step.name, LABELS["first"]
        if step.verb == "add":
            meta = {"chain_id": IDS, "label": labels}
            store.add(name, self.states[step.content], meta, model="toy", replace=step.force)
        elif step.verb == "ingest":
            rows = [
                {"id": id, "text": f"It is {id}.", "label": own} for id, own in zip(IDS, labels, strict=True)
            ]
            options = {"model": self.model, "model_name": "toy", "layers": "0-1", "device": "cpu"}
            ingest.run(rows, store=self.url, name=name, replace=step.force, **options)
        elif step.verb == "relabel":
            store.relabel(name, {"chain_id": IDS, "label": LABELS[step.labels]})
        elif step.verb == "rm":
            store.remove(name)
        elif step.verb == "copy":
            self.backup.copy_to(self.url, dataset=name, replace=step.force)
        else:
            store.gc(unfinished=step.force)

    def watch(self, writer, call, key, result):
        is_commit = call == "create" and key.startswith("commits/") and result
        if is_commit:
            self.held = self.steps[writer].applied(self.held)
            assert self.held is not None, "a step that had to be refused was committed"
            self.seen.append(self.held)
            self.committed.add(writer)
        if is_commit or (call == "delete" and key.startswith("entries")):
            present = self.storage.sizes("entries")
            for entry, record in commits.latest(self.storage).entries.items():
                chunks = [f"hidden.zarr/hidden/c/0/{index}/0" for index in (0, 1) if record.type == "states"]
                for name in (*record.files, *chunks):
                    assert f"entries/{entry}/{name}" in present, "a live dataset has lost its files"

    def play(self, turns, steps):
        """Returns the verbs that made a commit."""
        self.steps, self.seen, self.committed = steps, [self.held], set()
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Catalog, "path", lambda _: None)  # it is slow, and is built once below
            errors = turns.run([lambda step=step: self.do(step) for step in steps])
        for error in errors:
            if error and not isinstance(error, ConflictError | NotFoundError | Killed):
                raise error
        for writer, (step, error) in enumerate(zip(steps, errors, strict=True)):
            if error is None:
                assert any(step.applied(held) == held for held in self.seen), (
                    f"{step} only said that it was done"
                )
            elif not isinstance(error, Killed):
                assert writer not in self.committed, f"{step} was committed, and said: {error}"
        assert self.store.verify() == []
        rows = self.store.sql("SELECT dataset, list(label ORDER BY row) FROM examples GROUP BY 1").to_pydict()
        assert dict(zip(*rows.values(), strict=True)) == {
            name: LABELS[own] for name, (_, own) in self.held.items()
        }
        for name, (content, _) in self.held.items():
            np.testing.assert_allclose(self.store.select(name).array(), self.states[content], atol=1e-6)
        return {steps[writer].verb for writer in self.committed}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def lab(request, tmp_path, model):
    if request.param == "folder":
        yield Lab(str(tmp_path / "store"), tmp_path, model)
    else:
        with local_s3():
            yield Lab(f"s3://bucket/{uuid.uuid4().hex}", tmp_path, model)


def interleave(lab, patch, rounds):
    rng, committed = random.Random(int(os.environ.get("SEED", "0"))), set()
    turns = Turns(patch, lab.url, rng, lab.watch)

    def step():
        (verb,) = rng.choices(list(WEIGHTS), WEIGHTS.values())
        content = "ingested" if verb == "ingest" else rng.choice(["one", "two"])
        return Step(verb, rng.choice("xxy"), content, rng.choice(["second", "third"]), rng.random() < 0.5)

    for _ in range(int(os.environ.get("ROUNDS", rounds))):
        committed |= lab.play(turns, [step() for _ in range(4)])
    return committed


@pytest.mark.parametrize(("lab", "rounds"), [("folder", 25), ("s3", 8)], indirect=["lab"])
@pytest.mark.slow
def test_no_interleaving_loses_data(lab, monkeypatch, rounds):
    committed = interleave(lab, monkeypatch, rounds)
    assert committed == set(WEIGHTS) if rounds > 20 else committed >= {"gc", "copy"}
    lab.store.gc(unfinished=True)
    assert set(lab.storage.children("entries")) == set(commits.latest(lab.storage).entries)


@pytest.mark.parametrize("lab", ["folder", *["s3"] * ("ROUNDS" in os.environ)], indirect=True)
@pytest.mark.slow
def test_it_finds_the_race_of_a_gc_that_only_looks_before_it_deletes(lab, monkeypatch):
    def look_and_delete(storage, entries):
        for entry in sorted(entries):
            if entry not in commits.latest(storage).entries:
                storage.delete(f"entries/{entry}")
        return entries

    monkeypatch.setattr(maintenance, "delete_entries", look_and_delete)
    with pytest.raises(AssertionError, match="has lost its files"):
        interleave(lab, monkeypatch, 300)
