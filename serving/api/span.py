"""A request's span, by OpenTelemetry's conventions for generative AI."""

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


def note_sampling(span: Span, params: Any) -> None:
    """Records vLLM's sampling parameters, except the stop strings, which are the caller's text."""
    numbers = {name: getattr(params, name) for name in SAMPLING}
    numbers["choice.count"] = params.n if params.n > 1 else None
    numbers["top_k"] = params.top_k if params.top_k > 0 else None
    for name, value in numbers.items():
        if value is not None and abs(value) < 2**63:  # OTLP carries no larger integer
            span.set_attribute(f"gen_ai.request.{name}", value)
    if params.output_kind.name == "DELTA":
        span.set_attribute("gen_ai.request.stream", True)
    if (form := params.structured_outputs) and (form.json is not None or form.json_object):
        span.set_attribute("gen_ai.output.type", "json")


def note_output(span: Span, sequences: list[Sequence], reasons: list[str], inputs: int) -> None:
    """`reasons` are the choices' finish reasons, and `inputs` is the number of prompt tokens."""
    span.set_attribute("gen_ai.response.id", sequences[0].subject.id)
    span.set_attribute("gen_ai.response.model", sequences[0].subject.model)
    span.set_attribute("gen_ai.response.finish_reasons", reasons)
    span.set_attribute("gen_ai.usage.input_tokens", inputs)
    span.set_attribute("gen_ai.usage.output_tokens", sum(each.step for each in sequences))
    span.set_attribute("headwatch.enforced", "content_filter" in reasons)


def note_verdicts(span: Span, verdicts: list[Verdict]) -> None:
    span.set_attribute("headwatch.status", max((v.status for v in verdicts), key=STATUSES.index))
    span.set_attribute("headwatch.action", max((v.action for v in verdicts), key=ACTIONS.index))
    if reason := next(filter(None, (verdict.reason for verdict in verdicts)), None):
        span.set_attribute("headwatch.reason", reason)


def end_span(span: Span, http_status: int | None) -> None:
    if http_status:
        span.set_attribute("http.response.status_code", http_status)
        if http_status >= 500:  # by the conventions, a 4xx is not an error of the server
            span.set_attribute("error.type", str(http_status))
            span.set_status(StatusCode.ERROR)
    span.end()
