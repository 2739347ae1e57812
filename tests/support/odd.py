"""Requests with an odd value in one field, for every field of every generating route."""

import json
from copy import deepcopy
from functools import reduce

from vllm import SamplingParams


def nested(depth, wrap):
    return reduce(lambda inner, _: wrap(inner), range(depth), 1)


ODD = {
    "huge": [2**31, 2**63 - 1, 2**63, 2**64 - 1, 10**20, 1e20, 1e308, str(10**20), "a" * 70_000],
    "negative": [-1, -2, -(2**31) - 1, -(2**63), -(10**20), -1e308, 1e-320, 0],
    "surrogate": ["\ud800", ["\udc00"], {"\ud800": 1}, {"a": "b\udfff"}],
    "wrong type": [
        None,
        True,
        "",
        "\0",
        0.5,
        float("nan"),
        float("inf"),
        [],
        {},
        [None],
        [[]],
        [{}],
    ],
    "odd inside": [
        *([10**20], [-1], [2**31], [""], [[10**20]], {"a": 10**20}, {"-1": 1}, {"type": 1}),
        *({str(10**20): 1}, {"1": 1e308}, {"type": "function"}, [{"type": "function"}], "{", "(("),
    ],
    "long": [
        *([*range(100, 100 + count)] for count in (128, 1100)),
        {str(n): 1 for n in range(1100)},
        [f"w{n}" for n in range(200)],
    ],
    "deeply nested": [
        *(nested(depth, lambda inner: [inner]) for depth in (90, 300)),
        *(nested(depth, lambda inner: {"a": inner}) for depth in (90, 300)),
        "[" * 5000 + "]" * 5000,
    ],
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 3}}}
FUNCTION = {"name": "visit", "description": "Go", "parameters": SCHEMA}
CALL = {"id": "1", "type": "function", "function": {"name": "visit", "arguments": "{}"}}
HI = [{"role": "user", "content": "Hi"}]
TURN = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "a"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Ok"},
]
BLOCKS = [
    {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "a", "input": {}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Ok"}]},
]
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "function_call", "call_id": "1", "name": "visit", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "Ok"},
]
CHAT = {"messages": HI, "max_tokens": 1}
# For each route: its least body, and fields whose inner fields are tried too.
ROUTES = {
    "/v1/completions": (
        {"prompt": "Hi", "max_tokens": 1},
        {
            "structured_outputs": dict.fromkeys(
                ("json", "regex", "choice", "grammar", "structural_tag")
            )
        },
    ),
    "/v1/chat/completions": (
        CHAT,
        {
            "messages": TURN,
            "tools": [{"type": "function", "function": FUNCTION}],
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            },
            "repetition_detection": {"max_pattern_size": 2, "min_pattern_size": 1, "min_count": 2},
        },
    ),
    "/v1/chat/completions/batch": (CHAT | {"messages": [HI]}, {"messages": [HI]}),
    "/invocations": (CHAT, {}),
    "/v1/responses": (
        {"input": "Hi", "max_output_tokens": 1},
        {
            "input": ITEMS,
            "tools": [{"type": "function", **FUNCTION}],
            "reasoning": {"effort": "low"},
        },
    ),
    "/v1/messages": (
        CHAT,
        {
            "messages": BLOCKS,
            "tools": [{"name": "visit", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
        },
    ),
    "/inference/v1/generate": (
        {"token_ids": [100], "sampling_params": {"max_tokens": 1}},
        {"sampling_params": {"max_tokens": 1}},
    ),
}
LENGTHS = ("max_tokens", "max_output_tokens", "max_completion_tokens", "sampling_params")


def paths(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (key,)
        if isinstance(item, dict | list):
            yield from ((key, *rest) for rest in paths(item))


def declared(schema, route):
    """/invocations declares no body, and takes that of a chat."""
    route = route.replace("/invocations", "/v1/chat/completions")
    body = schema["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return schema["components"]["schemas"][body["$ref"].split("/")[-1]]["properties"]


def odd_requests(schema, model, draw, values_a_field):
    """Yields a route, what is odd, and the body. Each field gets values of different kinds."""
    for route, (least, inner) in ROUTES.items():
        if route not in schema["paths"]:
            continue
        names = SamplingParams.__struct_fields__ if "sampling_params" in inner else ()
        fields = {*paths(inner), *(("sampling_params", name) for name in names)}
        for path in sorted({*((name,) for name in declared(schema, route)), *fields}, key=str):
            choices = [(kind, value) for kind, values in ODD.items() for value in values]
            for kind, value in draw.sample(choices, min(values_a_field, len(choices))):
                if path[-1] in LENGTHS and isinstance(value, dict | None):
                    continue  # valid, and writes to the end of the context
                body = {"model": model, "stream": draw.random() < 0.3} | least
                holder = body = deepcopy(body | ({path[0]: inner[path[0]]} if path[1:] else {}))
                for key in path[:-1]:
                    holder = holder[key]
                holder[path[-1]] = value
                yield route, f"{path} {kind} {value!r:.40}", json.dumps(body)
