"""An installed package has the files and the libraries that it needs."""

import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import featurestore

ROOT = Path(__file__).parents[1]
PACKAGES = ("featurestore", "ingest", "analyses", "server")


def test_the_version_is_the_changelogs_newest():
    """An ingest's shortcut and the server's cache trust whatever was made under the same version."""
    assert featurestore.__version__ == re.search(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1]


def test_every_file_that_is_not_a_module_is_package_data():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["package-data"]
    for package in PACKAGES:
        patterns = [*declared.get(package, []), *(f"**/{pattern}" for pattern in declared["*"])]
        packaged = {path for pattern in patterns for path in (ROOT / package).glob(pattern)}
        files = [path for path in (ROOT / package).rglob("*") if path.is_file()]
        assert [path for path in files if path.suffix not in (".py", ".pyc") and path not in packaged] == []


def test_every_imported_library_is_declared():
    """What only the `ingest` extra brings is missing where a store is only read or probed."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras, distributions = project["optional-dependencies"], packages_distributions()
    for package in PACKAGES:
        allowed = [
            "pandas",
            "xarray",
            "distributed",
            *(["ingest", "inspect"] if package in ("ingest", "server") else []),
        ]
        lines = [*project["dependencies"], *(line for extra in allowed for line in extras[extra])]
        declared = {canonicalize_name(Requirement(line).name) for line in lines}
        source = "\n".join(path.read_text() for path in (ROOT / package).rglob("*.py"))
        imported = set(re.findall(r"^ *(?:from|import) (\w+)[\w.]*(?: import | as |$)", source, re.M))
        libraries = imported - {*PACKAGES, *sys.stdlib_module_names}
        assert [
            name for name in libraries if declared.isdisjoint(map(canonicalize_name, distributions[name]))
        ] == []
