"""`/history` and `/replay`."""

from __future__ import annotations

import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, ValidationError

from analyses import replaying
from analyses.operations import OPERATIONS
from analyses.results import ApplyResult, Replay
from featurestore.errors import ConflictError, InputError
from featurestore.history.answer import Answer
from featurestore.history.options import HistoryOptions
from featurestore.opening import history_rows
from featurestore.options import Options
from server.routes.figures import FILES, FigureOptions, drawn, figure_response
from server.routes.questions import ACCEPTED, answer_to
from server.routes.service import Service
from server.web import schemas
from server.web.parameters import NoOptions, documented, parse

_NO_FIGURE = {409: {"model": schemas.Problem, "description": "The figure needs rows that are not recorded."}}


class ReplayOptions(Options):
    id: str = Field(description="An id from /history.", examples=["9f3c1a7be204"])


def router(service: Service) -> APIRouter:
    routes, store = APIRouter(tags=["history"]), service.store

    @routes.get("/history", response_model=list[schemas.PastQuestion], **documented(HistoryOptions))
    async def history(request: Request) -> Any:
        """The questions that were asked of the store, newest first."""
        asked = parse(HistoryOptions, request)
        return await service.reads.run(lambda: history_rows(store, asked))

    @routes.get("/history/{id}", response_model=schemas.PastAnswer, **documented(NoOptions))
    async def past_answer(id: str, request: Request) -> Any:
        """One of them, with its result as it was."""
        parse(NoOptions, request)
        return await service.reads.run(lambda: store.answer(id))

    def draw(id: str, format: str) -> bytes:
        recorded = store.answer(id)["result"]
        kind = replaying.result_types()[replaying.operation_of(Answer.model_validate(recorded))]
        try:
            result = kind.model_validate(recorded)
        except ValidationError:
            result = None
        if result is None or isinstance(result, ApplyResult):
            raise ConflictError(
                "This figure shows single examples, which the history does not keep. Ask again."
            )
        return drawn(result, format)

    @routes.get(
        "/history/{id}/chart", response_model=dict[str, Any], **documented(FigureOptions, FILES | _NO_FIGURE)
    )
    async def past_chart(id: str, request: Request) -> Response:
        """The figure of a past result."""
        format = parse(FigureOptions, request).format
        return figure_response(await service.reads.run(lambda: draw(id, format)), format)

    @routes.get("/replay", response_model=Replay, **documented(ReplayOptions, ACCEPTED))
    async def replay(request: Request) -> Any:
        """Ask a past question of the present data, and compare. After a 202, repeat this when the job is done."""
        id = parse(ReplayOptions, request).id
        past, stored = await service.reads.run(lambda: (store.answer(id)["result"], store.datasets()))
        answer = Answer.model_validate(past)
        if (name := replaying.operation_of(answer)) not in OPERATIONS:
            raise InputError(f"A server does not run `{name}`. Replay it on the store's folder or s3://….")
        question = OPERATIONS[name].query.of(replaying.options_of(answer, stored))
        if "scores" in type(question).model_fields:  # whose summaries were recorded
            question = question.model_copy(update={"scores": True})
        response = await answer_to(service, name, question, request)
        if response.status_code != 200:
            return response
        return await service.reads.run(
            lambda: replaying.compared(
                [answer], [OPERATIONS[name].result.model_validate(json.loads(bytes(response.body)))]
            )
        )

    return routes
