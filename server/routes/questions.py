"""The probe questions, and the jobs that compute them."""

from __future__ import annotations

import asyncio
import json
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field

from analyses.operations import OPERATIONS
from featurestore.errors import ConflictError, InputError, listing
from featurestore.options import Options
from server.answers.jobs import Job, Jobs
from server.routes.figures import FILES, FigureOptions, drawn, figure_response
from server.routes.service import Service
from server.web import schemas
from server.web.parameters import NoOptions, documented, parse, refuse_repeated_keys
from server.web.pool import hung_up
from server.web.problems import respond

_JSON = "application/json"
ACCEPTED = {202: {"model": schemas.Job, "description": "Not finished yet. Follow the job at Location."}}
_NOT_DONE = {409: {"model": schemas.Problem, "description": "The job has no result."}}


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
    result = (answer or await jobs.answer(job)) if described.state == "done" else b"null"
    body = described.model_dump_json(exclude={"result"}).encode()[:-1] + b',"result":' + result + b"}"
    status = pending if described.state in ("queued", "running") else 200
    location = {"Location": f"jobs/{job.id}"} if status == 202 else {}
    return Response(body, status, {**location, "X-Cache": job.source}, _JSON)


async def _wait_while_connected(jobs: Jobs, job: Job, request: Request, seconds: float) -> None:
    """A caller that hangs up before it has learnt the job's id could never cancel it, so that is done here."""

    async def cancel_on_disconnect() -> None:
        await hung_up(request)
        jobs.cancel(job)

    if job.ended is not None:
        watcher = asyncio.create_task(cancel_on_disconnect())
        try:
            await job.wait(seconds)
        finally:
            watcher.cancel()


async def answer_to(service: Service, name: str, question: Options, request: Request) -> Response:
    """The result, its problem, or with status 202 the job that is still computing it."""
    jobs = service.jobs
    job, answer = await jobs.start(name, question)
    await _wait_while_connected(jobs, job, request, service.limits.request_seconds)
    described = job.describe()
    if described.state == "done":
        return Response(answer or await jobs.answer(job), 200, {"X-Cache": job.source}, _JSON)
    if described.state == "cancelled":
        raise ConflictError("The question was cancelled on the server. Ask again.")
    if described.problem:
        return respond(described.problem)
    jobs.remember(job)
    return await _status(jobs, job, pending=202)


def _add_question(routes: APIRouter, service: Service, name: str) -> None:
    operation = OPERATIONS[name]

    async def ask(request: Request) -> Response:
        return await answer_to(service, name, parse(operation.query, request), request)

    routes.get(
        f"/{name}",
        name=name,
        tags=["probes"],
        summary=operation.query.__doc__,
        response_model=operation.result,
        **documented(operation.query, ACCEPTED),
    )(ask)


def _chart(service: Service, job: Job, answer: bytes, format: str) -> bytes:
    key = f"{job.computation.key}-chart-{format}"
    if (chart := service.cache.get(key)) is None:
        result = OPERATIONS[job.operation].result.model_validate(json.loads(answer))
        chart = drawn(result, format)
        service.cache.put(key, chart)
    return chart


def router(service: Service) -> APIRouter:
    routes, jobs = APIRouter(), service.jobs
    for name in OPERATIONS:
        _add_question(routes, service, name)

    @routes.post("/jobs", tags=["jobs"], response_model=schemas.Job, **documented(Waiting, ACCEPTED))
    async def start_job(body: JobRequest, request: Request) -> Response:
        """Start a probe question. One that is cached, or ends within `wait`, comes back with its result."""
        seconds = parse(Waiting, request).wait
        await refuse_repeated_keys(request)
        if body.operation not in OPERATIONS:
            raise InputError(f"operation: {body.operation!r:.60} is not one of {listing(OPERATIONS)}.")
        job, answer = await jobs.start(body.operation, OPERATIONS[body.operation].query.of(body.query))
        await _wait_while_connected(jobs, job, request, seconds)
        jobs.remember(job)
        return await _status(jobs, job, answer, pending=202)

    @routes.get("/jobs", tags=["jobs"], **documented(NoOptions))
    async def list_jobs(request: Request) -> list[schemas.Job]:
        """The jobs that are queued or running."""
        parse(NoOptions, request)
        return [job.describe() for job in jobs.unfinished()]

    @routes.get("/jobs/{id}", tags=["jobs"], response_model=schemas.Job, **documented(Waiting))
    async def follow_job(id: str, request: Request) -> Response:
        """A job's progress, and at the end its result or its problem."""
        seconds, job = parse(Waiting, request).wait, jobs.find(id)
        await job.wait(seconds)
        return await _status(jobs, job)

    @routes.delete("/jobs/{id}", tags=["jobs"], **documented(NoOptions))
    async def cancel_job(id: str, request: Request) -> schemas.Job:
        """Cancel a job. The work stops unless someone else has asked the same question."""
        parse(NoOptions, request)
        jobs.cancel(job := jobs.find(id))
        return job.describe()

    @routes.get(
        "/jobs/{id}/chart",
        tags=["jobs"],
        response_model=dict[str, Any],
        **documented(FigureOptions, FILES | _NOT_DONE),
    )
    async def job_chart(id: str, request: Request) -> Response:
        """The figure of a job's result: what `result.plot()` draws."""
        format, job = parse(FigureOptions, request).format, jobs.find(id)
        if job.state != "done":
            raise ConflictError(f"The job's state is {job.state}. Only one that is done has a chart.")
        answer = await jobs.answer(job)
        return figure_response(await service.reads.run(lambda: _chart(service, job, answer, format)), format)

    return routes
