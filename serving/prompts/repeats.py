"""Counts `tools.repeats`: how often an agent has just made the same call, with the same result."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson
from pydantic import BaseModel

from serving.prompts.untrusted import ROLES

ARGUMENT_KEYS = "arguments", "input", "action", "queries", "code"  # the last of built-in tools


class Call(NamedTuple):
    name: Any
    arguments: Any
    result: Any


def count_repeats(messages: Sequence[Any]) -> int:
    """`messages` are chat messages or items of the Responses API. 0 if there is no call.

    Parallel calls make one round, and other calls in a round do not end the count.
    """
    last, count = None, 0
    for calls in _rounds(messages):
        last = last or calls[0]
        if last not in calls:
            break
        count += calls.count(last)
    return count


def _rounds(messages: Sequence[Any]) -> Iterator[list[Call]]:
    """The calls that were made together, all from the latest to the earliest."""
    results: dict[str, list[Any]] = defaultdict(list)  # some callers give every call the same id
    calls: list[Call] = []
    for message in map(_fields, reversed(messages)):
        kind = str(message.get("type"))
        if ROLES.get(str(message.get("role"))) == "tool" or kind.endswith("_call_output"):
            if calls:
                yield calls
                calls = []
            key = message.get("tool_call_id") or message.get("call_id")
            results[str(key)].append(message.get("content", message.get("output")))
        made = [message] if kind.endswith("_call") else message.get("tool_calls") or []
        if isinstance(made, Iterator):  # pydantic's lazy list, which can be read only once
            made = message["tool_calls"] = list(made)
        for call in map(_fields, reversed(made) if isinstance(made, list) else ()):
            function = _fields(call.get("function") or call.get("custom") or call)
            waiting = results[str(call.get("call_id") or call.get("id"))] or results["None"]
            name = function.get("name") or function.get("type")
            arguments = [_normal(function[key]) for key in ARGUMENT_KEYS if key in function]
            calls.append(Call(name, arguments, waiting.pop(0) if waiting else call.get("output")))
    if calls:
        yield calls


def _fields(item: Any) -> dict[str, Any]:
    return vars(item) if isinstance(item, BaseModel) else item if isinstance(item, dict) else {}


def _normal(arguments: Any) -> Any:
    """So that spaces and the order of keys make no difference. vLLM stores arguments parsed."""
    with suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
        parsed = orjson.loads(arguments) if isinstance(arguments, str) else arguments
        return orjson.dumps(parsed, option=orjson.OPT_SORT_KEYS)
    return arguments
