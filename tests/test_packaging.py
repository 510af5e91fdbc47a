"""An installed package has the files that a checkout has."""

import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_every_file_that_is_not_a_module_is_package_data():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    for package in ("featurestore", "ingest", "analyses", "server"):
        patterns = [*declared.get(package, []), *(f"**/{pattern}" for pattern in declared["*"])]
        packaged = {path for pattern in patterns for path in (ROOT / package).glob(pattern)}
        files = [path for path in (ROOT / package).rglob("*") if path.is_file()]
        assert [path for path in files if path.suffix not in (".py", ".pyc") and path not in packaged] == []
