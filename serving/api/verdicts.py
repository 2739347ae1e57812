"""How reports reach a caller in its response: `return_monitor` and `verdict`."""

import asyncio
from collections.abc import Iterator
from typing import Any

import orjson

from pipelines.messages import Verdict
from pipelines.policy.report import severity
from serving.api.request import WatchedRequest

# The stream events that end a response which has no choices.
LAST_EVENTS = ("response.completed", "response.incomplete", "message_stop", "message-end")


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
