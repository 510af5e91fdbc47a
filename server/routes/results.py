"""Results and their plots: of new queries, of jobs, and of the history."""

import asyncio
import re
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, ValidationError
from starlette.concurrency import run_in_threadpool

from analyses import charts, replaying
from analyses.dose_response import dose_response
from analyses.operations import OPERATIONS
from analyses.results import Replay, Result, SteeringResult, captions
from featurestore.errors import ConflictError, InputError, listing
from featurestore.history.answer import Answer
from featurestore.options import HistoryOptions, Options
from featurestore.utils.hashing import digest
from server.answers.jobs import Job, Jobs
from server.routes.service import Service
from server.web import schemas
from server.web.guards import respond
from server.web.pool import hung_up
from server.web.routing import JSON, attachment, route

routes = APIRouter(tags=["results"])
_ACCEPTED = {202: {"model": schemas.Job, "description": "Not finished yet. Follow the job at Location."}}


class JobRequest(Options):
    model_config = ConfigDict(
        defer_build=False,
        json_schema_extra={"examples": [{"operation": "matrix", "query": {"train": "final", "stride": 4}}]},
    )

    operation: str = Field(json_schema_extra={"enum": list(OPERATIONS)})
    query: dict[str, Any] = Field(description="The parameters of the operation's GET route.")


class Waiting(Options):
    wait: float = Field(0, ge=0, le=60, description="Seconds to wait for the job to end.", examples=[1])


async def _status(jobs: Jobs, job: Job, answer: bytes | None = None, pending: int = 200) -> Response:
    described = job.describe()
    result = (answer or await run_in_threadpool(jobs.answer, job)) if described.state == "done" else b"null"
    body = described.model_dump_json(exclude={"result"}).encode()[:-1] + b',"result":' + result + b"}"
    status = pending if described.state in ("queued", "running") else 200
    location = {"Location": f"jobs/{job.id}"} if status == 202 else {}
    return Response(body, status, {**location, "X-Cache": job.source}, JSON)


async def _wait_while_connected(jobs: Jobs, job: Job, request: Request, seconds: float) -> None:
    """A caller that hangs up before it has learnt the job's id could never cancel it, so that is done here."""
    watcher = asyncio.create_task(hung_up(request))
    watcher.add_done_callback(lambda _: None if watcher.cancelled() else jobs.cancel(job))
    try:
        await job.wait(seconds)
    finally:
        watcher.cancel()


async def _answer(service: Service, name: str, query: Options, request: Request) -> Response:
    """The result, its problem, or with status 202 the job that is still computing it."""
    job, cached = await service.jobs.start(name, query)
    await _wait_while_connected(service.jobs, job, request, service.limits.request_seconds)
    if job.state == "done":
        answer = cached or await run_in_threadpool(service.jobs.answer, job)
        return Response(answer, 200, {"X-Cache": job.source}, JSON)
    if job.state == "cancelled":
        raise ConflictError("The query was cancelled on the server. Ask again.")
    problem = job.computation.problem
    return respond(problem) if problem else await _status(service.jobs, job, pending=202)


async def _run(service: Service, request: Request, options: Options) -> Response:
    return await _answer(service, request.scope["route"].name, options, request)


for _name, _operation in OPERATIONS.items():
    route(
        routes,
        f"/{_name}",
        _ACCEPTED,
        name=_name,
        options_model=_operation.query,
        summary=_operation.query.__doc__,
        response_model=_operation.result,
    )(_run)


@route(routes, "/jobs", _ACCEPTED, "POST", response_model=schemas.Job)
async def start_job(service: Service, request: Request, body: JobRequest, options: Waiting) -> Response:
    """Start a probe query. One that is cached, or ends within `wait`, comes back with its result."""
    if body.operation not in OPERATIONS:
        raise InputError(f"operation: {body.operation!r:.60} is not one of {listing(OPERATIONS)}.")
    job, answer = await service.jobs.start(body.operation, OPERATIONS[body.operation].query.of(body.query))
    service.jobs.remember(job)
    await _wait_while_connected(service.jobs, job, request, options.wait)
    return await _status(service.jobs, job, answer, pending=202)


