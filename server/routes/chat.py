"""The OpenAI API, which only `serve --with-model` has."""

import asyncio
import datetime
import json
import secrets
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from featurestore.errors import LimitError, NotFoundError, needs_extra
from server.routes.chat_request import ChatRequest
from server.routes.service import Service
from server.web.guards import Refusal, busy, error_event
from server.web.pool import hung_up
from server.web.routing import route

Json = dict[str, Any]


class _Answer:
    """One request's choices, on their way from the model's thread to the client."""

    def __init__(self, body: ChatRequest, service: Service) -> None:
        self._body, self._problems, self._loop = body, service.problems, asyncio.get_running_loop()
        self._head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time())}
        self._queue: asyncio.Queue[tuple[int, str | Future[Any]]] = asyncio.Queue()
        self._n_prompt = self._n_written = 0
        self._rows: list[Future[Any]] = []

    def put(self, index: int, item: str | Future[Any]) -> None:
        """From any thread: a piece of a choice's text, or at last its row."""
        with suppress(RuntimeError):  # the server has stopped
            self._loop.call_soon_threadsafe(self._queue.put_nowait, (index, item))

    def follow(self, rows: list[Future[Any]], n_prompt: int) -> None:
        self._rows, self._n_prompt = rows, n_prompt
        for index, row in enumerate(rows):
            row.add_done_callback(partial(self.put, index))

    def cancel(self) -> None:
        for row in self._rows:
            row.cancel()

    async def _events(self) -> AsyncIterator[tuple[int, str | Json]]:
        """A choice's index, with a piece of its text or with the fields that end it."""
        n_open = len(self._rows)
        while n_open:
            index, item = await self._queue.get()
            if isinstance(item, str):
                yield index, item
                continue
            if item.cancelled():
                raise Refusal(499, "InputError", "The caller hung up.")
            completed, n_open = item.result(), n_open - 1
            self._n_written += completed.n_tokens
            yield index, {"finish_reason": completed.finish_reason, "probes": completed.probes}

    def _usage(self) -> Json:
        counts = {"prompt_tokens": self._n_prompt, "completion_tokens": self._n_written}
        return counts | {"total_tokens": sum(counts.values())}

    def _object(self, kind: str, choices: list[Json], usage: Json | None) -> str:
        return json.dumps(
            {**self._head, "object": kind, "model": self._body.model, "choices": choices, "usage": usage}
        )

    async def whole(self) -> Response:
        choices: list[Json] = [
            {
                "index": index,
                "message": {"role": "assistant", "content": "", "refusal": None},
                "logprobs": None,
            }
            for index in range(len(self._rows))
        ]
        async for index, item in self._events():
            if isinstance(item, str):
                choices[index]["message"]["content"] += item
            else:
                choices[index] |= item
        return Response(
            self._object("chat.completion", choices, self._usage()), media_type="application/json"
        )

    async def stream(self) -> AsyncIterator[str]:
        def chunk(choices: list[Json], usage: Json | None = None) -> str:
            return f"data: {self._object('chat.completion.chunk', choices, usage)}\n\n"

        def delta(index: int, fields: Json, **ending: Any) -> str:
            return chunk(
                [{"index": index, "delta": fields, "logprobs": None, "finish_reason": None, **ending}]
            )

        for index in range(len(self._rows)):
            yield delta(index, {"role": "assistant", "content": ""})
        try:
            async for index, item in self._events():
                yield delta(index, {"content": item}) if isinstance(item, str) else delta(index, {}, **item)
        except Exception as error:
            yield error_event(self._problems.of(error))
            return
        if self._body.stream_options.include_usage:
            yield chunk([], self._usage())
        yield "data: [DONE]\n\n"


def router(service: Service, stop_on_flag: bool) -> APIRouter:
    with needs_extra("ingest"):
        from ingest.monitoring.completion import Completion
        from ingest.monitoring.served import ServedModels

    routes, models = APIRouter(prefix="/v1", tags=["OpenAI API"]), ServedModels(service.store.snapshot)
    places: dict[
        asyncio.Task[None], int
    ] = {}  # of each request's choices, by the task that waits for its end

    def prepare(body: ChatRequest, answer: _Answer) -> tuple[Any, int, list[Completion]]:
        """Whatever refuses a request does so here, and does not wait for the model's thread."""
        try:
            model, probes = models.named(body.model)
            prompt = model.render(body.messages, body.chat_template_kwargs)
        except NotFoundError as error:
            raise _coded(service, error, "model", "model_not_found") from None
        except LimitError as error:
            raise _coded(service, error, "messages", "context_length_exceeded") from None
        options = [model.options(prompt, **body.reply_options(index)) for index in range(body.n)]
        if not model.is_loaded:
            service.model.submit(model.load, threading.Event()).result()
        prompt = model.with_probes(prompt, probes, stop_on_flag)
        completions = [
            Completion(prompt, each, stop_on_flag, partial(answer.put, index))
            for index, each in enumerate(options)
        ]
        return model, len(prompt.ids), completions

    @route(routes, "/chat/completions", method="POST")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        """Let a model of the store reply. Each choice also has `probes`: the scores of that model's saved probes."""
        if sum(places.values()) + body.n > service.limits.completions:
            raise busy("completions")
        # It ends when the caller hangs up, and also once the answer has been sent.
        answer, end = _Answer(body, service), asyncio.create_task(hung_up(request))
        places[end] = body.n
        end.add_done_callback(places.pop)
        model, n_prompt, completions = await service.prompts.run(partial(prepare, body, answer), request)
        answer.follow([model.add(completion) for completion in completions], n_prompt)
        end.add_done_callback(lambda _: answer.cancel())
        service.model.repeat(model.step)
        if body.stream:  # the header tells nginx not to buffer
            return StreamingResponse(answer.stream(), 200, {"X-Accel-Buffering": "no"}, "text/event-stream")
        return await answer.whole()

    @route(routes, "/models")
    def list_models() -> Json:
        """The models of the store's datasets and probes."""
        return {"object": "list", "data": [_described(listed) for listed in models.listed().values()]}

    @route(routes, "/models/{name:path}")
    def get_model(name: str) -> Json:
        """One of them."""
        try:
            return _described(models.listed(name)[name])
        except NotFoundError as error:
            raise _coded(service, error, "model", "model_not_found") from None

    return routes


def _described(listed: Any) -> Json:
    created = int(datetime.datetime.fromisoformat(listed.created).timestamp())
    return {"id": listed.name, "object": "model", "created": created, "owned_by": "featurestore"}


def _coded(service: Service, error: Exception, param: str, code: str) -> Refusal:
    problem = service.problems.of(error)
    return Refusal(problem.status, problem.error, problem.detail, param, code)
