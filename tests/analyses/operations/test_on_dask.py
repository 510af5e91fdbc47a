"""Sweeps and matrices on Dask's real worker processes give what one process gives."""

import importlib
import json
import os
import signal

import pytest
from store_tools import command, local_s3

import analyses
from analyses.operations.grid import Grid
from featurestore import FeatureStoreError
from featurestore.utils.clusters import dask_client

pytestmark = pytest.mark.slow
QUERY = {"train": "final", "test": "intermediate", "layers": "1-4", "bootstrap": 100}


@pytest.fixture(scope="module")
def client(planted):
    import dask

    # S3 comes first, so that the workers inherit its address.
    with (
        local_s3(),
        dask.config.set({"distributed.scheduler.allowed-failures": 1}),
        dask_client(None, [{}, {}]) as client,
    ):
        planted.copy_to("s3://bucket/planted")
        yield client


@pytest.mark.parametrize("operation", [analyses.sweep, analyses.matrix])
def test_on_a_folder_and_on_s3(client, planted, operation):
    alone = operation(planted, **QUERY).cells
    for place in (planted, "s3://bucket/planted"):
        assert operation(place, **QUERY, scheduler=client.scheduler.address).cells == alone
    assert any(
        client.run(lambda: len(importlib.import_module("analyses.operations.grid")._on_this_worker)).values()
    )


def test_a_matrix_sends_its_probes_once(client, planted, monkeypatch):
    sent, each = [], Grid.each

    class Counted(dict):
        def __reduce__(self):
            sent.append(self)
            return dict, (dict(self),)

    monkeypatch.setattr(
        Grid, "each", lambda self, name, layers, *more: each(self, name, layers, *map(Counted, more))
    )
    counts = []
    for layers in ("1-2", "1-4"):
        analyses.matrix(planted, **QUERY | {"layers": layers}, scheduler=client.scheduler.address)
        counts.append(len(sent))
        sent.clear()
    assert counts[0] == counts[1] > 0


def test_a_killed_worker_changes_nothing(client, planted, tmp_path):
    def arm(marker):
        """The first worker to start on a column dies instead, and takes the probes with it."""
        grid = importlib.import_module("analyses.operations.grid").Grid
        column = grid.column

        def deadly(*arguments):
            try:
                os.mkdir(marker)
            except FileExistsError:
                return column(*arguments)
            os.kill(os.getpid(), signal.SIGKILL)

        grid.column = deadly

    client.run(arm, marker := tmp_path / "killed")
    spread = analyses.matrix("s3://bucket/planted", **QUERY, scheduler=client.scheduler.address)
    assert marker.exists() and spread.cells == analyses.matrix(planted, **QUERY).cells


def test_workers_that_keep_dying_are_explained(client, planted):
    def arm():
        grid = importlib.import_module("analyses.operations.grid").Grid
        grid.cells = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    client.wait_for_workers(2)
    client.run(arm)
    with pytest.raises(FeatureStoreError, match="lack of memory"):
        analyses.sweep(planted, train="final", layers="2", scheduler=client.scheduler.address)


def test_workers_starts_a_cluster_of_its_own(planted):
    words = ["sweep", "--train", "final", "--bootstrap", 100, "--store", planted.location, "--json"]
    alone, spread = (
        json.loads(command("featurestore", *words, *more).stdout) for more in ([], ["--workers", 2])
    )
    assert spread == alone
