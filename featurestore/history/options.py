"""Which past answers to list."""

from __future__ import annotations

import datetime

from pydantic import Field

from featurestore.options import Options


class HistoryOptions(Options):
    """The questions that were asked of the store, newest first."""

    operation: str | None = Field(None, description="Only questions of this kind, such as auc.")
    dataset: str | None = Field(None, description="Only those that read this dataset.")
    model: str | None = Field(None, description="Only those that read this model's states.")
    test: str | None = Field(None, description="Only those that were tested on this slice.")
    since: datetime.date | None = Field(None, description="Only those from this day on, in UTC: 2026-03-01.")
    changed: bool = Field(False, description="Only those whose data has changed since.")
    limit: int | None = Field(None, ge=1, description="At most this many.")
    offset: int = Field(0, ge=0, description="Pass over this many of the newest.")
