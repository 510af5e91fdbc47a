"""The two papers, as recipes over the general operations."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import featurestore
from analyses.api import emit
from analyses.studies.cross_format import cross_format
from analyses.studies.cross_position import cross_position
from analyses.studies.report import Report
from analyses.studies.runner import Runner
from featurestore.errors import NotFoundError, suggestion
from featurestore.opening import default_location
from featurestore.options import takes
from featurestore.query import StudyOptions

_STUDIES = {"cross-position": cross_position, "cross-format": cross_format}
_NEEDS = {
    "cross-position": ["run --dataset cot_chains"],
    "cross-format": [
        "run --dataset arithmetic",
        "run --dataset capitals",
        "lens --dataset arithmetic,capitals",
    ],
}


@takes(StudyOptions)
def study(store: Any, name: str, *, out: str | os.PathLike[str] | None = None, **options: Any) -> Report:
    """Reproduce the `cross-position` or `cross-format` paper. `out` is a folder for the report's files."""
    if name not in _STUDIES:
        raise NotFoundError(
            f"There is no study {name!r}.{suggestion(name, _STUDIES)} Choose {' or '.join(_STUDIES)}."
        )
    asked = StudyOptions.of(options)
    try:
        store = store if hasattr(store, "select") else featurestore.open(store)
    except NotFoundError as error:
        if default_location(store).startswith(("http://", "https://")):
            raise
        commands = "".join(f"\n  ingest {words}" for words in _NEEDS[name])
        raise NotFoundError(
            f"There is no store at {default_location(store)}. Fill one by:{commands}"
        ) from error
    runner = Runner(store, name, asked, out)
    _STUDIES[name](runner)
    if out is not None:
        runner.report.save(Path(out))
    emit(runner.report.warnings)
    return runner.report
