"""Has vLLM's routes refuse at once what they would stall or fail on."""

from typing import Any

from fastapi import FastAPI
from pydantic_core import SchemaValidator


def stop_at_the_first_bad_item(app: FastAPI) -> None:
    """pydantic would list each bad item of a list, once for each type that the item could have.

    For ten thousand messages that is 150,000 errors, and most of a minute of the event loop.
    """
    for route in app.routes:
        if field := getattr(route, "body_field", None):
            adapter, model = field._type_adapter, field.field_info.annotation
            adapter.validator = _failing_fast(adapter.core_schema)
            if hasattr(model, "__pydantic_core_schema__"):  # some routes validate it themselves
                model.__pydantic_validator__ = _failing_fast(model.__pydantic_core_schema__)


def _failing_fast(schema: Any) -> SchemaValidator:
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if isinstance(part, dict | list | tuple) and id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, dict) and part.get("type") in ("list", "dict"):
                part["fail_fast"] = True
            waiting += part.values() if isinstance(part, dict) else part
    return SchemaValidator(schema, _use_prebuilt=False)  # or the models within would not change
