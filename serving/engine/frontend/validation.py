"""Refuses at once what vLLM would accept and then stall or fail on."""

from typing import Any

from fastapi import FastAPI
from pydantic_core import SchemaValidator
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.exceptions import VLLMValidationError

from serving.engine import patches

BOUNDS = {"ge": -(2**63), "le": 2**63 - 1}
MAX_FACTOR = 1e38  # a larger number overflows float32
# The sizes of the sampler's tables. That of stop tokens has 128 places, some for the model's own.
MAX_ENTRIES = {"logit_bias": 1024, "allowed_token_ids": 1024}
MAX_STOPS_WITH_MIN_TOKENS = 112


def check_sampling(params: Any, max_length: int) -> None:
    """Refuses values that pass vLLM's validation and then crash its engine."""
    limits = {"temperature": MAX_FACTOR, "repetition_penalty": MAX_FACTOR, "min_tokens": max_length}
    for name, most in limits.items():
        if getattr(params, name) > most:
            raise VLLMValidationError(f"{name} may be {most:g} at most.", parameter=name)
    stops = {"stop_token_ids": MAX_STOPS_WITH_MIN_TOKENS} if params.min_tokens else {}
    for name, most in (MAX_ENTRIES | stops).items():
        if len(getattr(params, name) or ()) > most:
            raise VLLMValidationError(f"{name} may have {most} entries at most.", parameter=name)
    params.max_tokens = params.max_tokens and min(params.max_tokens, max_length)


def tighten_models() -> None:
    """Call this before the app is built. Some routes validate these two themselves."""
    for model in (ChatCompletionRequest, CompletionRequest):
        patches.replace_validator(model, _tightened(model.__pydantic_core_schema__, model.__name__))


def tighten_routes(app: FastAPI) -> None:
    for route in app.routes:
        if field := getattr(route, "body_field", None):
            adapter = field._type_adapter
            patches.replace_validator(adapter, _tightened(adapter.core_schema, "body"))


def _tightened(schema: Any, title: str) -> SchemaValidator:
    """A validator that takes integers of 64 bits at most, and stops at a list's first bad item.

    pydantic would report every bad item, once for each type that it could have. For ten thousand
    messages that is 150,000 errors, which block the event loop for most of a minute.
    """
    waiting, seen = [schema], set()
    while waiting:
        part = waiting.pop()
        if not isinstance(part, dict | list | tuple) or id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, dict) and part.get("type") in ("list", "dict"):
            part["fail_fast"] = True
        elif isinstance(part, dict) and part.get("type") == "int":
            part.update(BOUNDS | part)
        waiting += part.values() if isinstance(part, dict) else part
    # Nested models would otherwise keep their prebuilt validators, without these changes.
    return SchemaValidator(schema, {"title": title}, _use_prebuilt=False)
