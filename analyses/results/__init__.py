"""What the operations return. Each result is plain data, and survives a round trip through JSON."""

from analyses.results.audit import AuditResult, Detector
from analyses.results.base import SCORES, Estimate, Result
from analyses.results.cells import Cell, CompareResult, Control, ControlsResult, MatrixResult, SweepResult
from analyses.results.geometry import Axes, ProjectResult
from analyses.results.replay import Replay
from analyses.results.saved_probes import ApplyResult, Dose, FitResult, Shift, SteeringResult
from analyses.results.targets import AucResult, EvaluateResult, Roc, Spread
from analyses.results.transfers import Choice, TransferResult

__all__ = [
    "SCORES",
    "ApplyResult",
    "AucResult",
    "AuditResult",
    "Axes",
    "Cell",
    "Choice",
    "CompareResult",
    "Control",
    "ControlsResult",
    "Detector",
    "Dose",
    "Estimate",
    "EvaluateResult",
    "FitResult",
    "MatrixResult",
    "ProjectResult",
    "Replay",
    "Result",
    "Roc",
    "Shift",
    "Spread",
    "SteeringResult",
    "SweepResult",
    "TransferResult",
]
