import pytest
from answer_tools import rows_of
from tiny_models import save_model

import ingest


@pytest.fixture(scope="session")
def reader(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("logs") / "reader")


@pytest.fixture
def stored(tmp_path, reader):
    """Ingests a log. Returns the result, and each chain's last row by its id."""

    def run(path, **options):
        result = ingest.generate(
            path, store=tmp_path / "store", **{"model": reader, "layers": "2", **options}
        )
        return result, {row["chain_id"]: row for row in rows_of(tmp_path / "store", result.dataset)}

    return run
