"""One HTTP request with all its passes. Its span follows OpenTelemetry's generative conventions."""

import asyncio
import uuid
from collections.abc import Coroutine
from typing import Any

from opentelemetry.trace import SpanKind, StatusCode, Tracer
from starlette.datastructures import Headers
from starlette.types import Scope

from pipelines.actors import tracing
from pipelines.messages import Verdict
from pipelines.policy.report import ACTIONS, STATUSES, Subject
from serving.clients.keys import Caller
from serving.clients.quotas import Account

PLAIN_ROUTES = ("/v1/completions", "/inference/v1/generate")
SAMPLING = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")
_CLOSING: set[asyncio.Task] = set()  # the event loop holds tasks only weakly


class Exchange:
    def __init__(
        self,
        scope: Scope,
        tracer: Tracer,
        model: str,
        caller: Caller,
        account: Account | None = None,
        scans: bool = False,
    ) -> None:
        self.id, self.path = uuid.uuid4().hex, scope["path"]
        self.state = scope.setdefault("state", {})  # where vLLM leaves the response's id
        self.model, self.caller = model, caller
        self.policy, self.profile = caller.policy, caller.profile
        self.account, self.scans = account or Account(), scans
        self.user: str | None = None
        self.background: asyncio.Task | None = None  # of vLLM's, if it goes on after the response
        self.redacts = scans or self.policy.redacts  # a scan says what is left in monitor mode too
        self.http_status: int | None = None
        self.passes: set[asyncio.Task] = set()  # of those that still wait for a verdict
        self.subject: Subject | None = None  # the first. These five are of the passes that stand
        self.verdicts: list[Verdict] = []
        self.finish_reasons: list[str] = []
        self.input_tokens = self.output_tokens = 0
        operation = "text_completion" if self.path.endswith(PLAIN_ROUTES) else "chat"
        attributes = {
            "gen_ai.operation.name": (operation := "scan" if scans else operation),
            "gen_ai.provider.name": "vllm",
            "gen_ai.request.model": model,
            "url.path": self.path,
            "headwatch.client": caller.name,
        }
        headers = Headers(scope=scope)
        *_, self.session = "", *headers.getlist("x-session-id")
        parent = tracing.extract(headers)
        self.span = tracer.start_span(f"{operation} {model}", parent, SpanKind.SERVER, attributes)

    @property
    def response_id(self) -> str | None:
        if self.scans:
            return f"scan-{self.id}"
        metadata = self.state.get("request_metadata")
        return metadata.request_id if metadata else None

    @property
    def judges(self) -> tuple[str, str, str | None]:
        """What a remembered verdict must have in common with this exchange."""
        return self.caller.name, self.policy.hash, self.profile.hash if self.profile else None

    def note_sampling(self, params: Any) -> None:
        """vLLM's sampling parameters, except the stop strings, which are the caller's text."""
        numbers = {name: getattr(params, name) for name in SAMPLING}
        numbers["choice.count"] = params.n if params.n > 1 else None
        numbers["top_k"] = params.top_k if params.top_k > 0 else None
        for name, value in numbers.items():
            if value is not None and abs(value) < 2**63:  # OTLP carries no larger integer
                self.span.set_attribute(f"gen_ai.request.{name}", value)
        if params.output_kind.name == "DELTA":
            self.span.set_attribute("gen_ai.request.stream", True)
        if (form := params.structured_outputs) and (form.json is not None or form.json_object):
            self.span.set_attribute("gen_ai.output.type", "json")

    def note(self, subject: Subject, verdicts: list[Verdict]) -> None:
        self.subject = self.subject or subject
        self.verdicts += verdicts

    def wait_for(self, ending: Coroutine) -> asyncio.Task:
        """The span lasts until this has ended."""
        return _start(ending, self.passes)

    def close(self) -> asyncio.Task:
        return _start(self._end_span(), _CLOSING)

    async def _end_span(self) -> None:
        await asyncio.gather(*self.passes)
        if self.subject:
            self.span.set_attributes(self._results(self.subject))
        if status := self.http_status:
            self.span.set_attribute("http.response.status_code", status)
            if status >= 500:  # by the conventions, a 4xx is not an error of the server
                self.span.set_attribute("error.type", str(status))
                self.span.set_status(StatusCode.ERROR)
        self.span.end()

    def _results(self, subject: Subject) -> dict[str, Any]:
        action = max((verdict.action for verdict in self.verdicts), key=ACTIONS.index)
        cut = action == "redact" and self.policy.enforces
        reason = next(filter(None, (verdict.reason for verdict in self.verdicts)), None)
        return {
            "gen_ai.response.id": subject.id,
            "gen_ai.response.model": subject.model,
            "gen_ai.response.finish_reasons": self.finish_reasons,
            "gen_ai.usage.input_tokens": self.input_tokens,
            "gen_ai.usage.output_tokens": self.output_tokens,
            "headwatch.enforced": cut or "content_filter" in self.finish_reasons,
            "headwatch.status": max((v.status for v in self.verdicts), key=STATUSES.index),
            "headwatch.action": action,
        } | ({"headwatch.reason": reason} if reason else {})


def _start(work: Coroutine, running: set[asyncio.Task]) -> asyncio.Task:
    running.add(task := asyncio.create_task(work))
    task.add_done_callback(running.remove)
    return task