@route(routes, "/jobs")
async def list_jobs(service: Service) -> list[schemas.Job]:
    """The jobs that are queued or running."""
    return [job.describe() for job in service.jobs.unfinished()]


@route(routes, "/jobs/{id}", response_model=schemas.Job)
async def follow_job(service: Service, id: str, options: Waiting) -> Response:
    """A job's progress, and at the end its result or its problem."""
    job = service.jobs.find(id)
    await job.wait(options.wait)
    return await _status(service.jobs, job)


@route(routes, "/jobs/{id}", method="DELETE")
async def cancel_job(service: Service, id: str) -> schemas.Job:
    """Cancel a job. The work stops unless someone else has sent the same query."""
    service.jobs.cancel(job := service.jobs.find(id))
    return job.describe()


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
def history(service: Service, options: HistoryOptions) -> Any:
    """Past results, newest first."""
    return service.store.history_rows(options)


@route(routes, "/history/{id}", response_model=schemas.PastAnswer)
def past_answer(service: Service, id: str) -> Any:
    """One of them, with its result as it was."""
    return service.store.answer(id)


@route(routes, "/history/{id}/chart", **_PLOT)
def past_chart(service: Service, id: str, options: PlotOptions) -> Response:
    """The plot of a past result."""
    recorded = service.store.answer(id)["result"]
    readers: dict[str, Any] = {name: operation.read for name, operation in OPERATIONS.items()}
    del readers["apply"]  # whose plot is of single rows' scores
    try:
        result = (readers | {"steering": SteeringResult.model_validate})[recorded["operation"]](recorded)
    except (KeyError, ValidationError):
        raise ConflictError(
            "This plot needs values that the history does not keep. Run the query again."
        ) from None
    return _plot_response(_drawn(result, options.format), options.format)


@route(routes, "/replay", _ACCEPTED, response_model=Replay)
async def replay(service: Service, request: Request, options: ReplayOptions) -> Any:
    """Run a past query on the present data, and compare. After a 202, repeat this when the job is done."""
    store = service.store
    past, stored = await service.reads.run(lambda: (store.answer(options.id)["result"], store.datasets()))
    answer = Answer.model_validate(past)
    if (name := str(answer.operation)) not in OPERATIONS:
        raise InputError(f"A server does not run `{name}`. Replay it on the store's folder or s3://….")
    operation = OPERATIONS[name]
    query = operation.query.of(replaying.options_of(answer, stored))
    if "scores" in operation.query.model_fields:  # whose summaries were recorded
        query = query.model_copy(update={"scores": True})
    response = await _answer(service, name, query, request)
    if response.status_code != 200:
        return response
    return await service.reads.run(
        lambda: replaying.compared([answer], [operation.read(bytes(response.body))])
    )


@route(routes, "/steering")
def steering(service: Service, options: SteeringOptions) -> SteeringResult:
    """The dose-response curve that `ingest steer` measured for a probe."""
    return dose_response(service.store.snapshot(), options.probe)


@route(routes, "/steering/chart", **_PLOT)
def steering_chart(service: Service, options: SteeringPlotOptions) -> Response:
    """The plot of that curve."""
    return _plot_response(_drawn(steering(service, options), options.format), options.format)


@route(routes, "/jobs/{id}/chart", **_PLOT)
def job_chart(service: Service, id: str, options: PlotOptions) -> Response:
    """The plot of a job's result: what `result.plot()` draws."""
    job = service.jobs.find(id)
    if job.state != "done":
        raise ConflictError(f"The job's state is {job.state}. Only one that is done has a chart.")
    key = f"{job.computation.key}-chart-{options.format}"
    if (drawn := service.cache.get(key)) is None:
        result = OPERATIONS[job.operation].read(service.jobs.answer(job))
        service.cache.put(key, drawn := _drawn(result, options.format))
    return _plot_response(drawn, options.format)
