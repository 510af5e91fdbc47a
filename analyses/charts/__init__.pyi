# The package's public names. Each is imported on first use.

from .metrics import (
    calibration as calibration,
    cascade as cascade,
    curves as curves,
    difference as difference,
    dose_response as dose_response,
    heat_map as heat_map,
    histograms as histograms,
    intervals as intervals,
    learning_curve as learning_curve,
    roc_and_histograms as roc_and_histograms,
    styled as styled,
)
from .saving import rendered as rendered
from .targets import (
    confusion as confusion,
    predicted_against_true as predicted_against_true,
    projection as projection,
)
from .transfer import transfers as transfers
