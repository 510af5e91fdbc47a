"""The model of one job. Each part is loaded when it is first needed, so that a repeat imports no torch."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from ingest.models.identity import ModelRef
from ingest.models.shapes import Shape


@dataclass
class ModelHandle:
    ref: ModelRef
    dtype: str
    device: str | None
    attention: str | None
    batch_tokens: int | None

    @cached_property
    def shape(self) -> Shape:
        from ingest.models.loading import load_shape

        return load_shape(self.ref)

    @cached_property
    def tokenizer(self) -> Any:
        from ingest.models.loading import load_tokenizer

        return load_tokenizer(self.ref)

    @cached_property
    def weights(self) -> Any:
        from ingest.models.loading import load_model

        return load_model(self.ref, self.device, self.dtype, self.attention)

    def __getstate__(self) -> dict[str, Any]:
        """A worker loads the parts for itself."""
        return {field.name: getattr(self, field.name) for field in fields(self)}
