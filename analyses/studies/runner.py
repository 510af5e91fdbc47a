"""What a study works with: its queries, and the sections that it makes of their results."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from analyses import charts
from analyses.api import ask
from analyses.operations import OPERATIONS
from analyses.results import Result, captions
from analyses.results.base import Row, interval_note
from analyses.studies.report import PUBLISHED, Report, Section
from analyses.utils.execution import Execution
from featurestore.errors import ConflictError, InputError, listing
from featurestore.query import StudyOptions, described
from featurestore.utils.display import flag
from featurestore.utils.progress import say
from featurestore.utils.version import versions

_PACKAGES = ("numpy", "scipy", "scikit-learn", "duckdb", "zarr", "altair")


class Runner:
    def __init__(
        self, store: Any, name: str, options: StudyOptions, out: str | os.PathLike[str] | None
    ) -> None:
        self.store, self.options, self._out = store, options, out
        self.report = Report(name, described(options), versions(*_PACKAGES))
        self.shared: Row = {}  # the options of all of the study's queries
        self._results: list[Result] = []  # since the last section
        self.execution = Execution()

    def accept(self, names: Iterable[str]) -> None:
        """Refuse any other option."""
        if given := [
            flag(name) for name in self.options.model_dump(exclude_defaults=True) if name not in names
        ]:
            raise InputError(f"The {self.report.study} study does not take {listing(given)}. Leave it out.")

    def make_folder(self) -> None:
        """Before the work, rather than after it."""
        if self._out is not None:
            if Path(self._out).is_file():
                raise InputError(f"{self._out} is a file. Give a folder as --out.")
            Path(self._out).mkdir(parents=True, exist_ok=True)

    def ask(self, operation: str, **options: Any) -> Any:
        if "task" in OPERATIONS[operation].query.model_fields:
            options["task"] = "binary"  # the reports are about AUCs
        result = ask(operation, self.store, self.shared | options, execution=self.execution)
        known = {item["fingerprint"] for item in self.report.datasets}
        if known and any(item["fingerprint"] not in known for item in result.datasets):
            raise ConflictError("A dataset was replaced while the study ran. Run the study again.")
        self._results.append(result)
        return result

    def read(self, datasets: Sequence[Row]) -> None:
        """Name what the report is about."""
        self.report.datasets = [{key: item[key] for key in item if key != "slices"} for item in datasets]
        self.report.model = datasets[0]["model"]

    def section(
        self,
        title: str,
        method: str,
        findings: Iterable[str],
        tables: Mapping[str, list[Row]],
        figures: Mapping[str, Any] | None = None,
        also: Sequence[Row] = (),
        is_brief: bool = False,
    ) -> None:
        """Of the results since the last section. A figure is a result, or a chart of those and the answers `also`."""
        say(f"{self.report.study}: {title}")
        answers = [result.to_record() for result in self._results]
        cautions = list(dict.fromkeys(warning for result in self._results for warning in result.warnings))
        self._results, shown = [], [*also, *answers]

        def finished(chart: Any) -> Any:
            if isinstance(chart, Result):
                return chart.plot()
            note = interval_note(shown[0]["query"]) if "interval" in shown[0]["query"] else []
            return charts.styled(chart, title, [*captions.caption(shown), *note], shown)

        # The paper's numbers are kept only beside the datasets that follow the paper's.
        tables = {
            name: [
                {key: row[key] for key in row if self.report.quotes_paper or key != PUBLISHED} for row in rows
            ]
            for name, rows in tables.items()
            if rows
        }
        figures = {name: finished(chart) for name, chart in (figures or {}).items()}
        self.report.sections.append(
            Section(title, method, list(findings), tables, figures, cautions, answers, is_brief)
        )
