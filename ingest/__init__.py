"""Everything that touches a model: reading its states, the logit lens, scoring new text, and steering."""

from __future__ import annotations

from typing import TYPE_CHECKING

from featurestore.utils.lazy import lazy_names

if TYPE_CHECKING:
    from ingest.generation import GenerateResult, generate
    from ingest.labelling import JudgeResult, judge
    from ingest.logit_lens import lens
    from ingest.machine_check import Check, CheckResult, check
    from ingest.monitor import Monitor, score
    from ingest.monitoring.live import Event, Generation, LiveChain
    from ingest.monitoring.records import Passage, ScoredChain, ScoredRead
    from ingest.monitoring.results import Scored
    from ingest.monitoring.watch import Watch
    from ingest.pipeline import IngestResult, run
    from ingest.steering import steer
    from ingest.strong_baselines import BaselinesResult, baselines

__all__ = [
    "BaselinesResult",
    "Check",
    "CheckResult",
    "Event",
    "GenerateResult",
    "Generation",
    "IngestResult",
    "JudgeResult",
    "LiveChain",
    "Monitor",
    "Passage",
    "Scored",
    "ScoredChain",
    "ScoredRead",
    "Watch",
    "baselines",
    "check",
    "generate",
    "judge",
    "lens",
    "run",
    "score",
    "steer",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    baselines="strong_baselines",
    BaselinesResult="strong_baselines",
    check="machine_check",
    Check="machine_check",
    CheckResult="machine_check",
    IngestResult="pipeline",
    GenerateResult="generation",
    run="pipeline",
    generate="generation",
    judge="labelling",
    JudgeResult="labelling",
    lens="logit_lens",
    score="monitor",
    Monitor="monitor",
    Scored="monitoring.results",
    ScoredChain="monitoring.records",
    ScoredRead="monitoring.records",
    Passage="monitoring.records",
    Event="monitoring.live",
    LiveChain="monitoring.live",
    Generation="monitoring.live",
    Watch="monitoring.watch",
    steer="steering",
)
