"""A study's findings, tables and figures, and the files that they are written to."""

from __future__ import annotations

import base64
import csv
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import Any

import pyarrow as pa

from analyses import charts
from analyses.results import captions
from featurestore.catalog.export import inert
from featurestore.catalog.frames import to_pandas
from featurestore.errors import NotFoundError, WarningCode, listing
from featurestore.storage.commits import now
from featurestore.utils.display import html_table, visible

PUBLISHED = "published (Qwen2.5-7B-Instruct)"
_ABOUT_PUBLISHED = (
    "Columns marked <i>published</i> quote the paper, or subtract two of its figures; it used its own data. Every "
    "other number was computed in this run from stored states."
)
_ABOUT_INTERVALS = (
    "Intervals are 95%. A test interval resamples the test rows under fixed probes, and leaves out the luck of the "
    "training rows, often the larger part in a transfer. A refit interval counts both."
)
_FOLDED_ROWS = 16  # a longer table is shown on request
_FILE_ONLY_ROWS = 200

Row = dict[str, Any]
Rows = list[Row]


@dataclass
class Section:
    title: str
    method: str
    findings: list[str] = field(default_factory=list)
    tables: dict[str, Rows] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)
    cautions: list[str] = field(default_factory=list)
    questions: Rows = field(default_factory=list)
    answers: Rows = field(default_factory=list)  # of those questions
    earlier: Rows = field(default_factory=list)  # the answers of the last section before it that asked any
    quotes_paper: bool = False
    is_brief: bool = False  # its findings and figures say it all, so its tables are shown on request

    def find(self, sentence: str) -> None:
        self.findings.append(sentence)

    def table(self, name: str, rows: Rows) -> None:
        """The paper's figures are kept only beside the datasets that follow the paper's."""
        self.tables[name] = [
            {k: v for k, v in row.items() if self.quotes_paper or k != PUBLISHED} for row in rows
        ]

    def figure(self, name: str, chart: Any, note: Sequence[str] = (), also: Sequence[Row] = ()) -> None:
        """It shows what the section has asked so far, or else the section before it; and the answers `also`."""
        shown = [*also, *(self.answers or self.earlier)]
        self.figures[name] = charts.styled(chart, self.title, [*captions.caption(shown), *note], shown)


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
    datasets: Rows = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    created: str = field(default_factory=now)
    warning_codes: list[str] = field(default_factory=list)
    verdict: str = ""  # the audit's, in words
    results: dict[str, Any] = field(default_factory=dict)  # what results.json opens with
    _drawn: dict[str, str] = field(default_factory=dict)

    def warn(self, code: WarningCode, message: str) -> None:
        """Add a warning, once."""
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
        if name is not None and name not in self.tables:
            raise NotFoundError(f"The study has no table {name!r}. It has: {listing(self.tables)}.")
        return to_pandas(self.tables[name or self.headline])

    def plot(self, name: str | None = None) -> Any:
        """One figure by its name, as an Altair chart."""
        figures = {key: chart for part in self.sections for key, chart in part.figures.items()}
        if name is not None and name not in figures:
            raise NotFoundError(f"The study has no figure {name!r}. It has: {listing(figures)}.")
        return figures[name or next(iter(figures))]

    def to_dict(self) -> dict[str, Any]:
        """What `results.json` holds."""
        keys = ("study", "model", "created", "datasets", "options", "versions", "warnings", "warning_codes")
        parts = ("title", "method", "findings", "cautions", "questions")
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

    def _repr_html_(self) -> str:
        parts = [
            f"<h1>{escape(self.title)}</h1><p class=lead>{escape(self.model)}</p>",
            *([f"<p class=verdict>{escape(self.verdict)}</p>"] if self.verdict else []),
            f"<p>{escape(self.method)}</p>",
            *([f"<p>{_ABOUT_PUBLISHED}</p>"] if self.quotes_paper else []),
            f"<p>{_ABOUT_INTERVALS}</p>",
            *(f"<p class=warning>{escape(warning)}</p>" for warning in self.warnings),
            *(self._section(number, part) for number, part in enumerate(self.sections, start=1)),
            "<h2>Provenance</h2>",
        ]
        keys = ("dataset", "weights_id", "dtype", "site", "read", "n_examples", "fingerprint")
        parts.append(
            f"<div class=table>{html_table([{key: d[key] for key in keys} for d in self.datasets])}</div>"
        )
        for title, facts in (("Options", self.options), ("Versions", self.versions)):
            given = ", ".join(f"{key} {value}" for key, value in facts.items() if value is not None)
            parts.append(f"<p class=method>{title}: {escape(given)}.</p>")
        parts.append(
            f"<p class=method>Made {self.created}. results.json has every question with its options.</p>"
        )
        return "\n".join(parts)

    def _section(self, number: int, section: Section) -> str:
        parts = [f"<h2>{number}. {escape(section.title)}</h2><p class=method>{escape(section.method)}</p>"]
        parts.append(_list(section.findings))
        for name in section.figures:
            data = base64.b64encode(self._svg(name).encode()).decode()
            parts.append(f'<figure><img alt="{name}" src="data:image/svg+xml;base64,{data}"></figure>')
        for name, rows in section.tables.items():
            if len(rows) > _FILE_ONLY_ROWS:
                parts.append(f"<p class=method>Its {len(rows)} rows are in tables/{name}.csv.</p>")
                continue
            shown = [
                {
                    key.replace("_", " "): _shown(key, row[key])
                    for key in row
                    if any(r[key] is not None for r in rows)
                }
                for row in rows
            ]
            kind = "table text" if "text" in rows[0] and "row" in rows[0] else "table"
            table = f'<div class="{kind}">{html_table(shown)}</div>'
            is_long = section.is_brief or len(rows) > _FOLDED_ROWS
            parts.append(f"<details><summary>Table: {name}</summary>{table}</details>" if is_long else table)
        if section.cautions:
            parts.append(
                f"<details><summary>Cautions ({len(section.cautions)})</summary>{_list(section.cautions)}</details>"
            )
        return "\n".join(parts)

    def save(self, folder: str | Path) -> None:
        """Write report.html, results.json, tables/*.csv, and figures/*.png and *.pdf."""
        folder = Path(folder)
        for name in ("tables", "figures"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / "results.json").write_text(json.dumps(self.to_dict(), indent=1, allow_nan=False), "utf-8")
        for section in self.sections:
            for name, rows in section.tables.items():
                with (folder / "tables" / f"{name}.csv").open("w", newline="", encoding="utf-8") as file:
                    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
                    csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
                        [[inert(value) for value in line] for line in lines]
                    )
            for name in section.figures:
                for kind in ("png", "pdf"):
                    content = charts.rendered(self.plot(name), kind, self._svg(name))
                    (folder / "figures" / f"{name}.{kind}").write_bytes(content)
        style = files(__package__).joinpath("report.css").read_text("utf-8")
        (folder / "report.html").write_text(
            '<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content="width=device-width">'
            f"<title>{escape(self.title)}</title><style>{style}</style><main>{self._repr_html_()}</main></html>",
            "utf-8",
        )


def _shown(key: str, value: Any) -> Any:
    """Published figures keep the digits that the paper gives."""
    return (
        f"{value:.4f}".removesuffix("0")
        if key.startswith("published") and isinstance(value, float)
        else value
    )


def _list(sentences: list[str]) -> str:
    return "<ul>" + "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences) + "</ul>"
