"""The scorer `featurestore/probe`, which Inspect finds through its entry point. Importing this loads no torch."""

import logging
import threading
from typing import Any, Literal

import anyio.to_thread
from inspect_ai.log import transcript
from inspect_ai.scorer import Score, Scorer, Target, mean, scorer, stderr
from inspect_ai.solver import TaskState

from featurestore.errors import InputError, needs_extra

_NAME = "featurestore/probe"
_logger = logging.getLogger(__name__)
_forward_pass = threading.Lock()  # scorers of one model share its weights


def probe(
    probe: str,
    store: str | None = None,
    value: Literal["score", "probability", "flagged"] = "score",
    model: Any = None,
    device: str | None = None,
) -> Scorer:
    """Score each sample's last response with a saved probe, as `featurestore score` scores a log.

    Args:
        probe: A name in `store`, or a probe's file.
        store: Where the probe is saved. Default: `FEATURESTORE`, else `./store`.
        value: Which is the score's value, and is averaged. Its metadata has all three.
        model: The probe's model, if it has moved or is already loaded.
        device: cpu, mps, cuda, cuda:N or spread. Default: best.

    Returns:
        The scorer. It leaves a sample that the probe cannot read unscored, and says why.

    Raises:
        InputError: If the probe is not binary, or the model is not its own.
    """
    with needs_extra("ingest"):
        from ingest.layouts.logs.inspect_log import PROBE_MARK, exchange_of
        from ingest.layouts.logs.records import Log
        from ingest.monitor import Monitor

    if value not in ("score", "probability", "flagged"):
        raise InputError(f"value is score, probability or flagged, not {value!r}.")
    monitor = Monitor(str(probe), store=store, model=model, device=device)
    saved, told = monitor.probe, set[str]()
    about = {
        PROBE_MARK: saved.name,
        "threshold": saved.threshold_for(False),
        "label_means": saved.label_means,
    }

    def scored(log: Log) -> Score:
        with _forward_pass:
            try:
                result = monitor.score(log)
            except InputError as error:
                _logger.warning(error)
                return Score.unscored(explanation=str(error), metadata=about)
            for warning in set(result.warnings) - told:
                told.add(warning)
                _logger.warning(warning)
        (chain,) = result.chains
        if chain.score is None:
            return Score.unscored(explanation="It has no response where the probe reads.", metadata=about)
        verdict = {name: chain[name] for name in ("score", "probability", "flagged")}
        meaning = "label 1" if saved.label_means == "unknown" else saved.label_means
        explanation = f"{'Flagged' if chain.flagged else 'Not flagged'}. A high score means {meaning}."
        return Score(value=float(verdict[value]), explanation=explanation, metadata=about | verdict)

    async def score(state: TaskState, target: Target) -> Score:
        exchange = exchange_of(str(state.sample_id), state, list(transcript().events))
        return await anyio.to_thread.run_sync(scored, Log("a sample of Inspect's", [exchange]))

    return score


# Inspect puts the package of a function's module before its name, unless that is an editable install. With no module
# to find, the name is the same either way.
probe.__module__ = _NAME
probe = scorer(metrics=[mean(), stderr()], name=_NAME)(probe)
