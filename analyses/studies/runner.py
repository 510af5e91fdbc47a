"""What a recipe works with: its datasets, its questions, and words for its numbers."""

from __future__ import annotations

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from analyses.api import ask
from analyses.operations import OPERATIONS
from analyses.results import Cell, CompareResult, interval, interval_note
from analyses.studies.report import PUBLISHED, Report, Section
from analyses.utils.execution import Execution
from featurestore.catalog import slices
from featurestore.errors import ConflictError, InputError, NotFoundError, WarningCode, listing
from featurestore.query import StudyOptions
from featurestore.utils.locations import default_location
from featurestore.utils.progress import say
from featurestore.utils.version import versions

if TYPE_CHECKING:
    from featurestore import RemoteStore, Store

_PACKAGES = ("numpy", "scipy", "scikit-learn", "duckdb", "zarr", "altair")
AUDIT_OPTIONS = ("by", "layers", "train_where", "target", "group_by", "flip")
TEST_NOTE = interval_note("test", is_transfer=True)


class Runner:
    def __init__(
        self, store: Store | RemoteStore, name: str, options: StudyOptions, out: str | os.PathLike[str] | None
    ) -> None:
        self.store, self.options, self._out = store, options, out
        self.report = Report(name, options.model_dump(), versions(*_PACKAGES))
        self.probe: dict[str, Any] = {}  # the options that all of the study's questions share
        self._execution = Execution()
        self._execution.fitted = {}

    def refuse(self, *names: str) -> None:
        if given := [
            "--" + name.replace("_", "-") for name in names if getattr(self.options, name) is not None
        ]:
            raise InputError(f"The {self.report.study} study does not take {listing(given)}. Leave it out.")

    def command(self, verb: str, dataset: str, model: str | None) -> str:
        words = ["ingest", verb, "--dataset", dataset, *(["--model", model] if model else [])]
        is_default = (
            self.store.location == os.path.abspath(default_location(None))
            or self.store.location[:4] == "http"
        )
        return shlex.join(words if is_default else [*words, "--store", self.store.location])

    def datasets(self, *names: str) -> list[dict[str, Any]]:
        """These datasets of one model, or an error with the commands that make them."""
        stored, model = self.store.datasets(), self.options.model
        models = sorted({item["model"] for item in stored})
        if model is None:
            holders = [m for m in models if set(names) <= {d["dataset"] for d in stored if d["model"] == m}]
            if len(holders := holders or models) > 1:
                raise InputError(
                    f"The store has several models: {listing(holders)}. Choose one with --model."
                )
            model = holders[0] if holders else None
        elif any(known == model or known.endswith("/" + model) for known in models) or os.path.isdir(model):
            model = slices.find_model(models, model)
        found = {item["dataset"]: item for item in stored if item["model"] == model}
        if missing := [name for name in names if name not in found]:
            commands = [self.command("run", name, model) for name in missing]
            if self.report.study == "cross-format":
                commands.append(self.command("lens", ",".join(names), model))
            raise NotFoundError("\n  ".join([f"The study needs {listing(missing)}. Run:", *commands]))
        self.check_out()
        self.report.model = str(model)
        self.report.quotes_paper = names in (("cot_chains",), ("arithmetic", "capitals"))
        self.report.datasets = [{k: v for k, v in found[name].items() if k != "slices"} for name in names]
        shared = {"bootstrap": self.options.bootstrap, "seed": self.options.seed, "resample": "rows"}
        shared |= {"interval": "test", "auc_method": "pooled"}
        self.probe = {"model": model, "dataset": ",".join(names), **shared}
        return [found[name] for name in names]

    def check_out(self) -> None:
        """Before the work, rather than after it."""
        if self._out is not None:
            if Path(self._out).is_file():
                raise InputError(f"{self._out} is a file. Give a folder as --out.")
            Path(self._out).mkdir(parents=True, exist_ok=True)

    def section(self, title: str, method: str) -> Section:
        say(f"{self.report.study}: {title}")
        earlier = next((part.answers for part in reversed(self.report.sections) if part.answers), [])
        self.report.sections.append(
            Section(title, method, earlier=earlier, quotes_paper=self.report.quotes_paper)
        )
        return self.report.sections[-1]

    def ask(self, operation: str, **options: Any) -> Any:
        if "task" in OPERATIONS[operation].query.model_fields:
            options["task"] = "binary"  # the reports are about AUCs
        result = ask(operation, self.store, {**self.probe, **options}, execution=self._execution)
        if not self.report.datasets:  # a study of one question is about whatever that read
            read = {(item["fingerprint"], item["dataset"]) for item in result.datasets}
            stored = [
                item for item in self.store.datasets() if (item["fingerprint"], item["dataset"]) in read
            ]
            self.report.datasets = [{k: v for k, v in item.items() if k != "slices"} for item in stored]
            self.report.model = result.datasets[0]["model"]
        known = {item["fingerprint"] for item in self.report.datasets}
        if any(item["fingerprint"] not in known for item in result.datasets):
            raise ConflictError("A dataset was replaced while the study ran. Run the study again.")
        section = self.report.sections[-1]
        section.questions.append({"operation": operation, **result.query})
        section.answers.append(result.to_record())
        section.cautions += [warning for warning in result.warnings if warning not in section.cautions]
        return result

    def controls(self, train: str, test: str, layer: int) -> None:
        section = self.section(
            "Controls",
            f"{train} → {test} at layer {layer}, beside refits on shuffled labels, random directions, a "
            "classifier that sees only the text, and the model's confidence where it is stored. "
            "For shuffles and directions, low to high is the middle 95%.",
        )
        result = self.ask("controls", train=train, test=test, layer=layer)
        section.table("controls", result.table.to_pylist())
        section.figures["controls"] = result.plot()
        for code, message in result.cautions:
            if code == WarningCode.BASELINE_LEFT_OUT:
                section.find(message)
        for control in result.controls:
            if control.p_value is not None:
                doubt = (
                    " It often does as well, so the probe's AUC may be luck."
                    if control.p_value > 0.05
                    else ""
                )
                section.find(
                    f"The control with {control.control} has mean AUC {control.auc:.3f}, against the probe's "
                    f"{result.probe.auc:.3f} (p = {control.p_value:.3f}).{doubt}"
                )
            else:
                bounds = interval(control.lead_low, control.lead_high)
                section.find(
                    f"The {control.control} baseline scores {control.auc:.3f}; "
                    f"the probe's lead is {control.lead:+.3f} ({result.probe.interval} interval {bounds})."
                )


