"""The probe queries, and the jobs that compute them."""

from __future__ import annotations

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field
from starlette.concurrency import run_in_threadpool

from analyses.operations import OPERATIONS
from featurestore.errors import ConflictError, InputError, listing
from featurestore.options import Options
from server.answers.jobs import Job, Jobs
from server.routes.service import Service
from server.routes.streams import JSON
from server.web import schemas
from server.web.pool import hung_up
from server.web.problems import respond
from server.web.routing import route

routes = APIRouter(tags=["queries"])
ACCEPTED = {202: {"model": schemas.Job, "description": "Not finished yet. Follow the job at Location."}}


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


async def answer_to(service: Service, name: str, query: Options, request: Request) -> Response:
    """The result, its problem, or with status 202 the job that is still computing it."""
    jobs = service.jobs
    job, answer = await jobs.start(name, query)
    await _wait_while_connected(jobs, job, request, service.limits.request_seconds)
    described = job.describe()
    if described.state == "done":
        return Response(
            answer or await run_in_threadpool(jobs.answer, job), 200, {"X-Cache": job.source}, JSON
        )
    if described.state == "cancelled":
        raise ConflictError("The query was cancelled on the server. Ask again.")
    if described.problem:
        return respond(described.problem)
    return await _status(jobs, job, pending=202)


async def _ask(service: Service, request: Request, asked: Options) -> Response:
    return await answer_to(service, request.scope["route"].name, asked, request)


for _name, _operation in OPERATIONS.items():
    route(
        routes,
        f"/{_name}",
        ACCEPTED,
        name=_name,
        options=_operation.query,
        summary=_operation.query.__doc__,
        response_model=_operation.result,
    )(_ask)


@route(routes, "/jobs", ACCEPTED, "POST", response_model=schemas.Job)
async def start_job(service: Service, request: Request, body: JobRequest, asked: Waiting) -> Response:
    """Start a probe query. One that is cached, or ends within `wait`, comes back with its result."""
    if body.operation not in OPERATIONS:
        raise InputError(f"operation: {body.operation!r:.60} is not one of {listing(OPERATIONS)}.")
    job, answer = await service.jobs.start(body.operation, OPERATIONS[body.operation].query.of(body.query))
    service.jobs.remember(job)
    await _wait_while_connected(service.jobs, job, request, asked.wait)
    return await _status(service.jobs, job, answer, pending=202)


@route(routes, "/jobs")
async def list_jobs(service: Service) -> list[schemas.Job]:
    """The jobs that are queued or running."""
    return [job.describe() for job in service.jobs.unfinished()]


@route(routes, "/jobs/{id}", response_model=schemas.Job)
async def follow_job(service: Service, id: str, asked: Waiting) -> Response:
    """A job's progress, and at the end its result or its problem."""
    job = service.jobs.find(id)
    await job.wait(asked.wait)
    return await _status(service.jobs, job)


@route(routes, "/jobs/{id}", method="DELETE")
async def cancel_job(service: Service, id: str) -> schemas.Job:
    """Cancel a job. The work stops unless someone else has sent the same query."""
    service.jobs.cancel(job := service.jobs.find(id))
    return job.describe()
