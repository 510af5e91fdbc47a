import gc
import os

import pytest
from store_tools import NO_AWS_ACCOUNT
from support import SMOL, planted_store

# Tests run side by side, and torch's threads stall when they have to share cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in ("FEATURESTORE", "FEATURESTORE_TOKEN", "OPENAI_API_KEY"):
    os.environ.pop(name, None)
# No test may find the developer's AWS account, or ask a cloud machine for its role.
for name in [name for name in os.environ if name.startswith("AWS_")]:
    del os.environ[name]
os.environ.update(NO_AWS_ACCOUNT)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["FEATURESTORE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _no_waiting_for_the_disk():
    """Only a power cut would show a flush. Its order is tested by noting the calls, and subprocesses make it."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)  # which also refuses a closed file
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """For tests of judges, whose servers may get a port that an earlier one had."""
    monkeypatch.setenv("FEATURESTORE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def one_thread(monkeypatch):
    """For tests of thousands of tiny fits, where threads only wait for each other."""
    monkeypatch.setattr("analyses.utils.execution.cpu_count", lambda: 1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """See `planted_store`. Tests must not change it."""
    return planted_store(tmp_path_factory.mktemp("planted"))


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """Real states of the three built-in datasets, at layers 0, 9 and 18. Tests must not change it."""
    import filelock

    import featurestore
    import ingest

    base = tmp_path_factory.getbasetemp()
    path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "real"
    with filelock.FileLock(f"{path}.lock"):
        for name, n in (("cot_chains", 60), ("arithmetic", 200), ("capitals", 360)):
            ingest.run(name, store=path, model=SMOL, n=n, layers="0,9,18", device="cpu", dtype="float32")
    return featurestore.open(path)
