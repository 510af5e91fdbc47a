"""`/score`, which only `serve --with-model` has."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from fastapi import APIRouter, Request
from pydantic import ConfigDict, Field, model_validator

from featurestore.errors import needs_extra
from featurestore.options import Options
from featurestore.probes.collection import probe_entry, read_probe
from featurestore.query import Name, Names
from server.routes.service import Service
from server.web.pool import abandoned
from server.web.routing import route

_MONITORS = 8
_MOST_TEXT = 20_000


class ScoreRequest(Options):
    model_config = ConfigDict(defer_build=False)

    probe: Name = Field(description="The name of a saved probe.", examples=["errors"])
    text: str | None = Field(None, min_length=1, max_length=_MOST_TEXT, examples=["12 + 7 = 20\n20 - 5 = 15"])
    messages: list[dict[str, Any]] | None = Field(
        None,
        min_length=1,
        description="A conversation, in place of text. Each message has a role and content.",
    )
    read: Name | None = Field(None, description="Where to read. Default: as `featurestore score` does.")
    roles: Name | Names | None = Field(
        None, description="The turns to read. Default: as the probe was trained."
    )

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.text is None) == (self.messages is None):
            raise ValueError("give either text or messages")
        if self.read and self.read.startswith("regex:"):  # one that backtracks would hold the GIL for good
            raise ValueError("a server runs no caller's regex. Use `featurestore score` for that")
        if not all("role" in m and {"content", "tool_calls"} & set(m) for m in self.messages or ()):
            raise ValueError("each of the messages needs a role and content")
        if len(json.dumps(self.messages, ensure_ascii=False)) > _MOST_TEXT:
            raise ValueError(f"messages may have at most {_MOST_TEXT:,} characters, as JSON")
        return self


class _Abandoned(BaseException):
    """Any `Exception` in a pass would be taken for a fault of the model, and would slow all later passes."""


@contextmanager
def _until_abandoned() -> Iterator[None]:
    """Ends the block at a model's next module. torch calls the hook in every thread, and it acts only in this one."""
    from torch.nn.modules.module import register_module_forward_pre_hook

    unwanted = abandoned.get()

    def check(*_: Any) -> None:
        if unwanted.is_set() and abandoned.get(None) is unwanted:
            raise _Abandoned

    with register_module_forward_pre_hook(check), suppress(_Abandoned):
        yield


def router(service: Service) -> APIRouter:
    with needs_extra("ingest"):
        from ingest import Monitor, Scored  # a missing extra is told at the start, not at the first request

    routes = APIRouter(tags=["monitor"])
    monitors: dict[str, Any] = {}  # by entry, so that a replaced probe gets a new one

    def run(body: ScoreRequest) -> Any:
        snapshot = service.store.snapshot()
        entry = probe_entry(snapshot, body.probe)
        if entry not in monitors:
            monitors[entry] = Monitor(read_probe(snapshot, body.probe))
            if len(monitors) > _MONITORS:
                del monitors[next(iter(monitors))]
        with _until_abandoned():
            if body.text is None:
                return monitors[entry].score(body.messages, read=body.read, roles=body.roles).to_dict()
            return monitors[entry].score_text(body.text, body.read, body.roles).to_dict()
        return None

    @route(routes, "/score", method="POST", response_model=Scored)
    async def score(body: ScoreRequest, request: Request) -> Any:
        """Run a text or a conversation through a saved probe's model. The first call loads the model."""
        return await service.model.run(lambda: run(body), request)

    return routes
