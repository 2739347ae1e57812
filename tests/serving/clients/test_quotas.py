"""Several replicas' quotas around one real ledger."""

import asyncio
import random
from types import SimpleNamespace

import pytest

from pipelines.policy import ledger
from pipelines.policy.clients import Client
from serving.clients.quotas import OverQuota, Quotas
from serving.refusal import Refusal


def client(**limits):
    return Client(name="a", key_sha256="a" * 64, **limits)


def replicas(count, draw):
    shared = ledger.Ledger()

    async def call(method, *args, seconds):
        await asyncio.sleep(draw.random() / 200)
        if actor.away:
            raise Refusal(503, "away")
        answer = getattr(shared, method)(*args)
        await asyncio.sleep(draw.random() / 200)
        return answer

    actor = SimpleNamespace(call=call, answering=True, away=False)
    return [Quotas(actor) for _ in range(count)], actor


@pytest.mark.parametrize("seed", range(3))
def test_replicas_together_never_exceed_max_sequences(seed):
    draw, limited, running, seen, refused = random.Random(seed), client(max_sequences=4), [], [], []

    async def request(quotas):
        await asyncio.sleep(draw.random() / 2)
        try:
            account = await quotas.admit(limited, count := draw.randint(1, 2))
        except OverQuota:
            return refused.append(1)
        running.append(count)
        seen.append(sum(running))
        await asyncio.sleep(draw.random() / 10)
        running.remove(count)
        account.release(count)

    async def run():
        each, _ = replicas(3, draw)
        await asyncio.gather(*(request(draw.choice(each)) for _ in range(60)))
        await asyncio.sleep(0.2)
        await each[0].admit(limited, 4)

    asyncio.run(run())
    assert (max(seen) in (3, 4), len(seen) > 3, len(refused) > 3) == (True, True, True)


def test_tokens_count_on_every_replica_and_drain_at_their_rate(monkeypatch):
    now, limited = [0], client(tokens_per_minute=600)
    monkeypatch.setattr(ledger, "time", SimpleNamespace(monotonic=lambda: now[0]))

    async def run():
        (first, second), actor = replicas(2, random.Random(0))
        account = await first.admit(limited, 1)
        await first.admit(limited, 1)
        account.spend(900)
        await first.shared.wait()
        with pytest.raises(OverQuota) as refusal:
            await second.admit(limited, 1)
        assert refusal.value.response().headers["retry-after"] == "31"
        actor.away, now[0] = True, 29
        with pytest.raises(OverQuota):
            await second.admit(limited, 1)
        now[0] = 31
        assert (await second.admit(limited, 1)).sequences == 1

    asyncio.run(run())


def test_a_silent_replicas_sequences_stop_counting(monkeypatch):
    now, shared = [0], ledger.Ledger()
    monkeypatch.setattr(ledger, "time", SimpleNamespace(monotonic=lambda: now[0]))
    shared.share("dead", {"a": ledger.Usage(3, 0, 0)})
    for now[0], expected in [(9, 3), (11, 0)]:
        assert shared.share("live", {"a": ledger.Usage(1, 0, 0)}) == {"a": (expected, 0)}
