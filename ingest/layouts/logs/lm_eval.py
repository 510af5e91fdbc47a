"""The samples that lm-evaluation-harness writes with --log_samples: a line for each document and filter."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from featurestore.errors import InputError
from featurestore.utils.column_names import normal
from ingest.layouts.logs.records import TIMESTAMP, Exchange, Log, choose_scorer
from ingest.readers.cells import parse_nested
from ingest.readers.table import Table

Sample = Mapping[str, Any]

_OTHER_TASK = (
    "Of log-likelihood tasks, only multiple choice with one prompt and one right choice is read, by acc or "
    "acc_norm. Run a task that generates, or ingest the task's own file."
)
_THINKING_LOST = "With think_end_token, lm-eval logs no reasoning, so each response is read without it."


def read_lm_eval(path: Path, table: Table, scorer: str | None, needs_verdicts: bool) -> Log:
    samples, run = [row.cells for row in table.rows], _results_beside(path)
    task = TIMESTAMP.split(table.name or "")[0].removeprefix("samples_").rstrip("_")
    generates = all(isinstance(arguments[-1], dict) for arguments in _requests(samples[0]))
    higher_is_better = run.get("higher_is_better", {}).get(task) or {}
    scores = [score for sample in samples for score in _scores(sample, higher_is_better)]
    chosen = choose_scorer(scores, scorer) if needs_verdicts or scorer else None
    metric, _, kept_filter = (chosen or f"acc,{samples[0].get('filter', 'none')}").rpartition(",")
    exchanges = []
    for sample in (each for each in samples if each.get("filter", "none") == kept_filter):
        replies = _generated(sample) if generates else [_likeliest_choice(sample, metric)]
        if needs_verdicts and chosen and len(replies) > 1:
            raise InputError(
                "Each document has several responses and one verdict on them all. Name a grader with --grade, which "
                "labels each."
            )
        for number, exchange in enumerate(replies):
            exchange.id = f"{sample['doc_id']}-{number}" if len(replies) > 1 else str(sample["doc_id"])
            exchange.score = sample.get(normal(metric)) if chosen else None
            exchange.group = str(sample.get("doc_hash") or "")[:16] or f"{task} {sample['doc_id']}"
            exchange.fields = {**(sample.get("doc") or {}), "doc_id": sample["doc_id"]}
            exchanges.append(exchange)
    stop = (_requests(samples[0])[0][-1].get("until") or []) if generates else []
    model_args = str(run.get("config", {}).get("model_args"))
    return Log(
        "samples of lm-evaluation-harness"
        + ("" if generates else ", each with the model's likeliest choice"),
        exchanges,
        model=run.get("model_name") or _model_of_folder(path),
        task=task,
        scorer=chosen if needs_verdicts else None,
        stop=[text for text in ([stop] if isinstance(stop, str) else stop) if text] or None,
        warnings=[_THINKING_LOST] if "think_end_token" in model_args else [],
    )


def _results_beside(path: Path) -> dict[str, Any]:
    """The run's summary, which has the same time in its name. Only it names the model."""
    time = TIMESTAMP.search(path.name)
    found = sorted(path.parent.glob(f"*_{time[0].rstrip('.')}.json")) if time else []
    try:
        summary = json.loads(found[0].read_bytes()) if found else {}
    except (OSError, ValueError):
        return {}
    return summary if isinstance(summary, dict) else {}


def _model_of_folder(path: Path) -> str | None:
    folder = path.resolve().parent.name
    return folder.replace("__", "/") if "__" in folder else None


def _scores(sample: Sample, higher_is_better: Mapping[str, bool]) -> Iterator[tuple[str, float | None]]:
    """By metric and filter. Older releases do not list the metrics."""
    usual = ("doc", "target", "arguments", "resps", "filtered_resps", "filter")
    others = (key for key in sample if key not in usual and not key.endswith(("_id", "_hash")))
    for metric in sample.get("metrics") or others:
        if (value := sample.get(normal(metric))) is not None:
            is_verdict = isinstance(value, int | float) and higher_is_better.get(metric) is not False
            yield f"{metric},{sample.get('filter', 'none')}", value if is_verdict else None


def _requests(sample: Sample) -> list[list[Any]]:
    """Each request's arguments, by their numbers. Older releases give them as lists."""
    arguments = sample["arguments"]
    if isinstance(arguments, list):
        return arguments
    requests = (arguments[f"gen_args_{number}"] for number in range(len(arguments)))
    return [[each[f"arg_{number}"] for number in range(len(each))] for each in requests]


def _generated(sample: Sample) -> list[Exchange]:
    (prompt, _, *media), *others = _requests(sample)
    if others or media:
        return [Exchange("", fault=f"it has {'several prompts' if others else 'images or sounds'}")]
    if isinstance(prompt, list):  # for a chat API, the messages as JSON
        prompt = parse_nested(prompt[0])
    return [Exchange("", prompt, text or "", target=sample["target"]) for text in sample["resps"][0]]


def _likeliest_choice(sample: Sample, metric: str) -> Exchange:
    """The choice that the metric takes for the model's answer. The log's own verdict must bear that out."""
    requests = _requests(sample)
    if len(requests) < 2 or len({str(each[0]) for each in requests}) > 1 or metric not in ("acc", "acc_norm"):
        raise InputError(_OTHER_TASK)
    prompt, endings = requests[0][0], [each[1] for each in requests]
    has_delimiter = all(ending[:1].isspace() for ending in endings)
    choices = [ending[1:] if has_delimiter else ending for ending in endings]
    scores = [
        float(response[0][0]) / (max(1, len(choice)) if metric == "acc_norm" else 1)
        for response, choice in zip(sample["resps"], choices, strict=True)
    ]
    picked, target = scores.index(max(scores)), str(sample["target"])
    rights = [at for at, choice in enumerate(choices) if choice.strip() == target.strip()]
    rights += [int(target)] if target.isdecimal() and int(target) < len(choices) else []
    rights = [at for at in rights if sample.get(metric, at == picked) == (at == picked)]
    if not rights:
        raise InputError(
            f"The verdict on document {sample['doc_id']} is not of its likeliest choice. {_OTHER_TASK}"
        )
    # As in lm-eval, white space at the prompt's end belongs to the choice. A digit may be an index or a text.
    context, reference = prompt.rstrip(" "), choices[rights[0]] if len(set(rights)) == 1 else None
    return Exchange("", context, prompt[len(context) :] + endings[picked], target=reference)
