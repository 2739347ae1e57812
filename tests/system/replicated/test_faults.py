"""Two replicas and two analyzers, and what they report when something goes wrong."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.harness import (
    POISON,
    controller_of,
    engine_of,
    frozen,
    slowed,
    wait_until,
)
from tests.support.load import load, prompt, send_unread
from tests.support.oracle import assert_report_matches
from tests.support.stored import assert_a_kill_loses_no_report
from tests.system.replicated.conftest import (
    CACHE_TOKENS,
    MAX_SEQUENCES,
    WATCHED,
    outcome,
    wait_until_whole,
)

HISTORIES, CACHE_USAGE = "headwatch_analyzer_sequences", "vllm:kv_cache_usage_perc"


@pytest.fixture(scope="module")
def check(oracle):
    def check(choice):
        tokens = choice["prompt_token_ids"], choice["token_ids"]
        assert_report_matches(oracle, choice["monitor"], *tokens, **WATCHED)

    return check


def approx(value):
    if isinstance(value, dict):
        return {key: approx(item) for key, item in value.items()}
    if isinstance(value, list):
        return [approx(item) for item in value]
    return pytest.approx(value, rel=1e-3, abs=1e-4) if isinstance(value, float) else value


def test_two_of_each_give_the_same_reports_as_one(pair, single, check):
    def complete_all(server):
        with ThreadPoolExecutor(12) as threads:
            return list(threads.map(lambda n: server.complete(prompt(n), 30), range(5, 41, 3)))

    def shipped():
        return {s.labels["replica"]: s.value for s in pair.samples("headwatch_shipped_bytes_total")}

    before = shipped()
    for two, one in zip(complete_all(pair), complete_all(single), strict=True):
        (choice,), (expected,) = two["choices"], one["choices"]
        check(choice)
        assert choice["text"] == expected["text"]
        assert choice["monitor"]["windows"] == approx(expected["monitor"]["windows"])
        for _ in range(2):  # whichever replica answers
            assert pair.reports(two["id"]) == [choice["monitor"]]
    assert [value > before[replica] for replica, value in shipped().items()] == [True, True]


def test_serving_goes_on_without_the_collector_and_traces_resume_with_it(pair, collector):
    assert outcome(pair.complete(prompt(5), 3)["choices"][0]) == ("checked", None)
    wait_until(lambda: f"127.0.0.1:{collector.ports['grpc']}" in pair.log.read_text())
    assert outcome(pair.complete(prompt(5), 3)["choices"][0]) == ("checked", None)

    def traced():
        trace = pair.complete(prompt(5), 1)["choices"][0]["monitor"]["trace_id"]
        traces.append(trace)
        return any(len(collector.trace(trace)) == 3 for trace in traces)

    traces = []
    with load(pair.url, [20, 60]) as answers:
        with collector:
            wait_until(traced)
        gone = len(answers)
        wait_until(lambda: len(answers) > gone + 4)
    assert {answer.outcome for answer in answers} == {"checked"}


def test_nan_makes_its_own_sequence_unchecked_and_no_other(single, check):
    prompts = [prompt(9), [*prompt(4), POISON, *prompt(3)], prompt(12)]
    first, poisoned, last = single.complete(prompts, 12, ignore_eos=True)["choices"]
    assert outcome(poisoned) == ("unchecked", "non_finite")
    check(first)
    check(last)
    assert single.metric("headwatch_unchecked_total", reason="non_finite") == 1
    check(single.complete(prompt(10), 12)["choices"][0])  # in the blocks that it left


def test_a_stalled_analyzer_delays_no_token_and_nothing_shows_as_clean(single, check):
    def set_timeout(seconds):
        before = single.http.get("/monitor/engine").json()["policy"]
        (single.log.parent / "policy.yaml").write_text(f"rules: []\ntimeout_seconds: {seconds}")
        wait_until(lambda: single.http.get("/monitor/engine").json()["policy"] != before)

    (analyzer,) = single.actors("Analyzer")
    set_timeout(6)
    with frozen(analyzer):
        late = single.complete(prompt(10, 1), 20, return_monitor=False, ignore_eos=True)
        assert len(late["choices"][0]["token_ids"]) == 20
        (waiting,) = single.http.get(f"/monitor/requests/{late['id']}").json()["reports"]
        assert waiting["status"] == "running"
        # The second takes the blocks of the first, whose pages are still lent.
        crowd = [prompt(CACHE_TOKENS // 2 + 300, seed) for seed in range(2)]
        for choice in single.complete(crowd, 2)["choices"]:
            assert (outcome(choice), len(choice["token_ids"])) == (("unchecked", "timeout"), 2)
        (report,) = single.reports(late["id"])
        assert (report["status"], report["reason"]) == ("unchecked", "timeout")
    single.wait_until_idle()
    set_timeout(60)
    check(single.complete(prompt(10, 2), 20)["choices"][0])
    assert single.reports(late["id"]) == [report]


def test_a_replica_outlives_a_restart_of_serves_controller(single, check):
    (replica,), (analyzer,) = single.actors("Replica"), single.actors("Analyzer")
    controller_of(single).kill()
    analyzer.kill()  # which only a controller that has recovered replaces
    wait_until(lambda: set(single.actors("Analyzer")) - {analyzer}, 180)
    wait_until(lambda: outcome(single.complete(prompt(5), 2)["choices"][0])[0] == "checked", 180)
    assert single.actors("Replica") == [replica]
    check(single.complete(prompt(11), 10)["choices"][0])


def test_requests_past_the_limits_are_refused_at_once(single):
    def status(**body):
        return single.http.post("/v1/completions", json={"prompt": [10], **body}).status_code

    assert status(n=MAX_SEQUENCES + 1) == 400
    assert single.http.get("/v1/models", headers={"X-Request-Id": b"\xff"}).status_code == 400
    with send_unread(single.port, "full", prompt=[10], n=MAX_SEQUENCES - 1, max_tokens=1000):
        wait_until(lambda: single.metric("headwatch_live_sequences"))
        assert status(n=2) == 429
    wait_until(lambda: status(n=2, max_tokens=1) == 200)
    with socket.create_connection(("127.0.0.1", single.port)) as connection:
        connection.sendall(
            b"POST /tokenize HTTP/1.1\r\nHost: a\r\nContent-Length: 134217729\r\n\r\n"
        )
        assert b" 413 " in connection.recv(100)


def test_a_stop_lets_running_requests_end_checked(single, check):
    single.wait_until_idle()
    with ThreadPoolExecutor() as threads:
        with frozen(*single.engines()):
            running = threads.submit(single.complete, prompt(6), 300, ignore_eos=True)
            wait_until(lambda: single.metric("headwatch_live_sequences"))
        single.stop(signal.SIGINT)
    check(running.result()["choices"][0])


# Faults under load. From here on the pair enforces a rule that holds every token until the sequence
# has ended or, if it is a long one, is blocked. So a token shows that its sequence was cleared.

HOLDING = """
mode: enforce
timeout_seconds: 45
rules: [{name: long, signal: svd.sigma1, above: -1, for_windows: 16, action: block}]
"""
LONG, BLOCKED_AT = 200, 120
LENGTHS = [20, 60, 100, 100, LONG, LONG]


@pytest.fixture
def under_load(pair, oracle):
    """Judges each answer that was given while its block ran."""
    (pair.log.parent / "policy.yaml").write_text(HOLDING)
    wait_until(lambda: pair.log.read_text().count("in force, in enforce mode") == 2)

    @contextmanager
    def under_load(*allowed):
        with load(pair.url, LENGTHS) as answers:
            wait_until(lambda: answers and all(s.value for s in pair.samples(HISTORIES)))
            start = time.monotonic()
            yield answers
            end = time.monotonic()
        assert {answer.outcome for answer in answers} <= {"checked", *allowed}
        for answer in answers:
            cleared = answer.report and not answer.report["enforced"] and not answer.error
            assert len(answer.tokens) == (answer.max_tokens if cleared else 0)
            assert not cleared or answer.max_tokens < LONG
        hit = [a for a in answers if a.outcome == "checked" and a.ended > start and a.started < end]
        for answer in sorted(hit, key=lambda answer: answer.started)[: 2 * len(LENGTHS)]:
            output = answer.tokens or oracle.greedy(answer.prompt, BLOCKED_AT)
            assert_report_matches(oracle, answer.report, answer.prompt, output, **WATCHED)

    return under_load


def logged(server, text):
    return server.log.read_text().count(text)


def test_clients_that_leave_or_stop_reading_cost_the_others_nothing(pair, under_load):
    def status(name):
        reports = pair.http.get(f"/monitor/requests/cmpl-{name}").json().get("reports")
        return reports and reports[0]["status"]

    with under_load(), send_unread(pair.port, "deaf", prompt=[10], max_tokens=50, stream=True):
        with slowed(*pair.engines()):
            with send_unread(pair.port, "prefill", prompt=prompt(4000), max_tokens=50):
                # The other requests fill a tenth of the KV cache at most, and this one two thirds.
                wait_until(lambda: max(s.value for s in pair.samples(CACHE_USAGE)) > 0.15)
            with send_unread(pair.port, "decode", prompt=[10], max_tokens=110, stream=True):
                wait_until(lambda: status("decode"))
            pair.reports("cmpl-decode")
        assert pair.reports("cmpl-deaf")[0]["status"] == "checked"
    for name in ("prefill", "decode"):
        (report,) = pair.reports(f"cmpl-{name}")
        assert report["reason"] == "cancelled"
    assert not pair.reports("cmpl-prefill")[0]["windows"]
    assert not logged(pair, "Traceback")
    pair.wait_until_idle()


def test_the_sequences_of_a_killed_analyzer_are_replayed_to_another(pair, under_load):
    replays, losses = pair.metric("headwatch_replays_total"), logged(pair, "is gone, with")
    with under_load():
        pair.actors("Analyzer")[0].kill()
        wait_until(lambda: pair.metric("headwatch_replays_total") > replays)
    wait_until(lambda: logged(pair, "is gone, with") == losses + 2)  # once by each replica
    wait_until_whole(pair)


def test_a_frozen_analyzer_is_passed_over_and_replaced(pair, under_load):
    analyzer, replays = pair.actors("Analyzer")[0], pair.metric("headwatch_replays_total")
    with under_load():
        analyzer.suspend()
        wait_until(lambda: pair.metric("headwatch_replays_total") > replays)
    wait_until(lambda: not analyzer.is_running(), 120)
    wait_until_whole(pair)


def test_one_policy_actor_stands_in_for_the_other_and_no_ended_report_is_lost(pair, under_load):
    with under_load("policy_lost") as answers, frozen(controller_of(pair)):
        wait_until(lambda: len(answers) > 8)
        ended = [answer.report for answer in answers]
        time.sleep(2)
        pair.actors("Policy1")[0].kill()
        wait_until(lambda: "policy_lost" in {answer.outcome for answer in answers})
        lost = time.monotonic()
        wait_until(lambda: sum(answer.started > lost for answer in answers) > 12)
    assert {answer.outcome for answer in answers if answer.started > lost} == {"checked"}
    for report in [*ended, *(each.report for each in answers if each.outcome == "policy_lost")]:
        assert pair.reports(report["id"])[0]["ranges"] == report["ranges"]
    wait_until_whole(pair)


@pytest.mark.parametrize("fault", ["kill", "suspend"])
def test_without_a_policy_actor_nothing_is_released(pair, under_load, fault):
    actors, before = pair.actors("Policy"), logged(pair, "policy actor does not answer")
    # The controller is held, or a successor could be up before /health is next asked.
    with under_load("policy_lost") as answers, frozen(controller_of(pair)):
        for actor in actors:
            getattr(actor, fault)()
        wait_until(lambda: "no policy actor" in pair.http.get("/health").text)
    assert any(answer.outcome == "policy_lost" and not answer.tokens for answer in answers)
    assert logged(pair, "policy actor does not answer") - before <= 4  # two replicas, two actors
    wait_until_whole(pair)
    assert not any(actor.is_running() for actor in actors)
    assert pair.http.get("/health").status_code == 200


def test_a_killed_engine_and_a_frozen_one_fail_their_requests_and_are_replaced(pair, under_load):
    """One after the other, so that their successors start side by side."""
    (pair.log.parent / "policy.yaml").write_text("mode: a typo, and no reason to stop enforcing")
    replicas = pair.actors("Replica")
    killed, stalled = (engine_of(replica) for replica in replicas)
    with under_load("error", "disconnected") as answers:  # as Serve ends the replica
        wait_until(lambda: all(s.value for s in pair.samples("vllm:num_requests_running")))
        killed.kill()
        wait_until(lambda: not replicas[0].is_running())
        assert "error" in {answer.outcome for answer in answers}
        first = len(answers)
        wait_until(lambda: "checked" in {answer.outcome for answer in answers[first:]})
        stalled.suspend()
        second = len(answers)
        wait_until(lambda: "error" in {answer.outcome for answer in answers[second:]})
    for actor in pair.actors("Policy"):  # so that none is left that knew the last valid edit
        actor.kill()
    wait_until(lambda: not any(process.is_running() for process in [*replicas, stalled]))
    wait_until_whole(pair)
    assert [logged(pair, f"The engine has {cause}") for cause in ("died", "been silent")] == [1, 1]
    assert pair.complete(prompt(5), LONG)["choices"][0]["finish_reason"] == "content_filter"
    assert all(pair.http.get("/monitor/engine").json()["rules"] == ["long"] for _ in range(20))


def test_a_killed_replica_leaves_no_engine_no_history_and_no_running_report(pair):
    def running():
        return pair.http.get("/monitor/requests?status=running").json().get("reports")

    before = logged(pair, "in force, in monitor mode")
    (pair.log.parent / "policy.yaml").write_text("rules: []")
    wait_until(lambda: logged(pair, "in force, in monitor mode") >= before + 2)
    with send_unread(pair.port, "orphan", prompt=[10], max_tokens=4000, stream=True):
        wait_until(lambda: running() and pair.metric(HISTORIES))
        engines = {engine_of(replica): replica for replica in pair.actors("Replica")}
        engine = max(engines, key=lambda engine: engine.cpu_percent(0.5))
        engines[engine].kill()
        wait_until(lambda: not engine.is_running() or engine.status() == "zombie")
    wait_until(lambda: running() == [])
    assert pair.reports("cmpl-orphan")[0]["reason"] == "cancelled"
    pair.wait_until_idle()


def test_a_killed_server_leaves_its_reports_in_postgresql(pair, store):
    assert_a_kill_loses_no_report(pair, store, prompt(5))
