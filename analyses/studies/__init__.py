"""The audit and the two papers, as recipes over the general operations."""

import os
from typing import Any

from analyses.studies.audit import audit
from analyses.studies.cross_format import cross_format
from analyses.studies.cross_position import cross_position
from analyses.studies.report import Report
from analyses.studies.runner import Runner
from featurestore.errors import NotFoundError, emit, listing, suggestion
from featurestore.opening import StoreLike, default_location, is_server, opened
from featurestore.options import takes
from featurestore.query import StudyOptions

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

    Args:
        store: A store or its location.
        name: `audit`, `cross-position` or `cross-format`.
        out: A folder to write the report's page, tables and figures into.

    Returns:
        The report.

    Raises:
        NotFoundError: If the store lacks the study's datasets. The message has the commands that make them.
        InputError: If the study does not take one of the options.
    """
    if name not in _STUDIES:
        raise NotFoundError(
            f"There is no study {name!r}.{suggestion(name, _STUDIES)} Choose one of {listing(_STUDIES)}."
        )
    asked = StudyOptions.of({option: value for option, value in options.items() if value is not None})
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
        runner.report.save(out)
    emit(runner.report.warnings)
    return runner.report