def row(name: str, cell: Cell, published: float | None = None, **more: Any) -> dict[str, Any]:
    figures = {
        key: getattr(cell, key)
        for key in ("auc", "ci_low", "ci_high", "interval", "auc_within_folds", "n_test")
    }
    return {"analysis": name, "layer": cell.layer, **more, **figures, PUBLISHED: published}


def gap_row(name: str, result: CompareResult, published: float | None = None) -> dict[str, Any]:
    figures = {key: getattr(result, key) for key in ("difference", "ci_low", "ci_high", "paired")}
    return {"comparison": name, **figures, "interval": result.first.interval, PUBLISHED: published}


def dots(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {"name": r["analysis"], "value": r["auc"], "low": r["ci_low"], "high": r["ci_high"]} for r in rows
    ]


def is_above_chance(cell: Cell) -> bool:
    return cell.ci_low is not None and cell.ci_low > 0.5


def figure(cell: Cell) -> str:
    """An AUC in words, with where its interval lies."""
    if cell.ci_low is None:
        return f"{cell.auc:.3f} (too few groups for an interval)"
    is_below = cell.ci_high is not None and cell.ci_high < 0.5
    verdict = "above 0.5" if is_above_chance(cell) else "below 0.5" if is_below else "includes 0.5"
    return f"{cell.auc:.3f} ({cell.interval} interval {interval(cell.ci_low, cell.ci_high)}, {verdict})"


def gap(result: CompareResult, first: str, second: str) -> str:
    """A comparison as a sentence."""
    kind, ends = result.first.interval, interval(result.ci_low, result.ci_high)
    bounds = f"{result.difference:+.3f}, " + (
        f"{kind} interval {ends}" if ends else "too few groups for an interval"
    )
    if (result.ci_low or 0) > 0 or (result.ci_high or 0) < 0:
        return f"{first} is {'higher' if result.difference > 0 else 'lower'} than {second} ({bounds})."
    return f"{first} and {second} cannot be told apart ({bounds})."
