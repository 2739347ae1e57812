"""The relay by itself, in the faults that a real server cannot be brought into at will."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import pytest
from prometheus_client import REGISTRY

from pipelines.formats.snapshot import COLUMNS, Segment, decode
from pipelines.messages import AnalysisResult, Verdict
from pipelines.policy.rules import Policy
from serving.relay import analyzer_client
from serving.relay.relay import Relay
from serving.relay.sequence import Sequence
from tests.pipelines.rig import make_finding, new_report


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.setattr(analyzer_client.AnalyzerClient, "_discover", lambda _: asyncio.sleep(0))
    monkeypatch.setattr(REGISTRY, "register", lambda _: None)


def watched(relay, name="s", profile=None):
    subject = replace(new_report(sequence=name).subject, profile=profile)
    sequence = Sequence(subject, Policy(), [1, 2], 4)
    verdict = relay.watch(sequence, wants_report=False)
    relay.take_tokens(sequence, [3], finished=True)
    return sequence, verdict


def new_relay(*errors):
    errors = list(errors)

    async def judge(updates, live):
        if errors:
            raise errors.pop()
        return [Verdict("running", "allow", 1)] * len(updates)

    return Relay(Mock(), SimpleNamespace(judge=SimpleNamespace(remote=judge)), 2**20)


@pytest.mark.parametrize(
    ("ours", "theirs", "reason"),
    [
        ("a", "a", None),
        (None, "a", None),
        ("a", None, "profile_mismatch"),
        ("a", "b", "profile_mismatch"),
    ],
)
def test_a_finding_counts_only_if_the_replicas_own_profile_made_it(ours, theirs, reason):
    async def run():
        sequence, verdict = watched(relay := new_relay(), profile=ours)
        relay.analyzers.on_result(AnalysisResult([make_finding()], profile=theirs))
        await verdict
        return sequence.reason

    assert asyncio.run(run()) == reason


def test_a_call_that_ray_cancels_costs_only_that_call():
    async def run():
        first, verdict = watched(relay := new_relay(asyncio.CancelledError()))
        relay.analyzers.on_result(AnalysisResult([make_finding()]))
        assert await asyncio.wait_for(verdict, 30)
        return first.reason

    assert asyncio.run(run()) == "policy_lost"


def test_an_error_in_one_sequences_finding_costs_the_others_nothing():
    async def run():
        relay = new_relay()
        (broken, first), (other, second) = watched(relay, "broken"), watched(relay, "other")
        broken.take_finding = Mock(side_effect=KeyError)
        names = ("broken", "other")
        relay.analyzers.on_result(
            AnalysisResult([replace(make_finding(), sequence=n) for n in names])
        )
        await asyncio.gather(first, second)
        return broken.reason, other.reason, other.judged_windows

    assert asyncio.run(run()) == ("internal_error", None, 1)


def test_a_replay_that_is_no_longer_needed_makes_way():
    async def run():
        relay = new_relay()
        relay.row_bytes, relay.analyzers.queues = (2**20,), {"other": Mock(nbytes=0)}
        (stuck, _), (following, _) = watched(relay, "stuck"), watched(relay, "following")
        started = asyncio.Queue()

        async def ship_again(length):
            started.put_nowait(length)
            await asyncio.Future()

        stuck.ship_again = following.ship_again = ship_again
        relay.analyzers.on_result(
            AnalysisResult(failures=dict.fromkeys(relay.sequences, "analyzer_lost"))
        )
        assert await started.get() == 2
        assert started.empty()  # both would not fit
        stuck.fail("cancelled")
        assert await asyncio.wait_for(started.get(), 30) == 2

    asyncio.run(run())


def test_a_snapshot_behind_a_failed_one_brings_nothing_of_the_sequence_that_is_replayed(
    monkeypatch,
):
    monkeypatch.setattr(analyzer_client, "UNSHARED_BYTES", 2)
    monkeypatch.setattr(
        analyzer_client.AnalyzerQueue, "_store", lambda _, own: ([s.sequence for s in own], {})
    )

    async def run():
        outcomes = asyncio.Queue()

        async def analyze(request):
            if (sequences := request.snapshot) == ["s"]:
                while len(queue.in_flight) < 2:
                    await asyncio.sleep(0.001)
                raise ConnectionError
            findings = [replace(make_finding(4), sequence=each) for each in sequences]
            return AnalysisResult(findings, dict.fromkeys(sequences), dict.fromkeys(sequences))

        def take(outcome):
            if outcomes.empty():
                client.release("s")  # as the relay does
            outcomes.put_nowait(outcome)

        client = analyzer_client.AnalyzerClient(Mock(), take)
        queue = client.queues["only"] = analyzer_client.AnalyzerQueue(client, "only")
        queue.handle.analyze.remote = analyze
        for name, start, rows in [("s", 0, b"01"), ("s", 2, b"2"), ("other", 0, b"0")]:
            client.put(Segment(name, start, pa.py_buffer(rows)))
        return [await asyncio.wait_for(outcomes.get(), 30) for _ in range(2)]

    failed, behind = asyncio.run(run())
    assert failed.failures == {"s": "analyzer_lost"}
    names = [finding.sequence for finding in behind.findings]
    assert [names, [*behind.failures], [*behind.entries]] == [["other"]] * 3


def snapshots_of(monkeypatch, arrivals):
    """The sequences in each call. An arrival is a name and a size, or None to let the queue run."""
    monkeypatch.setattr(
        analyzer_client.AnalyzerQueue, "_store", lambda _, own: ([s.sequence for s in own], {})
    )

    async def run():
        calls, released, client = (
            [],
            asyncio.Event(),
            analyzer_client.AnalyzerClient(Mock(), Mock()),
        )

        async def analyze(request):
            released.set() if request.ended else calls.append("".join(request.snapshot))
            return AnalysisResult()

        queue = client.queues["only"] = analyzer_client.AnalyzerQueue(client, "only")
        queue.handle.analyze.remote = analyze
        for arrival in arrivals:
            if arrival:
                client.put(Segment(arrival[0], 0, pa.py_buffer(bytes(arrival[1]))))
            else:
                await asyncio.sleep(0)
        async with asyncio.timeout(30):
            while queue.nbytes:
                await asyncio.sleep(0.001)
        client.release("a")
        await asyncio.wait_for(released.wait(), 30)
        return calls

    return asyncio.run(run())


def test_the_first_window_of_an_idle_queue_waits_for_others(monkeypatch):
    monkeypatch.setattr(analyzer_client, "SPACING_SECONDS_PER_SEQUENCE", 1000)
    monkeypatch.setattr(analyzer_client, "MAX_SPACING_SECONDS", 1)
    assert snapshots_of(monkeypatch, [("a", 1), *[None] * 20, ("b", 1)]) == ["ab"]


def test_later_windows_do_not_put_a_snapshot_off():
    async def run():
        queue = analyzer_client.AnalyzerQueue(Mock(), "only")
        queue.put(Segment("a", 0, None))
        due = queue.next_call
        queue.put(Segment("b", 0, None))
        assert queue.next_call == due > 0

    asyncio.run(run())


@pytest.mark.parametrize(("names", "calls"), [("abc", ["abc"]), ("abcde", ["ab", "cde"])])
def test_a_burst_goes_in_stages_and_a_small_rest_joins_the_last(monkeypatch, names, calls):
    monkeypatch.setattr(analyzer_client, "UNSHARED_BYTES", 20)
    assert snapshots_of(monkeypatch, [(name, 10) for name in names]) == calls


def test_small_segments_are_stored_joined_and_large_ones_uncopied(monkeypatch):
    monkeypatch.setattr(analyzer_client.ray, "put", lambda snapshot: snapshot)
    schema, sizes = (
        COLUMNS.with_metadata({"a": "b"}),
        (10, 0, 20, analyzer_client.SMALL_BYTES, 30, 5),
    )
    segments = [
        Segment("s", i, pa.py_buffer(bytes([i]) * size) if size else None)
        for i, size in enumerate(sizes)
    ]
    merger = SimpleNamespace(schema=schema, join=lambda rows: rows)
    stored, _ = analyzer_client.AnalyzerQueue._store(
        SimpleNamespace(client=SimpleNamespace(merger=merger)), segments
    )
    assert stored.schema.equals(schema, check_metadata=True)
    assert decode(stored) == segments
    assert [*map(len, stored["rows"].chunks)] == [3, 1, 2]
    assert decode(stored)[3].rows.address == segments[3].rows.address
