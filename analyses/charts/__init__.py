"""Tables in, Altair charts out. One definition serves the notebook, the explorer, PNG and PDF.

Altair is slow to import, so that waits until a chart is drawn.
"""

from typing import TYPE_CHECKING

from featurestore.utils.lazy import lazy_names

if TYPE_CHECKING:
    from analyses.charts.metrics import (
        calibration,
        cascade,
        curves,
        difference,
        dose_response,
        heat_map,
        histograms,
        intervals,
        learning_curve,
        roc_and_histograms,
        styled,
    )
    from analyses.charts.saving import rendered
    from analyses.charts.targets import confusion, predicted_against_true, projection

__all__ = [
    "calibration",
    "cascade",
    "confusion",
    "curves",
    "difference",
    "dose_response",
    "heat_map",
    "histograms",
    "intervals",
    "learning_curve",
    "predicted_against_true",
    "projection",
    "rendered",
    "roc_and_histograms",
    "styled",
]
_MODULES = dict.fromkeys(["confusion", "predicted_against_true", "projection"], "targets") | {
    "rendered": "saving"
}
__getattr__, __dir__ = lazy_names(__name__, **dict.fromkeys(__all__, "metrics") | _MODULES)
