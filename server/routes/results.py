"""Results that exist already: `/history`, `/replay`, `/steering`, and the plots of those and of jobs."""

from __future__ import annotations

import re
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, ValidationError

from analyses import charts, replaying
from analyses.dose_response import dose_response
from analyses.operations import OPERATIONS
from analyses.results import Replay, Result, SteeringResult, captions
from featurestore.errors import ConflictError, InputError
from featurestore.history.answer import Answer
from featurestore.options import HistoryOptions, Options
from featurestore.utils.hashing import digest
from server.routes.queries import ACCEPTED, answer_to
from server.routes.service import Service
from server.routes.streams import JSON, attachment
from server.web import schemas
from server.web.routing import route

routes = APIRouter(tags=["results"])
_TYPES = {"json": JSON, "png": "image/png", "svg": "image/svg+xml", "pdf": "application/pdf"}
_PLOT: dict[str, Any] = {
    "response_model": dict[str, Any],
    "responses": {
        200: {"content": {kind: {} for kind in _TYPES.values() if kind != JSON}},
        409: {
            "model": schemas.Problem,
            "description": "The job is not done, or the plot's rows are not recorded.",
        },
    },
}


class PlotOptions(Options):
    format: Literal["json", "png", "svg", "pdf"] = Field(
        "json", description="Vega-Lite, or a file. A PNG carries its query, for `featurestore replay`."
    )


class ReplayOptions(Options):
    id: str = Field(description="An id from /history.", examples=["9f3c1a7be204"])


class SteeringOptions(Options):
    probe: str = Field(min_length=1, description="The name of a saved probe.", examples=["errors"])


class SteeringPlotOptions(SteeringOptions, PlotOptions):
    pass


def _drawn(result: Result, format: str) -> bytes:
    """The file's name, a line break and its content. The name differs for each query and each version of its data."""
    words = re.findall(
        r"[A-Za-z0-9_]+", " ".join([str(result.operation), *captions.subjects([result.to_record()])])
    )
    name = f"{'-'.join(words)[:100]}-{digest(result.query, result.datasets, result.inputs)[:6]}.{format}"
    return f"{name}\n".encode() + charts.rendered(result.plot(), format)


def _plot_response(drawn: bytes, format: str) -> Response:
    name, _, content = drawn.partition(b"\n")
    return Response(content, 200, {} if format == "json" else attachment(name.decode()), _TYPES[format])


@route(routes, "/history", response_model=list[schemas.PastQuery])
def history(service: Service, asked: HistoryOptions) -> Any:
    """Past results, newest first."""
    return service.store.history_rows(asked)


@route(routes, "/history/{id}", response_model=schemas.PastAnswer)
def past_answer(service: Service, id: str) -> Any:
    """One of them, with its result as it was."""
    return service.store.answer(id)


@route(routes, "/history/{id}/chart", **_PLOT)
def past_chart(service: Service, id: str, asked: PlotOptions) -> Response:
    """The plot of a past result."""
    recorded = service.store.answer(id)["result"]
    unrecorded = ConflictError("This plot needs values that the history does not keep. Run the query again.")
    name = recorded["operation"]
    if name not in (*OPERATIONS, "steering"):
        raise unrecorded
    try:
        result = (OPERATIONS[name].result if name in OPERATIONS else SteeringResult).model_validate(recorded)
    except ValidationError:
        raise unrecorded from None
    return _plot_response(_drawn(result, asked.format), asked.format)


@route(routes, "/replay", ACCEPTED, response_model=Replay)
async def replay(service: Service, request: Request, asked: ReplayOptions) -> Any:
    """Run a past query on the present data, and compare. After a 202, repeat this when the job is done."""
    store = service.store
    past, stored = await service.reads.run(lambda: (store.answer(asked.id)["result"], store.datasets()))
    answer = Answer.model_validate(past)
    if (name := str(answer.operation)) not in OPERATIONS:
        raise InputError(f"A server does not run `{name}`. Replay it on the store's folder or s3://….")
    operation = OPERATIONS[name]
    query = operation.query.of(replaying.options_of(answer, stored))
    if "scores" in operation.query.model_fields:  # whose summaries were recorded
        query = query.model_copy(update={"scores": True})
    response = await answer_to(service, name, query, request)
    if response.status_code != 200:
        return response
    return await service.reads.run(
        lambda: replaying.compared([answer], [operation.result.model_validate_json(bytes(response.body))])
    )


@route(routes, "/steering")
def steering(service: Service, asked: SteeringOptions) -> SteeringResult:
    """The dose-response curve that `ingest steer` measured for a probe."""
    return dose_response(service.store.snapshot(), asked.probe)


@route(routes, "/steering/chart", **_PLOT)
def steering_chart(service: Service, asked: SteeringPlotOptions) -> Response:
    """The plot of that curve."""
    return _plot_response(_drawn(steering(service, asked), asked.format), asked.format)


@route(routes, "/jobs/{id}/chart", **_PLOT)
def job_chart(service: Service, id: str, asked: PlotOptions) -> Response:
    """The plot of a job's result: what `result.plot()` draws."""
    job = service.jobs.find(id)
    if job.state != "done":
        raise ConflictError(f"The job's state is {job.state}. Only one that is done has a chart.")
    key = f"{job.computation.key}-chart-{asked.format}"
    if (drawn := service.cache.get(key)) is None:
        result = OPERATIONS[job.operation].result.model_validate_json(service.jobs.answer(job))
        service.cache.put(key, drawn := _drawn(result, asked.format))
    return _plot_response(drawn, asked.format)
