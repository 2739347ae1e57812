"""OpenTelemetry spans. Ray carries no trace context, so messages carry a `traceparent`."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pipelines.errors import UserError

FLUSH_MILLISECONDS = 2000
PROPAGATOR = TraceContextTextMapPropagator()


class Tracing:
    """One process's tracer. It is not the global one, which vLLM and Ray would write to."""

    def __init__(self, batch: int | None = None) -> None:
        """`batch` is how many spans are exported at once, unless the environment says that."""
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in _otel("RESOURCE_ATTRIBUTES")
        resource = Resource.create({} if named else {"service.name": "headwatch"})
        self.provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        if protocol := export_protocol():
            batch = None if _otel("BSP_MAX_EXPORT_BATCH_SIZE") else batch
            processor = BatchSpanProcessor(_exporter(protocol), max_export_batch_size=batch)
            self.provider.add_span_processor(processor)
        self.tracer = self.provider.get_tracer("headwatch")

    def record(
        self, name: str, parent: str | None, started: int, attributes: Mapping[str, Any]
    ) -> None:
        """A span that ends now. Its attributes get the prefix `headwatch.`; None is left out."""
        if parent:
            known = {f"headwatch.{k}": v for k, v in attributes.items() if v is not None}
            context = extract({"traceparent": parent})
            self.tracer.start_span(name, context, attributes=known, start_time=started).end()

    def flush(self) -> None:
        self.provider.force_flush(FLUSH_MILLISECONDS)


def extract(headers: Mapping[str, str]) -> Context:
    return PROPAGATOR.extract(headers, Context())


def traceparent(span: Span) -> str | None:
    carrier: dict[str, str] = {}
    PROPAGATOR.inject(carrier, set_span_in_context(span))
    return carrier.get("traceparent")


def export_protocol() -> str | None:
    """How the environment asks for spans to be sent, or None if it does not."""
    endpoint = _otel("EXPORTER_OTLP_TRACES_ENDPOINT") or _otel("EXPORTER_OTLP_ENDPOINT")
    if not endpoint or _otel("TRACES_EXPORTER").lower() == "none":
        return None
    default = "grpc" if endpoint.rstrip("/").endswith(":4317") else "http/protobuf"
    protocol = _otel("EXPORTER_OTLP_TRACES_PROTOCOL") or _otel("EXPORTER_OTLP_PROTOCOL") or default
    if protocol not in ("grpc", "http/protobuf"):
        raise UserError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}; use grpc or http/protobuf")
    return protocol


def _otel(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip()


def _exporter(protocol: str) -> SpanExporter:
    logging.getLogger("opentelemetry.exporter").setLevel(logging.ERROR)  # not every retry
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        return grpc.OTLPSpanExporter()
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

    return http.OTLPSpanExporter()
