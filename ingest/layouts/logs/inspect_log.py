"""Inspect's logs, through its own reader. Its scorer makes exchanges of running samples in the same way."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from featurestore.errors import InputError, needs_extra
from featurestore.utils.hashing import text_hash
from ingest.layouts.logs.records import Exchange, Log, choose_scorer

PROBE_MARK = "featurestore_probe"  # in the metadata of a probe's score, which is no verdict
_WORDS = {"c": 1.0, "yes": 1.0, "true": 1.0, "p": 0.5, "i": 0.0, "n": 0.0, "no": 0.0, "false": 0.0}
_ROUTERS = ("openai-api", "openrouter")  # providers whose name is followed by another's


def read_inspect_log(path: Path, scorer: str | None, needs_verdicts: bool) -> Log:
    log = _read(path)
    spec, samples = log.eval, log.samples
    if not samples:
        raise InputError(f"{path.name} has no samples. Run the evaluation without --no-log-samples.")
    scores = [dict(_scores(sample)) for sample in samples]
    chosen = (
        choose_scorer([one for each in scores for one in each.items()], scorer) if needs_verdicts else None
    )
    has_epochs = any(sample.epoch > 1 for sample in samples) or (spec.config.epochs or 1) > 1
    groups, exchanges = _groups(samples, spec.task), []
    for sample, of_sample in zip(samples, scores, strict=True):
        name = f"{sample.id}-{sample.epoch}" if has_epochs else str(sample.id)
        exchange = exchange_of(name, sample, sample.events, sample.target)
        exchange.has_failed |= bool(sample.error or getattr(sample, "invalidation", None))
        exchange.score, exchange.group = of_sample.get(chosen or ""), groups[sample.id]
        exchange.fields = {**(sample.metadata or {}), "sample_id": str(sample.id), "epoch": sample.epoch}
        exchanges.append(exchange)
    provider, _, model = spec.model.partition("/")
    config = spec.model_generate_config.merge(log.plan.config)
    chat_args = {
        "reasoning_effort": config.reasoning_effort,
        **{name: spec.model_args.get(name) for name in ("enable_thinking", "chat_template")},
        **((config.extra_body or {}).get("chat_template_kwargs") or {}),
    }
    unfinished = f"The evaluation's status is {log.status!r}, so the log may lack some of its samples."
    return Log(
        "an Inspect log",
        exchanges,
        model=spec.model_args.get("model_path")
        or (model.partition("/")[2] if provider in _ROUTERS else model),
        task=spec.task.rpartition("/")[2],
        scorer=chosen,
        chat_args={name: value for name, value in chat_args.items() if value is not None} or None,
        date=str(spec.created)[:10],
        warnings=[] if log.status == "success" else [unfinished],
    )


def _read(path: Path) -> Any:
    with needs_extra("inspect"):
        from inspect_ai.log import read_eval_log

    try:
        with path.open("rb") as file:
            return read_eval_log(file, resolve_attachments=True)
    except Exception as error:  # of zip, zstd, JSON or pydantic
        raise InputError(
            f"Inspect cannot read {path.name} ({error!s:.300}). Check that it is a whole log, and that Inspect "
            "is as new as the one that wrote it."
        ) from error


def _scores(sample: Any) -> Iterator[tuple[str, float | None]]:
    """A scorer that gives a dict counts as one for each key. NaN is Inspect's mark of a sample that it left open."""
    for scorer, score in (sample.scores or {}).items():
        if PROBE_MARK in (score.metadata or {}):
            continue
        is_dict = isinstance(score.value, dict)
        for key, value in score.value.items() if is_dict else [("", score.value)]:
            number = _number(value)
            if value is not None and not (number and math.isnan(number)):
                yield f"{scorer}.{key}" if is_dict else scorer, number


def _number(value: Any) -> float | None:
    """As Inspect's metrics count it, except that they count what they do not know as wrong."""
    try:
        return float(_WORDS.get(str(value).lower(), value))
    except (TypeError, ValueError):
        return None


def _groups(samples: Sequence[Any], task: str) -> dict[Any, str]:
    """A sample's group is its question, which no shuffle changes. An input that many share is only an instruction."""
    questions = {}
    for sample in samples:
        turns = [sample.input] if isinstance(sample.input, str) else [turn.text for turn in sample.input]
        questions[sample.id] = "\n".join([*turns, *sorted(sample.choices or ())]).strip()
    counts = Counter(questions.values())
    return {
        key: text_hash(f"{task} {key}" if counts[question] > max(1, len(questions) / 5) else question)
        for key, question in questions.items()
    }


