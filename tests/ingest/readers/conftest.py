import pytest
from source_tools import saver


@pytest.fixture
def save(tmp_path):
    return saver(tmp_path)
