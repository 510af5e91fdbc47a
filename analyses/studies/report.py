"""A study's findings, tables and figures, and the files that they are written to."""

import base64
import csv
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jinja2
import pyarrow as pa

from analyses import charts
from analyses.results.base import Row
from featurestore.catalog.export import inert
from featurestore.catalog.frames import to_pandas
from featurestore.errors import NotFoundError, WarningCode, listing
from featurestore.storage.commits import now
from featurestore.utils.display import html_table, visible

PUBLISHED = "published (Qwen2.5-7B-Instruct)"
_PAGES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
)


@dataclass
class Section:
    title: str
    method: str
    findings: list[str]
    tables: dict[str, list[Row]]
    figures: dict[str, Any]
    cautions: list[str]
    answers: list[Row]  # the results that it was made from
    is_brief: bool  # its findings and figures say it all, so its tables are shown on request

    @property
    def queries(self) -> list[Row]:
        return [{"operation": answer["operation"], **answer["query"]} for answer in self.answers]


@dataclass(repr=False)
class Report:
    """`table` is the headline table and `plot()` the main figure. `tables` and `plot(name)` give the others."""

    study: str
    options: dict[str, Any]
    versions: dict[str, str]
    title: str = ""
    method: str = ""
    model: str = ""
    quotes_paper: bool = False
    headline: str = ""  # the name of a table
    datasets: list[Row] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    created: str = field(default_factory=now)
    warning_codes: list[str] = field(default_factory=list)
    verdict: str = ""  # the audit's, in words
    results: dict[str, Any] = field(default_factory=dict)  # what results.json opens with
    _drawn: dict[str, str] = field(default_factory=dict)

    def warn(self, code: WarningCode, message: str) -> None:
        """Add a warning."""
        self.warnings.append(message)
        self.warning_codes.append(code.value)

    @property
    def tables(self) -> dict[str, pa.Table]:
        """Every table, by name."""
        return {
            name: pa.Table.from_pylist(rows) for part in self.sections for name, rows in part.tables.items()
        }

    @property
    def table(self) -> pa.Table:
        """The headline table."""
        return self.tables[self.headline]

    def to_pandas(self, name: str | None = None) -> Any:
        """One table by its name, as a DataFrame. By default the headline table."""
        return to_pandas(_named(self.tables, name or self.headline, "table"))

    def plot(self, name: str | None = None) -> Any:
        """One figure by its name, as an Altair chart. By default the first."""
        figures = {key: chart for part in self.sections for key, chart in part.figures.items()}
        return _named(figures, name or next(iter(figures)), "figure")

    def to_dict(self) -> dict[str, Any]:
        """What `results.json` holds."""
        keys = ("study", "model", "created", "datasets", "options", "versions", "warnings", "warning_codes")
        parts = ("title", "method", "findings", "cautions", "queries")
        return {
            **self.results,
            **{key: getattr(self, key) for key in keys},
            "sections": [
                {**{k: getattr(s, k) for k in parts}, "tables": list(s.tables)} for s in self.sections
            ],
            "tables": {name: rows for part in self.sections for name, rows in part.tables.items()},
            "answers": [answer for part in self.sections for answer in part.answers],
        }

    def __repr__(self) -> str:
        lines = [f"{self.title} {self.model}", *filter(None, [self.verdict])]
        for part in self.sections:
            lines += ["", part.title, *(f"  {sentence}" for sentence in part.findings)]
        return "\n".join(map(visible, lines))

    def _svg(self, name: str) -> str:
        if name not in self._drawn:
            self._drawn[name] = charts.rendered(self.plot(name), "svg").decode()
        return self._drawn[name]

    def _repr_html_(self, is_page: bool = False) -> str:
        return _PAGES.get_template("report.html").render(
            report=self,
            is_page=is_page,
            image=lambda name: base64.b64encode(self._svg(name).encode()).decode(),
            table=lambda rows: html_table([_shown(row, rows) for row in rows]),
        )

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write report.html, results.json, tables/*.csv, and figures/*.png and *.pdf into the folder."""
        folder, results = Path(folder), self.to_dict()
        for name in ("tables", "figures"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "results.json").write_text(json.dumps(results, indent=1, allow_nan=False), "utf-8")
        for name, rows in results["tables"].items():
            with (folder / "tables" / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                lines = [list(rows[0]), *(row.values() for row in rows)]
                csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(map(inert, line) for line in lines)
        for name in (name for section in self.sections for name in section.figures):
            for kind in ("png", "pdf"):
                content = charts.rendered(self.plot(name), kind, self._svg(name))
                (folder / "figures" / f"{name}.{kind}").write_bytes(content)
        (folder / "report.html").write_text(self._repr_html_(is_page=True), "utf-8")


def _named(items: dict[str, Any], name: str, what: str) -> Any:
    if name not in items:
        raise NotFoundError(f"The study has no {what} {name!r}. It has: {listing(items)}.")
    return items[name]


def _shown(row: Row, rows: list[Row]) -> Row:
    """Without empty columns. Published numbers keep the digits that the paper gives."""
    published = {
        key: f"{value:.4f}".removesuffix("0")
        for key, value in row.items()
        if value and key.startswith("published")
    }
    return {
        key.replace("_", " "): value
        for key, value in (row | published).items()
        if any(other[key] is not None for other in rows)
    }
