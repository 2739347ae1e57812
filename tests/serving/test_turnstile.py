"""The order in which a burst of requests gets in."""

import asyncio
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from opentelemetry.trace import NoOpTracer
from vllm.sampling_params import SamplingParams

from pipelines.policy.rules import Policy
from serving import turnstile
from serving.api.fields import Fields
from serving.api.gateway import GENERATING
from serving.api.request import CURRENT, WatchedRequest
from serving.engine.frontend.client import WatchedEngine


@pytest.fixture
def waits(monkeypatch):
    """The longest that each request would have waited. Here they wait without end."""
    asked = []
    monkeypatch.setattr(asyncio, "timeout", lambda seconds: nullcontext(asked.append(seconds)))
    return asked


def arrive(gate, name, method="POST", path="/v1/completions"):
    scope = {"name": name, "method": method, "path": path, "headers": []}
    return asyncio.create_task(gate(scope, None, None))


async def settle():
    for _ in range(100):
        await asyncio.sleep(0)


def stuck_gate(entered):
    async def app(scope, *_):
        entered.append(scope["name"])
        await asyncio.Future()

    return turnstile.Turnstile(app, GENERATING)


def test_each_request_reaches_the_engine_before_the_next_begins(waits):
    events = []

    async def generate(prompt, params, name):
        events.append(f"{name} generates")
        yield await asyncio.Future()

    vllm = Mock(generate=generate, model_config=Mock(is_encoder_decoder=False, max_model_len=99))
    engine = WatchedEngine(vllm, Mock(), 32, {}, Mock())

    async def app(scope, *_):
        events.append(f"{scope['name']} begins")
        await asyncio.sleep(0)
        parts = NoOpTracer(), "model", Fields(), Policy(), None, (None, [], False)
        CURRENT.set(WatchedRequest(scope, *parts))
        prompt = {"type": "token", "prompt_token_ids": [1]}
        await anext(engine.generate(prompt, SamplingParams(), scope["name"]))

    async def run():
        gate = turnstile.Turnstile(app, GENERATING)
        requests = [arrive(gate, name) for name in "abc"]
        await settle()
        assert not any(request.done() for request in requests)

    asyncio.run(run())
    assert events == [f"{name} {does}" for name in "abc" for does in ("begins", "generates")]


def test_a_request_that_ends_or_leaves_the_queue_makes_way_and_other_routes_never_wait(waits):
    async def run():
        gate = stuck_gate(entered := [])
        first, *_, third, _ = [arrive(gate, name) for name in "abcd"]
        arrive(gate, "preflight", "OPTIONS")
        arrive(gate, "tokenize", path="/tokenize")
        await settle()
        assert entered == ["a", "preflight", "tokenize"]
        first.cancel()
        await settle()
        assert entered[3:] == ["b"]
        third.cancel()
        await settle()
        assert (entered[3:], gate.waiting) == (["b", "d"], 0)

    asyncio.run(run())


def test_the_wait_grows_with_the_queue_up_to_a_quarter_of_a_second(waits):
    async def run():
        gate = stuck_gate([])
        requests = [arrive(gate, number) for number in range(500)]
        await settle()
        assert gate.waiting == len(requests) - 1

    asyncio.run(run())
    assert waits[1:4] == pytest.approx([0.005, 0.01, 0.015])
    assert set(waits[50:]) == {0.25}


def test_requests_that_never_reach_the_engine_stop_nobody():
    async def run():
        gate = stuck_gate(entered := [])
        requests = [arrive(gate, number) for number in range(20)]
        async with asyncio.timeout(30):
            while len(entered) < len(requests):
                await asyncio.sleep(0.001)
        assert entered == [*range(20)]

    asyncio.run(run())


def test_a_request_is_served_whose_path_a_users_middleware_rewrote_behind_the_turnstile():
    served = []

    async def rewriting(scope, *_):
        scope["path"] = "/v1/completions"
        parts = NoOpTracer(), "model", Fields(), Policy(), None, (None, [], False)
        WatchedRequest(scope, *parts).through.set()
        served.append(scope["name"])

    async def run():
        await arrive(turnstile.Turnstile(rewriting, GENERATING), "a", path="/old/complete")

    asyncio.run(run())
    assert served == ["a"]
