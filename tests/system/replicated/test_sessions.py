"""Which of two replicas answers a request, with an `X-Session-Id` header and without one."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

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
