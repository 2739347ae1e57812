"""The pace of streaming, on made-up clocks."""

import asyncio
from types import SimpleNamespace

import pytest

from serving.engine import pace


def stream(monkeypatch, sequences, delta_seconds, step_seconds=0.008, steps=400):
    """Returns the steps in each delivery, and the share of the time that the loop worked."""
    clock = SimpleNamespace(wall=0.0, work=0.0, taken=0)

    async def sleep(seconds):
        clock.wall += seconds

    async def receive():
        clock.taken += 1
        clock.wall = max(clock.wall, clock.taken * step_seconds)
        return SimpleNamespace(outputs=[None] * sequences)

    def empty():  # a step reaches the queue only while the loop waits
        return (clock.taken + 1) * step_seconds > clock.seen

    clocks = SimpleNamespace(thread_time=lambda: clock.work, monotonic=lambda: clock.wall)
    monkeypatch.setattr(pace, "time", clocks)
    monkeypatch.setattr(pace, "asyncio", SimpleNamespace(sleep=sleep))
    core = SimpleNamespace(get_output_async=receive, outputs_queue=SimpleNamespace(empty=empty))
    pace.Pace(core)

    async def run():
        deliveries, clock.seen = [], 0
        while (before := clock.taken) < steps:
            await core.get_output_async()
            clock.seen = clock.wall
            while not empty():
                await core.get_output_async()
            deliveries.append(clock.taken - before)
            clock.work += sequences * delta_seconds
            clock.wall += sequences * delta_seconds
        return deliveries

    return asyncio.run(run()), clock.work / clock.wall


@pytest.mark.parametrize(("sequences", "delta_seconds"), [(1, 0.007), (20, 0.0002)])
def test_one_stream_or_a_loop_with_time_to_spare_gets_each_step_alone(
    monkeypatch, sequences, delta_seconds
):
    deliveries, _ = stream(monkeypatch, sequences, delta_seconds)
    assert set(deliveries) == {1}


@pytest.mark.parametrize("sequences", [64, 256])
def test_a_busy_loop_takes_several_steps_at_once_and_keeps_its_rest(monkeypatch, sequences):
    deliveries, share = stream(monkeypatch, sequences, 0.0002)
    assert share == pytest.approx(pace.BUSY_SHARE, abs=0.03)
    assert 1 < max(deliveries) <= 1 + (pace.MAX_PAUSE_SECONDS + sequences * 0.0002) / 0.008
