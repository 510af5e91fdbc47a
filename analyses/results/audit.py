"""The result of an audit: a probe beside cheaper detectors, and a verdict."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field

from analyses import charts
from analyses.results.base import Estimate, Record, Result, interval_note
from analyses.results.questions import Control

Verdict = Literal["beyond_baselines", "explained_by_baselines", "no_signal", "reversed", "inconclusive"]
Rows = list[dict[str, Any]]

SMALL_GAIN = 0.02
WEAK_AUC = 0.6
BASELINES = ("text", "length", "confidence")
COMBINED, WITH_PROBE = "baselines combined", "baselines with the probe"


class Detector(Record):
    """An out-of-fold AUC with its 95% refit interval. All three are null for a detector that the data lacks."""

    auc: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None


def verdict_of(probe: Detector, gain: Estimate) -> Verdict:
    if probe.ci_low is None or probe.ci_high is None or gain.ci_low is None or gain.ci_high is None:
        return "inconclusive"
    if probe.ci_high < 0.5:
        return "reversed"
    if probe.ci_low <= 0.5:
        return "no_signal" if probe.ci_high < WEAK_AUC else "inconclusive"
    if gain.ci_low > 0:
        return "beyond_baselines"
    return "explained_by_baselines" if gain.ci_high < SMALL_GAIN else "inconclusive"


class AuditResult(Result):
    """The figures and the verdict behind `study audit`."""

    verdict: Verdict = Field(description="What the probe's and the gain's refit intervals allow one to say.")
    missing_baselines: list[str] = Field(
        description="Those of text, length and confidence that the data lacks."
    )
    detectors: dict[str, Detector] = Field(description="probe, text and, where there is any, confidence.")
    others: dict[str, Detector] = Field(description="Length, further fields of confidence, and combinations.")
    gain: Estimate = Field(
        description="The AUC of the baselines with the probe's score, less theirs without."
    )
    shuffled: Control | None = Field(description="The same probe and choices on shuffled labels.")
    confidence_field: str | None = Field(description="The field that the confidence detector reads.")
    label_means: str = Field(description="What label 1 means.")
    level: Literal["row", "chain"] = Field("row", description="What gets a score, and is counted.")
    n_rows: int = Field(description="Scored rows or chains.")
    n_positive: int = Field(description="Those with label 1.")
    n_groups: int = Field(description="Their groups.")
    n_unlabelled: int = Field(description="Rows of the slice that were left out for want of a label.")
    layers: list[int] = Field(description="The candidate layers.")
    Cs: list[float] = Field(description="The candidate inverse penalties, if the probe has one.")
    is_thinned: bool = Field(description="Whether the data's size left fewer candidates than usual.")
    choices: Rows = Field(description="Each fold's layer and C.")
    learning_curve: Rows = Field(description="The mean AUC of fits on shares of the training groups.")
    calibration: Rows = Field(description="Predicted and observed rates of label 1, in bins of equal size.")
    brier: float = Field(description="Of the probe's probabilities, calibrated inside the folds.")
    worst: Rows = Field(description="Of each label, the rows that the probe gets most wrong.")
    kinds: Rows = Field(description="With by: AUCs within each kind, and with that kind held out.")
    within_kinds: Detector | None = Field(description="With by: the AUC over pairs of rows of one kind.")
    kinds_held_out: Detector | None = Field(
        description="With by: the AUC of probes that never saw a row's kind. Its interval is of test rows alone."
    )

    def _rows(self) -> Rows:
        both = {**self.detectors, **self.others}
        return [{"detector": name, **own.model_dump()} for name, own in both.items() if own.auc is not None]

    def _remarks(self) -> list[str]:
        return [f"Verdict: {self.verdict}."]

    def _interval_note(self) -> list[str]:
        return interval_note("refit")

    def _chart(self) -> Any:
        rows = [
            {"name": row["detector"], "value": row["auc"], "low": row["ci_low"], "high": row["ci_high"]}
            for row in self._rows()
        ]
        return charts.intervals(rows)