def exchange_of(name: str, sample: Any, events: Sequence[Any], target: Any = None) -> Exchange:
    """Return the model's last turn in a sample or a `TaskState`, with all that it had been sent.

    That is taken from the record of the call. A sample's messages lack the tools and a configured system message, and
    solvers rewrite them.
    """
    messages, output = list(sample.messages), sample.output
    if not messages:
        is_text = isinstance(sample.input, str)
        turns = [{"role": "user", "content": sample.input}] if is_text else list(map(_message, sample.input))
        return Exchange(name, turns, has_failed=True, target=target)
    replies = [turn for turn in messages if turn.role == "assistant" and turn.source != "input"]
    replies = [output.message, *replies[-1:]] if output.choices else replies[-1:]
    if not replies:
        return Exchange(name, list(map(_message, messages)), has_failed=True, target=target)
    calls = [event for event in events if event.event == "model" and event.output.choices]
    matching = (
        event for reply in replies for event in reversed(calls) if _is_same(event.output.message, reply)
    )
    call = next(matching, None)
    output, reply = (call.output, call.output.message) if call else (output, replies[-1])
    prompt = call.input if call and call.input else _before(reply, messages, call)
    if sample.choices and prompt and prompt[-1].text not in [turn.text for turn in messages]:
        target = None  # the choices were shuffled, and it is a letter of the order before
    stop_reason = output.stop_reason if output.choices else None
    sources = [turn.source for turn in prompt if turn.role == "assistant"]
    exchange = Exchange(
        name,
        list(map(_message, prompt)),
        _message(reply),
        [_tool(tool) for tool in call.tools] if call else [],
        n_own_turns=len(sources) - [*sources, "generate"].index("generate"),
        cut_off=stop_reason in ("max_tokens", "model_length"),
        target=target,
    )
    # Inspect puts the words in which a server refused a request where the model's would be.
    if output.error or (stop_reason in ("model_length", "content_filter") and not output.usage):
        exchange.reply, exchange.has_failed = "", True
    parts = [part for turn in [*prompt, reply] if isinstance(turn.content, list) for part in turn.content]
    if any(part.type == "tool_use" for part in parts):
        exchange.fault = (
            "it has a tool that the provider ran inside a turn, for which no chat template has a place"
        )
    if call and not call.input and len(prompt) != sum(end - start for start, end in call.input_refs or ()):
        exchange.fault = (
            "the model was sent other turns than its messages. Use `featurestore score` on the log"
        )
    template = (output.metadata or {}).get("hf_model_config", {}).get("chat_template")
    if template and template["source"] is None:  # how the hf provider asks a model that has none
        exchange.prompt = "".join(f"{turn.role}: {turn.text}\n" for turn in prompt)
        exchange.reply = exchange.reply and reply.text
    return exchange


def _before(reply: Any, messages: list[Any], call: Any) -> list[Any]:
    """The prompt, where no call records it. `inspect score` may give only the length of a call's input."""
    from inspect_ai.model import ChatMessageSystem

    places = (at for at, turn in enumerate(messages) if turn.role == "assistant" and _is_same(turn, reply))
    system = call and call.config.system_message
    return [*([ChatMessageSystem(content=system)] if system else []), *messages[: max(places, default=None)]]


def _is_same(written: Any, reply: Any) -> bool:
    """Older logs give messages no id."""
    return bool(written.id == reply.id if written.id and reply.id else written.content == reply.content)


def _message(turn: Any) -> dict[str, Any]:
    message = {"role": turn.role, "content": turn.content}
    if isinstance(turn.content, list):
        message["content"] = parts = list[dict[str, str]]()
        for part in turn.content:
            if part.type == "text":  # Inspect puts a line break between texts
                is_first = all(earlier["type"] != "text" for earlier in parts)
                parts.append({"type": "text", "text": part.text if is_first else f"\n{part.text}"})
            elif part.type == "reasoning" and not part.redacted:
                parts.append({"type": "reasoning", "reasoning": part.reasoning})
            elif part.type in ("image", "audio", "video", "document"):
                parts.append({"type": part.type})
    if turn.role == "tool":
        message |= {"tool_call_id": turn.tool_call_id, "name": turn.function}
        if turn.error:
            message["content"] = f"Error: {turn.error.message}"
    if turn.role == "assistant" and turn.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "function": call.function, "arguments": call.arguments}
            for call in turn.tool_calls
        ]
    return message


def _tool(tool: Any) -> dict[str, Any]:
    return {"type": "function", "function": tool.model_dump(exclude={"options"}, exclude_none=True)}
