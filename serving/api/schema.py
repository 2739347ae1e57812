"""Headwatch's request fields in the OpenAPI schema, which vLLM's own models know nothing of."""

from typing import Any

from fastapi import FastAPI

from serving.api.answering import GENERATING
from serving.api.fields import MAX_SPANS, has_extras, takes_spans
from serving.attention.options import AttentionFields
from serving.prompts.untrusted import Span

RETURN_MONITOR = {
    "type": ["boolean", "null"],
    "description": "Give each choice `monitor`, its finished report. Needs the operator key.",
}
UNTRUSTED_SPANS = {
    "type": ["array", "null"],
    "items": Span.model_json_schema(),
    "maxItems": MAX_SPANS,
    "description": "Only these characters of these messages are untrusted.",
}


def declare_fields(app: FastAPI) -> None:
    build = app.openapi
    app.openapi = lambda: _with_fields(build())  # type: ignore[method-assign]


def _with_fields(schema: dict[str, Any]) -> dict[str, Any]:
    for path in GENERATING & schema["paths"].keys():
        # A route that parses its own body, such as /invocations, declares none.
        content = schema["paths"][path]["post"].get("requestBody", {}).get("content", {})
        if reference := content.get("application/json", {}).get("schema", {}).get("$ref"):
            properties = schema["components"]["schemas"][reference.split("/")[-1]]["properties"]
            properties["return_monitor"] = RETURN_MONITOR
            if takes_spans(path):
                properties["untrusted_spans"] = UNTRUSTED_SPANS
            if has_extras(path):
                properties |= AttentionFields.model_json_schema()["properties"]
    return schema
