"""OpenAI's batch format, which vLLM writes too. The output has no prompts, and comes in any order."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from featurestore.errors import InputError
from ingest.layouts.logs.records import Exchange, Log, model_names
from ingest.readers.table import Table

Line = Mapping[str, Any]


def read_batch(output: Table, requests: Table) -> Log:
    if not {"custom_id", "body"} <= set(requests.columns):
        raise InputError(
            f"{requests.title} has no custom_id and body. Give --requests the batch's input file."
        )
    asked, answered = _by_id(requests), _by_id(output)
    joined = [(request, answered[key]) for key, request in asked.items() if key in answered]
    exchanges = [exchange for pair in joined for exchange in _exchanges(*pair)]
    unknown = f"{requests.title} has no request with its custom_id"
    exchanges += [Exchange(key, fault=unknown) for key in answered if key not in asked]
    chat_args = {
        json.dumps(request["body"].get("chat_template_kwargs"), sort_keys=True) for request, _ in joined
    }
    if len(chat_args) > 1:
        raise InputError("The requests differ in chat_template_kwargs. Make a dataset of each kind.")
    n_unanswered = len(asked) - len(joined)
    unanswered = f"{n_unanswered} of {len(asked)} requests have no line in {output.title}, and are left out."
    return Log(
        "the output of a batch",
        exchanges,
        model=model_names(
            request["body"].get("model") or _body(line).get("model") for request, line in joined
        ),
        chat_args=json.loads(chat_args.pop()) if chat_args else None,
        warnings=[unanswered] if n_unanswered else [],
    )


def _by_id(table: Table) -> dict[str, Line]:
    lines: dict[str, Line] = {}
    for row in table.rows:
        key = str(row.cells.get("custom_id"))
        if lines.setdefault(key, row.cells) is not row.cells:
            raise InputError(
                f"{table.origin(row.line)} repeats the custom_id {key!r}. Keep one line for each."
            )
    return lines


def _body(line: Line) -> Line:
    """Early releases of vLLM gave the completion with nothing around it."""
    response = line.get("response") or {}
    return response.get("body") or response


def _exchanges(request: Line, line: Line) -> Iterator[Exchange]:
    body, name = request["body"], str(request["custom_id"])
    others = {key: value for key, value in request.items() if key not in ("method", "url", "body")}
    metadata = [each["metadata"] for each in (body, request) if isinstance(each.get("metadata"), dict)]
    fields = {key: value for each in (*metadata, others) for key, value in each.items()}
    prompt = body.get("messages") or body.get("prompt") or ""
    asked = Exchange(name, prompt, tools=body.get("tools") or (), fields=fields)
    if not (prompt and ("messages" in body or isinstance(prompt, str))) or body.get("echo"):
        asked.fault = (
            "it is no request of /v1/chat/completions, or of /v1/completions with one text and no echo"
        )
    choices = [] if line.get("error") else _body(line).get("choices") or []
    if not choices:
        yield replace(asked, has_failed=True)
    for number, choice in enumerate(choices):
        yield replace(
            asked,
            id=f"{name}-{choice.get('index', number)}" if len(choices) > 1 else name,
            reply=choice.get("message") or choice.get("text") or "",
            cut_off=choice.get("finish_reason") == "length",
            has_failed=choice.get("finish_reason") in ("content_filter", "error", "abort"),
        )
