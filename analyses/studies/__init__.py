"""The audit and the two papers, as recipes over the general operations."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from analyses.studies.audit import audit
from analyses.studies.cross_format import cross_format
from analyses.studies.cross_position import cross_position
from analyses.studies.report import Report
from analyses.studies.runner import Runner
from featurestore.errors import NotFoundError, emit, listing, suggestion
from featurestore.opening import StoreLike, opened
from featurestore.options import takes
from featurestore.query import StudyOptions
from featurestore.utils.locations import default_location, is_server

_STUDIES = {"audit": audit, "cross-position": cross_position, "cross-format": cross_format}
_NEEDS = {
    "audit": ["generate --dataset questions.csv"],
    "cross-position": ["run --dataset cot_chains"],
    "cross-format": [
        "run --dataset arithmetic",
        "run --dataset capitals",
        "lens --dataset arithmetic,capitals",
    ],
}


@takes(StudyOptions)
def study(
    store: StoreLike, name: str, *, out: str | os.PathLike[str] | None = None, **options: Any
) -> Report:
    """Run the `audit` of a slice, or reproduce the `cross-position` or `cross-format` paper.

    `out` is a folder for the report's files.
    """
    if name not in _STUDIES:
        raise NotFoundError(
            f"There is no study {name!r}.{suggestion(name, _STUDIES)} Choose one of {listing(_STUDIES)}."
        )
    asked = StudyOptions.of(options)
    try:
        store = opened(store)
    except NotFoundError as error:
        if is_server(location := default_location(store)):
            raise
        commands = "".join(f"\n  ingest {words}" for words in _NEEDS[name])
        raise NotFoundError(f"There is no store at {location}. Fill one by:{commands}") from error
    runner = Runner(store, name, asked, out)
    _STUDIES[name](runner)
    if out is not None:
        runner.report.save(Path(out))
    emit(runner.report.warnings)
    return runner.report
