"""Two servers, one of them with two policy actors, keep their reports in one PostgreSQL."""

from collections import Counter

import pytest

from pipelines.policy.query import Query
from pipelines.store import reading
from tests.support.harness import wait_until
from tests.support.load import load, prompt
from tests.support.stored import opened


def listed(server, **filters):
    response = server.http.get("/monitor/requests", params=filters)
    assert response.status_code == 200, response.text
    return response.json()


def test_any_replica_answers_for_either_actors_reports_and_their_counters_add_up(pair):
    def judged():
        counts = Counter()
        for sample in pair.samples("headwatch_sequences_total"):
            counts[sample.labels["policy_actor"]] += sample.value
        return counts

    before = judged()
    answers = [pair.complete(prompt(5), 2, {"X-Session-Id": str(n)}, user="two") for n in range(16)]
    more = judged() - before
    assert (more.keys(), more.total()) == ({"0", "1"}, 16)
    found, page = [], {"next": None}
    while not found or page["next"]:
        page = listed(pair, user="two", limit=3, **{"cursor": page["next"]} if found else {})
        found += page["reports"]
    assert [report["id"] for report in found] == [answer["id"] for answer in reversed(answers)]
    for answer in answers:
        assert pair.reports(answer["id"]) == [answer["choices"][0]["monitor"]]


def test_two_servers_share_reports_and_labels(pair, single):
    report = pair.complete(prompt(6), 2)["choices"][0]["monitor"]
    (seen,) = wait_until(lambda: listed(single, trace_id=report["trace_id"])["reports"])
    assert (seen["id"], seen["ranges"]) == (report["id"], report["ranges"])
    path = f"/monitor/reports/{report['request']}/0/label"
    for server, other, label in ((single, pair, 1), (pair, single, 0), (single, pair, None)):
        assert server.http.put(path, json={"label": label}).status_code == 200
        assert other.reports(report["id"])[0]["label"] == label
        assert listed(other, id=report["id"], label=str(label))["reports"]
    assert single.http.put(path.replace("/0/", "/1/"), json={"label": 0}).status_code == 404
    for body in ({}, {"label": 2}, {"label": True}, {"label": "0"}):
        assert single.http.put(path, json=body).status_code == 400


@pytest.mark.parametrize(
    ("filters", "named"),
    [
        ("clinet=a", "client"),
        ("since=yesterday", "ISO 8601"),
        ("cursor=1", "`next`"),
        ("label=2", "label"),
        ("user=a&user=b", "twice"),
    ],
)
def test_a_wrong_filter_is_refused_by_name(single, filters, named):
    response = single.http.get(f"/monitor/requests?{filters}")
    assert (response.status_code, named in response.text) == (400, True), response.text


def test_while_postgresql_is_stopped_all_is_checked_and_the_reports_wait(pair, postgres, store):
    with load(pair.url, [10, 20, 30, 40]) as answers:
        wait_until(lambda: answers)
        with postgres.stopped():
            wait_until(lambda: pair.metric("headwatch_store_up") == 0)
            before = len(answers)
            wait_until(lambda: len(answers) > before + 12)
            assert pair.metric("headwatch_store_queue_bytes") > 0
            assert listed(pair)["reports"]
            assert "store" in listed(pair)["incomplete"]
            assert pair.http.get("/monitor/requests/unknown").status_code == 503
    assert {answer.outcome for answer in answers} == {"checked"}
    wait_until(lambda: not pair.metric("headwatch_store_queue_bytes"))
    stored = {each.position.request for each in reading.page(opened(store), Query(limit=10_000))}
    assert stored >= {answer.report["request"] for answer in answers}
    assert (pair.metric("headwatch_store_up"), pair.metric("headwatch_store_dropped_total")) == (
        2,
        0,
    )
    assert postgres.PASSWORD not in pair.log.read_text() + pair.http.get("/monitor/policy").text
