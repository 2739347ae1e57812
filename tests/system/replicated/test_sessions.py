"""Which of two replicas answers a request, with an `X-Session-Id` header and without one."""

from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import httpx
import pytest

from tests.support.harness import wait_until
from tests.support.load import prompt
from tests.system.replicated.conftest import outcome, wait_until_whole

BODY = {"prompt": prompt(5), "max_tokens": 1, "temperature": 0, "return_monitor": True}
NAMES = ["X-Session-Id", "x-session-id", "X-SESSION-ID"]


@pytest.fixture(scope="module", autouse=True)
def whole(pair):
    wait_until_whole(pair)


def post(server, headers):
    """On a connection of its own, so that only the header can hold two requests together."""
    headers = [*httpx.Headers(headers).raw, (b"Connection", b"close")]
    return server.http.post("/v1/completions", json=BODY, headers=headers)


def answering(server, requests):
    """Sends a request for each set of headers, four at a time. Returns who answered any."""

    def shipped():
        samples = server.samples("headwatch_shipped_bytes_total")
        return {sample.labels["replica"]: sample.value for sample in samples}

    before = shipped()
    with ThreadPoolExecutor(4) as threads:
        for response in threads.map(lambda headers: post(server, headers), requests):
            assert outcome(response.raise_for_status().json()["choices"][0]) == ("checked", None)
    assert len(before) == 2
    return {replica for replica, value in shipped().items() if value > before[replica]}


def test_a_session_stays_with_one_replica_and_sessions_spread_over_both(pair):
    def replica_of(session):
        (replica,) = answering(pair, [{name: session} for name in NAMES * 2])
        return replica

    sessions = [f"tenant,{number}" for number in range(8)]
    replicas = [replica_of(session) for session in sessions]
    assert len(set(replicas)) == 2
    assert [replica_of(session) for session in sessions[:3]] == replicas[:3]


@pytest.mark.parametrize("headers", [{}, {"X-Session-Id": ""}])
def test_requests_without_a_session_reach_both_replicas(pair, headers):
    assert len(answering(pair, [headers] * 12)) == 2


@pytest.mark.parametrize("values", [["a" * 1024], ["会话 é"], ["one", "two"], ['%[a] "\\r']])
def test_an_odd_session_stays_with_one_replica_too(pair, values):
    headers = [("X-Session-Id", value.encode()) for value in values]
    assert len(answering(pair, [headers] * 6)) == 1


@pytest.mark.parametrize("value", [b"\xff\xfe", b"a" * 1025, b"a" * 20_000], ids=len)
def test_a_header_that_cannot_be_a_session_is_refused(pair, value):
    assert post(pair, {"X-Session-Id": value}).status_code == 400


def test_a_session_with_an_analyzers_name_disturbs_no_analysis(pair):
    """A replica's own calls name their analyzer in Serve's session id."""
    names = [sample.labels["analyzer"] for sample in pair.samples("headwatch_analyzer_sequences")]
    assert len(names) == 2
    for name in names:
        assert len(answering(pair, [{"X-Session-Id": name}] * 6)) == 1


def test_a_clients_limits_hold_for_both_replicas_together(pair):
    def use(text):
        applied = pair.log.read_text().count("is in force")
        policy.write_text(text)
        wait_until(lambda: pair.log.read_text().count("is in force") >= applied + 2)

    def ask(key, session):
        body = {"prompt": prompt(5), "max_tokens": 1}
        headers = {"X-Api-Key": key, "X-Session-Id": session}
        return pair.http.post("/v1/completions", json=body, headers=headers).status_code

    def replica_of(session):
        return answering(pair, [{"X-Session-Id": session}])

    first, here = "0", replica_of("0")
    second = next(session for session in map(str, range(1, 99)) if replica_of(session) != here)
    before = (policy := pair.log.parent / "policy.yaml").read_text()
    limits = {"few": "max_sequences: 1", "slow": "tokens_per_minute: 1"}
    clients = [
        f"{{name: {key}, key_sha256: {sha256(key.encode()).hexdigest()}, {limit}}}"
        for key, limit in limits.items()
    ]
    use(f"{before}\nclients: [{', '.join(clients)}]")
    try:
        assert pair.samples("headwatch_signal_injection_score_count")
        # Each replica has a policy actor, which hides its scores once a client's are among them.
        assert [ask("slow", first), ask("few", second)] == [200, 200]
        wait_until(lambda: not pair.samples("headwatch_signal_injection_score_count"))
        body = {"prompt": prompt(5), "max_tokens": 3000, "ignore_eos": True, "stream": True}
        headers = {"X-Api-Key": "few", "X-Session-Id": first}
        with pair.http.stream("POST", "/v1/completions", json=body, headers=headers) as stream:
            assert stream.status_code == 200
            assert [ask("few", second), ask("slow", second), ask("", second)] == [429, 429, 401]
        wait_until(lambda: ask("few", second) == 200)
    finally:
        use(f"{before}\nclients: anyone")
