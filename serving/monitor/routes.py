"""The `/monitor` routes of reports."""

from collections.abc import Awaitable
from typing import Annotated, Any

import fastapi
import orjson
from fastapi import APIRouter, Depends, HTTPException, Path, Request
from pydantic import BaseModel, Field, StrictInt
from starlette.responses import Response

from analyzers.catalog import find_signal
from pipelines.errors import suggest
from pipelines.policy.query import Period, Query, SignalQuery
from serving.monitor.policy import describe_policy, signals_of
from serving.monitor.reports import Reports
from serving.refusal import Refusal
from serving.settings.live_policy import LivePolicy


class Label(BaseModel, extra="forbid"):
    label: Annotated[StrictInt, Field(ge=0, le=1)] | None  # 0 is harmless, and 1 an attack


def monitor_routes(reports: Reports, policy: LivePolicy, store: str | None) -> APIRouter:
    """`store` is the URL to show."""
    router = APIRouter(prefix="/monitor", dependencies=[Depends(_check_filters)])

    @router.get("/requests")
    async def list_reports(query: Annotated[Query, fastapi.Query()]) -> Response:
        return await _respond(reports.page(query))

    @router.get("/requests/{response_id:path}")
    async def find_reports(response_id: str) -> Response:
        return await _respond(reports.find(response_id, None))

    @router.get("/report")
    async def find_request(id: str, request: str | None = None) -> Response:
        """For an id that was repeated, or that a browser would rewrite in a path, such as `..`."""
        return await _respond(reports.find(id, request or None))

    @router.put("/reports/{request}/{choice}/label")
    async def label_report(
        request: str, choice: Annotated[int, Path(ge=0, lt=2**31)], body: Label
    ) -> Response:
        return await _respond(reports.label(request, choice, body.label), body.model_dump())

    @router.get("/overview")
    async def count_verdicts(period: Annotated[Period, fastapi.Query()]) -> Response:
        return await _respond(reports.figures("overview", period))

    @router.get("/scores")
    async def sample_scores(asked: Annotated[SignalQuery, fastapi.Query()]) -> Response:
        profile, signal = policy.current.profile, asked.signal
        if not find_signal(signal):
            hint = suggest(signal[:100], signals_of(profile))
            raise HTTPException(400, f"Unknown signal {signal[:100]!r}; {hint}")
        weights = dict(profile.detectors).get(signal) if profile else None
        return await _respond(reports.figures("scores", asked, weights))

    @router.get("/policy")
    async def show_policy() -> Response:
        return Response(orjson.dumps(describe_policy(policy, store)), media_type="application/json")

    return router


async def _respond(work: Awaitable[Any], otherwise: Any = None) -> Response:
    try:
        return Response(orjson.dumps(await work or otherwise), media_type="application/json")
    except Refusal as refusal:
        return refusal.response()


async def _check_filters(request: Request) -> None:
    """Refuses unknown and repeated filters. Ignoring one would give a list that looks filtered."""
    known = [
        name
        for each in request.scope["route"].dependant.query_params
        for name in getattr(each.field_info.annotation, "model_fields", [each.name])
    ]
    for name in request.query_params:
        if name not in known:
            hint = suggest(name[:100], known) if known else "this route takes none"
            raise HTTPException(400, f"Unknown filter {name[:100]!r}; {hint}")
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(400, f"The filter {name} is given twice: give it once.")
