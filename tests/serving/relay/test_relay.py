"""The relay by itself, in the faults that a real server cannot be brought into at will."""

import asyncio
import math
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from analyzers.plugins import Plugin
from pipelines.formats.marks import Marks
from pipelines.messages import AnalysisResult
from pipelines.policy.rules import Policy
from serving.relay import analyzer_queue
from serving.relay import sequence as sequence_module
from serving.relay.analyzer_queue import Spacing
from tests.pipelines.rig import make_finding
from tests.serving.relay.rig import BLOCK, LAYOUT, Rig, alone, until  # noqa: F401
from tests.serving.relay.test_checkpoints import text


def finished(rig, **options):
    """Its rows never come, so the test can bring its finding."""
    rig.relay.take_tokens(sequence := rig.start([1, 2], **options), [3], finished=True)
    return sequence, replace(make_finding(), sequence=sequence.subject.sequence)


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ("a", "a", None),
        ("", "a", None),
        ("a", "", "profile_mismatch"),
        ("a", "b", "profile_mismatch"),
    ],
)
def test_a_finding_counts_only_if_the_replicas_own_profile_made_it(ours, theirs, reason):
    ours, theirs = ((*(("injection.score", each) for each in own),) for own in (ours, theirs))

    async def run():
        sequence, finding = finished(rig := Rig(), detectors=ours)
        rig.client.on_result(AnalysisResult([finding], detectors=theirs))
        await rig.ended[sequence]
        return sequence.reason

    assert asyncio.run(run()) == reason


def test_a_call_that_ray_cancels_costs_only_that_call():
    async def run():
        sequence, finding = finished(rig := Rig(errors=[asyncio.CancelledError()]))
        rig.client.on_result(AnalysisResult([finding]))
        assert await asyncio.wait_for(rig.ended[sequence], 30)
        return sequence.reason

    assert asyncio.run(run()) == "policy_lost"


@pytest.mark.parametrize("part", ["take_finding", "segments"])
def test_an_error_in_one_sequence_costs_the_others_nothing(part):
    async def run():
        rig = Rig()
        broken, other = rig.run(text(5)), rig.run(text(6))
        setattr(broken, part, Mock(side_effect=KeyError))
        await rig.check(other)
        await rig.ended[broken]
        return broken.reason, rig.lent

    assert asyncio.run(run()) == ("internal_error", 0)


