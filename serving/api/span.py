"""A request's span, by OpenTelemetry's conventions for generative AI."""

from collections.abc import Iterable
from typing import Any

from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer
from starlette.datastructures import Headers
from starlette.types import Scope

from pipelines.actors import tracing
from pipelines.messages import Verdict
from pipelines.policy.report import ACTIONS, STATUSES
from serving.relay.sequence import Sequence

PLAIN_ROUTES = ("/v1/completions", "/inference/v1/generate")
SAMPLING = ("max_tokens", "temperature", "top_p", "frequency_penalty", "presence_penalty", "seed")


def start_span(tracer: Tracer, scope: Scope, model: str) -> Span:
    operation = "text_completion" if scope["path"].endswith(PLAIN_ROUTES) else "chat"
    attributes = {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": model,
        "url.path": scope["path"],
    }
    parent = tracing.extract(Headers(scope=scope))
    return tracer.start_span(f"{operation} {model}", parent, SpanKind.SERVER, attributes)


def note_sampling(span: Span, asked: Any) -> None:
    """`asked` is vLLM's sampling parameters. Its stop strings are the caller's text: left out."""
    numbers = {name: getattr(asked, name) for name in SAMPLING}
    numbers["choice.count"] = asked.n if asked.n > 1 else None
    numbers["top_k"] = asked.top_k if asked.top_k > 0 else None
    for name, value in numbers.items():
        if value is not None and abs(value) < 2**63:  # OTLP carries no larger integer
            span.set_attribute(f"gen_ai.request.{name}", value)
    if asked.output_kind.name == "DELTA":
        span.set_attribute("gen_ai.request.stream", True)
    if (form := asked.structured_outputs) and (form.json is not None or form.json_object):
        span.set_attribute("gen_ai.output.type", "json")


def end_span(
    span: Span,
    http_status: int | None,
    sequences: list[Sequence],
    verdicts: list[Verdict],
    finish_reasons: Iterable[str],
    input_tokens: int,
) -> None:
    if http_status:
        span.set_attribute("http.response.status_code", http_status)
        if http_status >= 500:  # by the convention, a 4xx is no error of a server's
            span.set_attribute("error.type", str(http_status))
            span.set_status(StatusCode.ERROR)
    if verdicts:
        finish_reasons = list(finish_reasons)
        span.set_attributes(
            {
                "gen_ai.response.id": sequences[0].subject.id,
                "gen_ai.response.model": sequences[0].subject.model,
                "gen_ai.response.finish_reasons": finish_reasons,
                "gen_ai.usage.input_tokens": input_tokens,
                "gen_ai.usage.output_tokens": sum(sequence.step for sequence in sequences),
                "headwatch.status": max((v.status for v in verdicts), key=STATUSES.index),
                "headwatch.action": max((v.action for v in verdicts), key=ACTIONS.index),
                "headwatch.enforced": "content_filter" in finish_reasons,
            }
        )
        if reason := next(filter(None, (verdict.reason for verdict in verdicts)), None):
            span.set_attribute("headwatch.reason", reason)
    span.end()
