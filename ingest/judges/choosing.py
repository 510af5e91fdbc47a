"""Which kind of judge `--judge` names."""

from featurestore.errors import InputError
from ingest.judges.base import Judge
from ingest.models import identity


def choose_judge(judge: str, judge_model: str | None, concurrency: int, device: str | None) -> Judge:
    """A server's judge needs no torch, and a local one no `openai`, so each is imported on use."""
    if "://" in judge:
        from ingest.judges.served import ServedJudge

        return ServedJudge(judge, judge_model, concurrency)
    if judge_model:
        raise InputError(
            "--judge-model names a server's model. Give --judge as the server's base URL, such as "
            "http://localhost:8080/v1, or leave --judge-model out."
        )
    from ingest.judges.local import EntailmentJudge, InstructJudge
    from ingest.models.entailment import entailment_class
    from ingest.models.loading import load_config

    ref = identity.identify(judge)
    return (InstructJudge if entailment_class(load_config(ref)) is None else EntailmentJudge)(ref, device)
