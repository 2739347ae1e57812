import asyncio
import json

import pytest
from prometheus_client import REGISTRY
from starlette.requests import ClientDisconnect

from pipelines.policy.rules import Policy
from serving.api import limits as module
from serving.api.fields import read_fields
from serving.api.limits import Limits, sending_in_time
from serving.refusal import Refusal


@pytest.fixture
def limits(monkeypatch):
    monkeypatch.setattr(module, "MAX_BODY_BYTES", 10)
    monkeypatch.setattr(module, "MAX_BODIES_BYTES", 15)
    monkeypatch.setattr(module, "CLIENT_SECONDS", 0.05)
    limits = Limits(max_sequences=5)
    yield limits
    REGISTRY.unregister(limits.refused)
    assert limits.body_bytes == 0


def upload(limits, *parts, ends=True, headers=(), client="default"):
    messages = [{"type": "http.request", "body": part, "more_body": True} for part in parts]
    messages[-1]["more_body"] = not ends

    async def receive():
        return messages.pop(0) if messages else await asyncio.Future()

    return limits.body({"type": "http", "headers": headers}, receive, client)


def status_of(*uploads):
    async def hold(first, *others):
        async with first as body:
            return await hold(*others) if others else body

    try:
        return asyncio.run(hold(*uploads))
    except Refusal as refusal:
        return refusal.args[0]


def test_bodies(limits):
    assert status_of(upload(limits, b"01234", b"", b"56789")) == b"0123456789"
    assert status_of(upload(limits, b"")) == b""
    assert status_of(upload(limits, b"01234", b"567890", ends=False)) == 413
    assert status_of(upload(limits, b"", ends=False, headers=[(b"content-length", b"11")])) == 413
    assert status_of(upload(limits, b"0", ends=False)) == 408
    assert status_of(upload(limits, b"01234567"), upload(limits, b"0123456")) == b"0123456"
    assert status_of(upload(limits, b"01234567"), upload(limits, b"01234567")) == 429


def test_one_client_cannot_take_all_the_room_for_bodies(limits, monkeypatch):
    monkeypatch.setattr(module, "MAX_CLIENT_BYTES", 5)
    for second, expected in [("a", 429), ("b", b"012")]:
        assert (
            status_of(*(upload(limits, b"012", client=name) for name in ("a", second))) == expected
        )


def test_sequences(limits):
    limits.admit(3)
    with pytest.raises(Refusal, match="429"):
        limits.admit(3)
    with pytest.raises(Refusal, match="400"):  # which no later try would cure
        limits.admit(6)
    limits.release(3)
    limits.admit(5)
    assert (
        REGISTRY.get_sample_value(
            "headwatch_refused_total", {"client": "default", "reason": "sequences"}
        )
        == 1
    )


def test_a_client_that_reads_nothing_counts_as_gone(limits):
    async def respond(*pauses):
        async with sending_in_time(asyncio.sleep) as send:
            for pause in pauses:
                await asyncio.sleep(0.1)  # the model may take longer than a client
                await send(pause)

    asyncio.run(respond(0, 0))
    with pytest.raises(ClientDisconnect):
        asyncio.run(respond(0, 60))


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ('{"prompt": "a"}', 1),
        ('{"prompt": [1, 2, 3], "n": 2}', 2),
        ('{"prompt": ["a", "b"], "n": "3"}', 6),
        ('{"prompt": [[1], [2]], "n": 3.0}', 6),
        ('{"messages": [{}, {}], "n": null}', 1),
        ('{"messages": [[{}], [{}]]}', 2),
        ('{"sampling_params": {"n": 7}}', 7),
        ('{"prompt": [], "n": -4}', 1),
        ('{"n": NaN}', 1),
    ],
)
def test_the_sequences_that_a_body_asks_for(body, count):
    path = "/v1/chat/completions/batch" if "messages" in body else "/v1/completions"
    fields, _ = read_fields(json.loads(body), path, Policy())
    assert fields.count_sequences(path) == count
