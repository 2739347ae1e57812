"""What a replica frees at once, without the cycle collector."""

import asyncio
import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import uvloop
from opentelemetry.trace import NoOpTracer
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.sampling_params import SamplingParams

from pipelines.messages import AnalysisResult
from pipelines.policy.rules import Policy
from serving.api.exchange import Exchange
from serving.api.request import CURRENT, WatchedRequest
from serving.attention.options import AttentionOptions
from serving.clients.keys import Caller
from serving.engine.frontend.client import WatchedEngine
from serving.relay import snapshots
from tests.pipelines.rig import make_finding
from tests.serving.relay.rig import Rig, alone, until  # noqa: F401


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def watched(policy):
    exchange = Exchange({"path": "/", "headers": []}, NoOpTracer(), "m", Caller(policy))
    return WatchedRequest(exchange, None, AttentionOptions(None, [], False))


async def answer(policy, finish_reason, decide):
    """Of two choices with one token each. Returns the closed request, and its sequences."""

    async def generate(prompt, params, name):
        choice = CompletionOutput(0, "a", [3], None, None, finish_reason=finish_reason)
        yield RequestOutput(name, None, [1, 2], None, [choice], bool(finish_reason))
        if not finish_reason:
            await asyncio.Future()

    async def route():
        CURRENT.set(request)
        prompt = {"type": "token", "prompt_token_ids": [1, 2]}
        async for _ in engine.generate(prompt, SamplingParams(n=2, detokenize=False), "id"):
            pass

    config, relay = SimpleNamespace(is_encoder_decoder=False, max_model_len=99), Rig().relay
    vllm = SimpleNamespace(
        generate=generate, model_config=config, renderer=Mock(), vllm_config=Mock()
    )
    engine, request = WatchedEngine(vllm, relay, 4, {}, None), watched(policy)
    routing = asyncio.create_task(route())
    async with asyncio.timeout(30):
        while [sequence.step for sequence in relay.sequences.values()] != [1, 1]:
            await asyncio.sleep(0)
        sequences = [*relay.sequences.values()]
        relay.analyzers.on_result(decide([*relay.sequences]))
        await routing
        await request.close()
    return request, sequences


def found(names):
    return AnalysisResult([replace(make_finding(), sequence=name) for name in names])


def shed(names):
    return AnalysisResult(failures=dict.fromkeys(names, "overloaded"))


@pytest.mark.parametrize(
    ("policy", "finish_reason", "decide", "ending"),
    [
        (Policy(), "length", found, (None, None)),
        (Policy(mode="enforce", on_unchecked="block"), None, shed, ("overloaded", "unchecked")),
    ],
    ids=["checked", "blocked"],
)
def test_a_request_is_freed_without_the_cycle_collector(
    no_collector, policy, finish_reason, decide, ending
):
    async def run():
        request, sequences = await answer(policy, finish_reason, decide)
        assert [(each.reason, each.blocked) for each in sequences] == [ending] * 2
        left = [weakref.ref(each) for each in (request, *sequences)]
        del request, sequences
        await asyncio.sleep(0.1)
        return [each() for each in left]

    # As in a replica. The standard loop keeps the context of a cancelled timer until it is due.
    assert uvloop.run(run()) == [None] * 3


def test_a_failed_background_response_stops_its_generations():
    async def run():
        request = watched(Policy())
        reader = request.generations[0] = asyncio.create_task(asyncio.Event().wait())
        await request.close(asyncio.create_task(asyncio.sleep(0)))
        return reader.cancelling()

    assert asyncio.run(run()) == 1


@pytest.mark.parametrize("answers", [0, 1])  # so either of a queue's two senders is in the call
def test_a_silent_analyzers_snapshots_are_freed_without_the_collector(no_collector, answers):
    async def run():
        rig, put, left = Rig(queue_rows=4), snapshots.ray.put, []
        (analyzer,), queue = rig.analyzers, rig.client.queues["a"]

        def note(table):
            left.append(weakref.ref(stored := put(table)))
            return stored

        snapshots.ray.put = note
        analyzer.before_call = lambda: asyncio.sleep(0 if len(analyzer.calls) < answers else 999)
        rig.run([*range(20)])
        await until(lambda: len(left) == answers + 2)
        assert all(each() for each in left[answers:])
        rig.client.remove(queue, "does not answer")
        del queue
        await until(lambda: not any(each() for each in left))

    uvloop.run(run())
