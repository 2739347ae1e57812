"""How reports reach a caller: the `/monitor` routes, `return_monitor` and `verdict`."""

import asyncio
from collections.abc import Iterator
from typing import Annotated, Any
from unicodedata import normalize

import orjson
from fastapi import APIRouter, Depends, HTTPException, Query, Request
from starlette.responses import Response

from pipelines.errors import suggest
from pipelines.messages import Verdict
from pipelines.policy.report import Action, Status, severity
from serving.api.request import WatchedRequest
from serving.refusal import Refusal
from serving.relay.policy_client import PolicyClient

MAX_LISTED = 10_000
# The stream events that end a response which has no choices.
LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop", "message-end")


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


async def add_reports(request: WatchedRequest, payload: Any, streamed: bool) -> None:
    """Adds its report to each choice that ends in `payload`, after waiting for its verdict."""
    for ending, choices in _endings(request, payload, streamed):
        verdict = await _worst(request, choices)
        ending["monitor"] = orjson.Fragment(verdict.report) if verdict and verdict.report else None


async def add_verdicts(request: WatchedRequest, payload: Any, streamed: bool) -> None:
    for ending, choices in _endings(request, payload, streamed):
        if verdict := await verdict_of(request, choices):
            ending["verdict"] = verdict


def has_verdicts(request: WatchedRequest) -> bool:
    """Whether a choice may have ended that gets the field `verdict`."""
    shown = request.policy.annotate or request.blocked or request.redacted
    return shown and bool(request.finish_reasons)


async def verdict_of(request: WatchedRequest, choices: list[int]) -> dict[str, Any] | None:
    """The field `verdict`. Without `annotate`, only a choice that was changed has one."""
    annotate, sequences = request.policy.annotate, (request.sequences[each] for each in choices)
    if not (annotate or any(each.blocked or each.subject.redactions for each in sequences)):
        return None
    verdict = await _worst(request, choices)
    return verdict.outcome.to_json(annotate) if verdict and verdict.outcome else None


def _endings(request: WatchedRequest, payload: Any, streamed: bool) -> Iterator[tuple[dict, list]]:
    """Each answer that ends in `payload`, with its sequences. Built-in tools make it several."""
    if "choices" in payload:
        for choice in payload["choices"]:
            if choice.get("finish_reason") or not streamed:
                yield choice, [choice["index"]]
    elif not streamed or payload.get("type") in LAST_EVENTS:
        response = payload.get("response", payload)
        yield response, [] if response.get("status") == "queued" else [*request.verdicts]


async def _worst(request: WatchedRequest, choices: list[int]) -> Verdict | None:
    tasks = [request.verdicts[choice] for choice in choices]
    verdicts = [verdict for task in tasks if (verdict := await asyncio.shield(task))]
    return max(verdicts, key=lambda verdict: severity(verdict.action, verdict.status), default=None)
