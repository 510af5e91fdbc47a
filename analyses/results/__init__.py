"""What the operations return. Each result is plain data, and survives a round trip through JSON."""

from analyses.results.audit import AuditResult, Detector, verdict_of
from analyses.results.base import SCORES, Estimate, Result, interval, interval_note
from analyses.results.geometry import Axes, ProjectResult
from analyses.results.questions import (
    AucResult,
    Cell,
    CompareResult,
    Control,
    ControlsResult,
    MatrixResult,
    Roc,
    Spread,
    SweepResult,
    chart_rows,
)
from analyses.results.replay import Replay
from analyses.results.saved_probes import ApplyResult, Dose, SteeringResult
from analyses.results.targets import EvaluateResult

__all__ = [
    "SCORES",
    "ApplyResult",
    "AucResult",
    "AuditResult",
    "Axes",
    "Cell",
    "CompareResult",
    "Control",
    "ControlsResult",
    "Detector",
    "Dose",
    "Estimate",
    "EvaluateResult",
    "MatrixResult",
    "ProjectResult",
    "Replay",
    "Result",
    "Roc",
    "Spread",
    "SteeringResult",
    "SweepResult",
    "chart_rows",
    "interval",
    "interval_note",
    "verdict_of",
]
