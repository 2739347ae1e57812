"""One generating HTTP request: its sequences, their verdicts, and its span."""

import asyncio
import time
import uuid
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from opentelemetry.trace import Tracer
from starlette.types import Scope

from pipelines.actors import tracing
from pipelines.formats.profile import Profile
from pipelines.messages import Verdict
from pipelines.policy.report import ACTIONS, STATUSES, Subject
from pipelines.policy.rules import Policy
from serving.api.fields import RequestFields
from serving.api.span import end_span, note_output, note_verdicts, start_span
from serving.attention.options import AttentionOptions
from serving.prompts.untrusted import Trust
from serving.relay.sequence import Sequence

CURRENT: ContextVar["WatchedRequest"] = ContextVar("request")
_CLOSING: set[asyncio.Task] = set()  # the event loop holds tasks only weakly


def severity(verdict: Verdict) -> tuple[int, int]:
    return ACTIONS.index(verdict.action), STATUSES.index(verdict.status)


class WatchedRequest:
    def __init__(
        self,
        scope: Scope,
        tracer: Tracer,
        model: str,
        fields: RequestFields,
        policy: Policy,
        profile: Profile | None,
        attention: AttentionOptions,
        recorded: bool = False,
    ) -> None:
        self.id = uuid.uuid4().hex
        self.created = time.time()
        self.state = scope.setdefault("state", {})  # where vLLM leaves the response's id
        self.model = model
        self.policy = policy
        self.profile = profile
        # What is untrusted in the prompt. None unless a detector reads it, now or in a recording.
        self.trust: Trust | None = None
        if profile or recorded:
            spans = fields.untrusted_spans or ()
            self.trust = Trust(policy.untrusted_roles, spans, policy.allow_untrusted_spans)
        self.new_call_detector: Callable[..., Any] | None = None  # if a block could cut a tool call
        self.entry_options, self.biases, self.steerable = attention
        self.wants_reports = bool(fields.return_monitor)
        # vLLM marks a Response incomplete only for "length". `server.py` then corrects the reason.
        responses = scope["path"].endswith("/v1/responses")
        self.blocked_finish_reason = "length" if responses else "content_filter"
        self.choices = 0  # so far. The next four are keyed by a choice's number
        self.sequences: dict[int, Sequence] = {}
        self.generations: dict[int, asyncio.Task] = {}  # the tasks that read the engine's output
        self.verdicts: dict[int, asyncio.Task[Verdict | None]] = {}
        self.finish_reasons: dict[int, str] = {}
        self.input_tokens = 0
        self.abandoned = False  # the response has ended, so no further sequence may start
        self.span = start_span(tracer, scope, model)

    @property
    def response_id(self) -> str | None:
        metadata = self.state.get("request_metadata")
        return metadata.request_id if metadata else None

    @property
    def blocked(self) -> bool:
        return "content_filter" in self.finish_reasons.values()

    def add_choices(self, count: int, engine_id: str) -> list[Subject]:
        """Choices are numbered in the order in which vLLM asks for them, as in its response."""
        first, self.choices = self.choices, self.choices + count
        return [
            Subject(
                sequence=f"{self.id}.{choice}",
                request=self.id,
                id=self.response_id or engine_id,
                choice=choice,
                created=self.created,
                model=self.model,
                traceparent=tracing.traceparent(self.span),
                profile=self.profile.hash if self.profile else None,
            )
            for choice in range(first, self.choices)
        ]

    async def set_stop_reason(self, payload: Any, streamed: bool) -> None:
        """Edits a response of `/v1/messages`, where vLLM gives a blocked message no stop reason."""
        if self.blocked and payload.get("type") in ("message", "message_delta"):
            payload.get("delta", payload)["stop_reason"] = "refusal"

    def close(self, http_status: int | None, background: asyncio.Task | None) -> asyncio.Task:
        """Call this once the response is sent. Returns a task that waits for the last verdict.

        Sequences that still run are stopped, unless a `background` task of vLLM's reads them.
        """
        if not background:
            self.abandoned = True
            for generation in self.generations.values():
                generation.cancel()
        task = asyncio.create_task(self._end_span(http_status, background))
        _CLOSING.add(task)
        task.add_done_callback(_CLOSING.remove)
        return task

    async def _end_span(self, http_status: int | None, background: asyncio.Task | None) -> None:
        if background:
            await asyncio.wait([background])
        if verdicts := list(filter(None, await asyncio.gather(*self.verdicts.values()))):
            reasons = [reason for _, reason in sorted(self.finish_reasons.items())]
            note_output(self.span, [*self.sequences.values()], reasons, self.input_tokens)
            note_verdicts(self.span, verdicts)
        end_span(self.span, http_status)
        self._break_cycles()

    def _break_cycles(self) -> None:
        """Frees the prompt and rows now. Each of these tasks holds the request in its context."""
        while self.generations:
            self.generations.popitem()[1].cancel()  # a background task may have failed
        self.verdicts.clear()
        for sequence in self.sequences.values():
            sequence.detach()
