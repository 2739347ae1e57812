"""The `/monitor` routes."""

from typing import Annotated, Any
from unicodedata import normalize

from fastapi import APIRouter, Depends, HTTPException, Query, Request
from starlette.responses import Response

from pipelines.errors import suggest
from pipelines.policy.report import Action, Status
from serving.refusal import Refusal
from serving.relay.policy_client import PolicyClient

MAX_LISTED = 10_000


def monitor_routes(policy_actor: PolicyClient) -> APIRouter:
    router = APIRouter(prefix="/monitor", dependencies=[Depends(_check_filters)])

    @router.get("/requests")
    async def list_reports(
        action: Action | None = None,
        status: Status | None = None,
        rule: str | None = None,
        limit: Annotated[int, Query(ge=1, le=MAX_LISTED)] = 50,
    ) -> Response:
        return await answer("recent", action, status, limit, rule and normalize("NFC", rule))

    @router.get("/requests/{response_id:path}")
    async def find_reports(response_id: str) -> Response:
        return await answer("find", response_id)

    @router.get("/report")
    async def find_request(id: str, request: str | None = None) -> Response:
        """For an id that was repeated, or that a browser would rewrite in a path, such as `..`."""
        return await answer("find", id, request)

    async def answer(method: str, *args: Any) -> Response:
        try:
            if reports := await policy_actor.read(method, *args):
                return Response(reports, media_type="application/json")
        except Refusal as refusal:
            return refusal.response()
        return Refusal(404, "No report has this response id: it is unknown or expired.").response()

    return router


async def _check_filters(request: Request) -> None:
    """Refuses unknown and repeated filters. Ignoring one would give a list that looks filtered."""
    known = [each.name for each in request.scope["route"].dependant.query_params]
    for name in request.query_params:
        if name not in known:
            hint = suggest(name[:100], known) if known else "this route takes none"
            raise HTTPException(400, f"Unknown filter {name[:100]!r}; {hint}")
        if len(request.query_params.getlist(name)) > 1:
            raise HTTPException(400, f"The filter {name} is given twice: give it once.")
