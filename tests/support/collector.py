"""An OTLP receiver, over HTTP and gRPC."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from serving.embedded.ports import free_ports
from tests.support.harness import wait_until


@dataclass
class Span:
    trace: str
    id: str
    parent: str
    name: str
    attributes: dict


class Collector(service.TraceServiceServicer):
    """It listens only within a `with` block."""

    def __init__(self):
        self.ports = dict(zip(("http", "grpc"), free_ports(2), strict=True))
        self.spans = []

    def environment(self, protocol):
        return {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{self.ports[protocol]}",
            "OTEL_EXPORTER_OTLP_PROTOCOL": {"http": "http/protobuf", "grpc": "grpc"}[protocol],
            "OTEL_BSP_SCHEDULE_DELAY": "100",
        }

    def __enter__(self):
        export = self.Export

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["content-length"]))
                export(messages.ExportTraceServiceRequest.FromString(body), None)
                self.send_response(200)
                self.end_headers()

            def log_message(self, *_):
                pass

        self.http = ThreadingHTTPServer(("127.0.0.1", self.ports["http"]), Handler)
        threading.Thread(target=self.http.serve_forever, daemon=True).start()
        self.grpc = grpc.server(ThreadPoolExecutor(2))
        service.add_TraceServiceServicer_to_server(self, self.grpc)
        self.grpc.add_insecure_port(f"127.0.0.1:{self.ports['grpc']}")
        self.grpc.start()
        return self

    def __exit__(self, *_):
        self.http.shutdown()
        self.http.server_close()
        self.grpc.stop(0)

    def Export(self, request, context):
        scopes = (scope for resource in request.resource_spans for scope in resource.scope_spans)
        for span in (span for scope in scopes for span in scope.spans):
            values = {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}
            ids = (part.hex() for part in (span.trace_id, span.span_id, span.parent_span_id))
            self.spans.append(Span(*ids, span.name, values))
        return messages.ExportTraceServiceResponse()

    def trace(self, trace):
        return [span for span in self.spans if span.trace == trace]

    def root(self, trace):
        """The request's span, once it has ended."""
        (root,) = wait_until(lambda: [s for s in self.trace(trace) if "url.path" in s.attributes])
        return root
