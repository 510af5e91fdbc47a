# The package's public names. Each is imported on first use.

from .generation import GenerateResult as GenerateResult, generate as generate
from .labelling import JudgeResult as JudgeResult, judge as judge
from .logit_lens import lens as lens
from .machine_check import Check as Check, CheckResult as CheckResult, check as check
from .monitor import Monitor as Monitor, score as score
from .monitoring.live import Event as Event, Generation as Generation, LiveChain as LiveChain
from .monitoring.records import Passage as Passage, ScoredChain as ScoredChain, ScoredRead as ScoredRead
from .monitoring.results import Scored as Scored
from .monitoring.watch import Watch as Watch
from .pipeline import IngestResult as IngestResult, run as run
from .steering import steer as steer
from .strong_baselines import BaselinesResult as BaselinesResult, baselines as baselines
