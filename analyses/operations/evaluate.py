"""`evaluate`: `auc` for any kind of target."""

from __future__ import annotations

from analyses.operations.auc import auc

evaluate = auc
