import pytest

import featurestore


@pytest.fixture
def root(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def store(root):
    return featurestore.open(root, create=True)