def test_a_long_prompt_streams_through_the_queue_and_holds_up_no_short_one():
    async def run():
        rig = Rig(queue_rows=100)
        long, (analyzer,) = rig.run(text(2000)), rig.analyzers
        await until(lambda: analyzer.calls)
        await rig.check(rig.run(text(9)))
        assert not long.decided
        await rig.check(long)
        return [sum(s.rows.size for s in call) // LAYOUT.row_bytes for call in analyzer.calls]

    sizes = asyncio.run(run())
    assert (max(sizes), sum(sizes)) == (50, 2009)


@pytest.mark.parametrize(("stops", "reason"), [(False, None), (True, "timeout")])
def test_a_long_prompt_outlasts_the_timeout_only_while_it_moves(stops, reason, monkeypatch):
    """Each call takes a fifth of the timeout, and no admission waits for that."""

    async def run():
        async def call():
            clock.now += 2
            admitted.append(not any(each.lag > 2.5 for each in rig.relay.sequences.values()))
            clock.now += 10 * (stops and len(admitted) == 8)

        rig = Rig(queue_rows=100)
        rig.analyzers[0].before_call = call
        long = rig.run(text(1000))
        await (rig.ended[long] if reason else rig.check(long))
        return long.reason

    clock, admitted = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr(sequence_module, "time", clock)
    assert asyncio.run(run()) == reason
    assert admitted[:8] == [True] * 8


@pytest.mark.parametrize(("rooms", "reason"), [((0, 1), None), ((0, 0), "overloaded")])
def test_a_history_that_one_analyzer_has_no_room_for_goes_to_another(rooms, reason):
    async def run():
        rig = Rig(analyzers=2)
        for analyzer, room in zip(rig.analyzers, rooms, strict=True):
            analyzer.analysis.histories.max_bytes = room * 2**30
        sequence = rig.run(text(50))
        await (rig.ended[sequence] if reason else rig.check(sequence))
        return sequence.reason, [len(analyzer.calls) for analyzer in rig.analyzers]

    assert asyncio.run(run()) == (reason, [1, 1])


def test_a_backlog_that_was_passed_over_gets_half_of_a_snapshot():
    async def run():
        rig = Rig(queue_rows=40)
        long, (analyzer,) = rig.run(text(60)), rig.analyzers
        rig.client.queues["a"].cursors[long.subject.sequence].due = 0  # as if it had waited
        short = [rig.run(text(5)) for _ in range(10)]  # enough for more than two snapshots
        await rig.check(long, *short)
        return {each.sequence for each in analyzer.calls[0]}, long.subject.sequence

    first, long = asyncio.run(run())
    assert (long in first, len(first)) == (True, 3)


def test_rows_that_were_overwritten_shed_their_sequence_and_no_other():
    async def run():
        rig = Rig()
        lost, other = rig.run(text(9), text(9, 1)), rig.run(text(8))
        slots = np.arange(2 * BLOCK)[:, None]  # one block more than there are spare pages
        rig.shadow.write(slots, np.zeros((2 * BLOCK, LAYOUT.row_bytes), np.uint8), lambda: False)
        await rig.check(other)
        await rig.ended[lost]
        return lost.reason, lost.judged_windows, rig.lent

    assert asyncio.run(run()) == ("overloaded", 0, 0)


@pytest.mark.parametrize(("failures", "reason"), [(1, None), (99, "analyzer_lost")])
def test_a_failed_call_is_replayed_and_the_snapshot_behind_it_is_ignored(failures, reason):
    async def run():
        rig, errors = Rig(queue_rows=20), [ConnectionError] * failures

        async def fail():
            if errors and not sequence.decided:
                await until(lambda: len(rig.client.queues["a"].in_flight) == 2 or sequence.replays)
                raise errors.pop()

        rig.analyzers[0].before_call = fail
        sequence = rig.run(text(10), text(20))
        await (rig.ended[sequence] if reason else rig.check(sequence))
        return sequence.reason, rig.relay.replays._value.get()

    assert asyncio.run(run()) == (reason, min(failures, 2))


def test_a_preempted_sequence_returns_its_pages_only_once_its_last_window_is_read():
    async def run():
        rig, tokens = Rig(), text(20)
        sequence = rig.start(tokens[:9])
        rig.relay.take_tokens(sequence, tokens[9:12], finished=False)
        rig.compute(sequence, tokens[:12], preempted=True)
        await until(lambda: sequence.judged_windows)
        await asyncio.sleep(0.1)
        assert rig.lent, "the token that ends the window is still to come"
        rig.relay.take_tokens(sequence, tokens[12:13], finished=False)
        await until(lambda: not rig.lent)
        assert sequence.judged_windows == 2
        rig.compute(sequence, tokens[:-1])
        rig.relay.take_tokens(sequence, tokens[13:], finished=True)
        await rig.check(sequence)
        return rig.shipped, rig.lent

    assert asyncio.run(run()) == (19, 0)


@pytest.mark.parametrize("on_unchecked", ["block", "allow"])
def test_a_failed_plug_in_releases_no_token_unless_the_policy_allows_that(
    on_unchecked, monkeypatch
):
    monkeypatch.setattr("pipelines.analysis.analysis.plugins", lambda: [Plugin("bad", (), len)])
    rule = {"name": "never", "signal": "svd.sigma1", "below": -1, "action": "block"}

    async def run():
        rig, policy = Rig(), Policy(mode="enforce", on_unchecked=on_unchecked, rules=[rule])
        await rig.ended[sequence := rig.run(text(5), policy=policy)]
        return sequence.reason, sequence.cleared > 0, len(rig.findings[sequence.subject.sequence])

    blocked = on_unchecked == "block"
    assert asyncio.run(run()) == (("plugin_failed", False, 0) if blocked else (None, True, 1))


def test_no_row_leaves_before_its_marks_are_known():
    async def run():
        rig, marking = Rig(), asyncio.Future()
        watch = rig.relay.watch
        rig.relay.watch = lambda sequence, _: watch(sequence, marking)
        sequence = rig.run(text(5))
        assert not rig.client.queue_of
        marking.set_result(Marks.all_own(5))
        await rig.check(sequence)
        return rig.analyzers[0].calls[0][0].untrusted.tolist()

    assert asyncio.run(run()) == [2] * 5


INJECTION = {"name": "i", "signal": "injection.score", "above": 1, "action": "block"}


@pytest.mark.parametrize(
    ("policy", "awaited"),
    [
        ({"rules": [INJECTION]}, [False, False, False]),
        ({"mode": "enforce", "rules": [INJECTION]}, [True, False, True]),
        ({"mode": "enforce", "rules": [INJECTION], "on_unchecked": "allow"}, [True, False, False]),
        ({"mode": "enforce", "rules": [INJECTION | {"signal": "svd.ratio"}]}, [True, True, True]),
    ],
)
def test_only_a_window_that_nobody_waits_for_is_left_for_later(policy, awaited, monkeypatch):
    monkeypatch.setattr(analyzer_queue, "UNAWAITED", Spacing(500, 500))

    async def run():
        rig, tokens, found = Rig(), text(12), []
        queue = rig.client.queues["a"]
        queue.cursors["other"] = Mock()
        sequence = rig.start(tokens[:5], Policy(**policy, timeout_seconds=9000))
        sequence.wants_report = False
        rig.compute(sequence, tokens[:-1])
        for part in (tokens[5:6], tokens[6:9], tokens[9:]):
            rig.relay.take_tokens(sequence, part, finished=len(sequence.tokens) == 9)
            found.append(queue.due < asyncio.get_running_loop().time() + 100)
            queue._schedule(-math.inf)
            await until(lambda: not sequence.lag)
        await rig.check(sequence)
        return found

    assert asyncio.run(run()) == awaited


def test_later_windows_join_a_snapshot_and_do_not_put_it_off():
    async def run():
        rig = Rig()
        first = rig.run(text(3))
        due = rig.client.queues["a"].due
        second = rig.run(text(4))
        assert rig.client.queues["a"].due == due
        await rig.check(first, second)
        return len(rig.analyzers[0].calls)

    assert asyncio.run(run()) == 1


@pytest.mark.parametrize("recovers", [True, False])
def test_admission_waits_while_the_analyzers_are_behind_and_then_refuses(recovers):
    async def run():
        rig, moving, timeout = Rig(), asyncio.Event(), 40 if recovers else 0.2
        rig.analyzers[0].before_call = moving.wait
        sequence = rig.run(text(5), policy=Policy(timeout_seconds=60))
        assert await rig.relay.wait_for_room(timeout)
        sequence._waiting[0] -= timeout / 2
        admission = asyncio.create_task(rig.relay.wait_for_room(timeout))
        await asyncio.sleep(0.05)
        if recovers:
            assert not admission.done()
            moving.set()
        return await admission

    assert asyncio.run(run()) == recovers


def test_a_crowd_that_has_waited_is_not_refused_for_its_size():
    async def run():
        rig = Rig()
        sequence = rig.run(text(5))
        sequence._waiting[0] -= 1
        return await asyncio.gather(*(rig.relay.wait_for_room(1) for _ in range(1000)))

    assert all(asyncio.run(run()))


def test_an_analyzer_knows_the_longest_history_that_it_takes():
    async def run():
        rig = Rig()
        analysis = rig.analyzers[0].analysis
        analysis.max_bytes = 50_000
        longest = analysis.longest(LAYOUT)
        await rig.check(rig.run(text(longest)))
        await rig.ended[refused := rig.run(text(longest + 1, 1))]
        return refused.reason

    assert asyncio.run(run()) == "overloaded"
