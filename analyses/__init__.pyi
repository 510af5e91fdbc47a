# The package's public names. Each is imported on first use.

from .api import (
    apply_probe as apply_probe,
    auc as auc,
    audit as audit,
    compare as compare,
    controls as controls,
    ensemble as ensemble,
    evaluate as evaluate,
    matrix as matrix,
    project as project,
    sweep as sweep,
)
from .dose_response import steering as steering
from .replaying import replay as replay
from .results import (
    ApplyResult as ApplyResult,
    AucResult as AucResult,
    AuditResult as AuditResult,
    Axes as Axes,
    Cell as Cell,
    Choice as Choice,
    CompareResult as CompareResult,
    Control as Control,
    ControlsResult as ControlsResult,
    Detector as Detector,
    Dose as Dose,
    Estimate as Estimate,
    EvaluateResult as EvaluateResult,
    MatrixResult as MatrixResult,
    ProjectResult as ProjectResult,
    Replay as Replay,
    Result as Result,
    Roc as Roc,
    Shift as Shift,
    Spread as Spread,
    SteeringResult as SteeringResult,
    SweepResult as SweepResult,
    TransferResult as TransferResult,
)
from .saving import fit_probe as fit_probe
from .studies import study as study
from .studies.report import Report as Report
