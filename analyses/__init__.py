"""Probe queries, answered from a store or by its server.

>>> analyses.auc(store, layer=27, train="final", test="answer").auc
"""

from typing import TYPE_CHECKING

from featurestore.utils.lazy import lazy_names

if TYPE_CHECKING:
    from analyses.api import auc, audit, compare, controls, ensemble, evaluate, matrix, project, sweep
    from analyses.applying import apply_probe
    from analyses.dose_response import steering
    from analyses.probe_fitting import fit_probe
    from analyses.replaying import replay
    from analyses.results import (
        ApplyResult,
        AucResult,
        AuditResult,
        Axes,
        Cell,
        CompareResult,
        Control,
        ControlsResult,
        Detector,
        Dose,
        Estimate,
        EvaluateResult,
        MatrixResult,
        ProjectResult,
        Replay,
        Result,
        Roc,
        Spread,
        SteeringResult,
        SweepResult,
    )
    from analyses.studies import study
    from analyses.studies.report import Report

__all__ = [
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
    "Report",
    "Result",
    "Roc",
    "Spread",
    "SteeringResult",
    "SweepResult",
    "apply_probe",
    "auc",
    "audit",
    "compare",
    "controls",
    "ensemble",
    "evaluate",
    "fit_probe",
    "matrix",
    "project",
    "replay",
    "steering",
    "study",
    "sweep",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    **dict.fromkeys(
        ["auc", "audit", "compare", "controls", "ensemble", "evaluate", "matrix", "project", "sweep"], "api"
    ),
    **{name: "results" for name in __all__ if name.endswith("Result")},
    **dict.fromkeys(
        ["Axes", "Cell", "Control", "Detector", "Dose", "Estimate", "Replay", "Roc", "Spread"], "results"
    ),
    Report="studies.report",
    apply_probe="applying",
    fit_probe="probe_fitting",
    replay="replaying",
    steering="dose_response",
    study="studies",
)
