"""Everything that touches a model: reading its states, the logit lens, scoring new text, and steering."""

from __future__ import annotations

from typing import TYPE_CHECKING

from featurestore.utils.lazy import lazy_names

if TYPE_CHECKING:
    from ingest.checking import check
    from ingest.generation import generate
    from ingest.logit_lens import lens
    from ingest.monitor import Monitor, score
    from ingest.pipeline import run
    from ingest.steering import steer

__all__ = ["Monitor", "check", "generate", "lens", "run", "score", "steer"]
__getattr__, __dir__ = lazy_names(
    __name__,
    check="checking",
    run="pipeline",
    generate="generation",
    lens="logit_lens",
    score="scoring",
    Monitor="scoring",
    steer="steering",
)
