"""What is written is found again, on both databases."""

import time
from collections import Counter
from random import Random

import orjson
import pytest

from pipelines.policy.memory import ReportMemory
from pipelines.policy.query import Period, Query, SignalQuery
from pipelines.policy.rules import Policy
from pipelines.store import figures, reading
from pipelines.store.writing import set_label
from tests.support.stored import RULE, SIGNAL, made_up, opened, put

TWO_RULES = Policy(rules=[RULE, RULE | {"name": "sure", "above": 0.997, "action": "block"}])


def varied(count, now):
    random = Random(0)
    for n in range(count):
        about = {"request": f"r{n}", "id": f"id{n % 40}", "client": random.choice("abc")}
        about |= {"user": random.choice([None, "u", "v"]), "created": now - random.randrange(60)}
        about |= {"traceparent": f"00-{n % 30:032x}-{'1' * 16}-01"}
        for choice in range(random.choice([1, 1, 3])):
            score, reason = (
                random.choice([0.1, 0.1, 0.995, 0.999]),
                random.choice([None, "timeout"]),
            )
            report = made_up(score, TWO_RULES, reason, choice=choice, **about)
            report.label = random.choice([None, None, 0, 1])
            yield report


def pages(read, **filters):
    found, cursor = [], None
    while len(page := read(Query(limit=7, cursor=cursor, **filters))) > 7:
        found, cursor = found + page[:7], str(page[6].position)
    return [orjson.loads(each.json) for each in found + page]


def whole(database, report):
    found = reading.find(database, report.subject.id, None)
    return [orjson.loads(each.json) for each in found]


def as_json(report, windows=True):
    return orjson.loads(orjson.dumps(report.to_json(windows)))


def test_the_pages_of_any_filters_are_what_memory_would_list(url):
    now, random, memory = int(time.time()), Random(1), ReportMemory(2**30)
    put(database := opened(url), reports := [*varied(150, now)])
    for report in reports:
        memory.put(report)
    choices = {"action": ["allow", "flag", "block"], "status": ["checked", "unchecked"]}
    choices |= {"rule": ["injection", "sure"], "client": "abc", "user": "uv", "request": ["r7"]}
    choices |= {"id": ["id3"], "trace_id": [f"{5:032x}"], "label": ["0", "1", "none"]}
    choices |= {"since": [now - 40], "until": [now - 20]}
    used = Counter()
    for names in [
        [],
        *([name] for name in choices),
        *(random.sample([*choices], 3) for _ in range(80)),
    ]:
        filters = {name: random.choice(choices[name]) for name in names}
        expected = [as_json(each, False) for each in memory.matching(Query(limit=9999, **filters))]
        assert pages(lambda query: reading.page(database, query), **filters) == expected, filters
        used.update(names * (0 < len(expected) < len(reports)))
    assert used.keys() == choices.keys()


def test_a_report_keeps_its_windows_unless_it_is_clean(url):
    clean, flagged = (made_up(score, steps=(1, 9, 17)) for score in (0.25, 0.995))
    put(database := opened(url), [clean, flagged])
    assert whole(database, flagged) == [as_json(flagged)]
    assert len(as_json(flagged)["windows"]) == 3
    assert whole(database, clean) == [as_json(clean) | {"windows": [], "windows_omitted": 3}]
    assert as_json(clean)["ranges"][SIGNAL] == [0.25, 0.25]


def test_a_batch_that_is_written_again_changes_nothing(url):
    reports = [made_up(0.995), made_up()]
    put(database := opened(url), [*reports, reports[0]])
    assert set_label(database, reports[0].subject.request, 0, 0)
    put(database, reports)
    assert [each.label for each in reading.page(database, Query())] == [None, 0]
    assert sum(each["count"] for each in figures.overview(database, Period())["times"]) == 2


def test_a_label_belongs_to_one_choice_and_can_be_taken_back(url):
    put(database := opened(url), [made_up(request="r", choice=choice) for choice in (0, 1)])
    assert [set_label(database, "r", choice, 1) for choice in (1, 2)] == [True, False]
    assert [each.label for each in reading.page(database, Query())] == [1, None]
    set_label(database, "r", 1, None)
    assert len(reading.page(database, Query(label="none"))) == 2


@pytest.mark.parametrize("text", ["a\0b", "'; DROP TABLE x; -- %_", "é\u202e😀", "x" * 100_000])
def test_a_callers_text_stays_text(url, text):
    put(database := opened(url), [report := made_up(id=text, user=text), made_up(user="other")])
    assert [each["user"] for each in whole(database, report)] == [text]
    assert len(reading.page(database, Query(user=text))) == 1
    assert not reading.page(database, Query(client=text[:50], trace_id=text, request=text))


@pytest.mark.parametrize("private", [True, False])
def test_a_store_that_nobody_asked_for_has_no_text_and_no_user(tmp_path, private):
    report = made_up(0.995, user="ada@example.com")
    report.keep_text(1, ["a", "secret"])
    put(database := opened(f"sqlite:///{tmp_path}/r.sqlite", private=private), [report])
    (found,) = whole(database, report)
    assert ("tokens" in found, found["user"] == "ada@example.com") == (not private, not private)
    for user in ("ada@example.com", found["user"]):
        assert len(reading.page(database, Query(user=user))) == 1
    files = [*tmp_path.iterdir()]
    assert any(b"ada@" in path.read_bytes() for path in files) != private
    assert {path.stat().st_mode & 0o777 for path in files} == {0o600}


@pytest.mark.parametrize("seconds", [3600, 86_400, 20 * 86_400])
def test_the_overview_counts_each_report_once(url, seconds):
    now, random = time.time(), Random(0)
    kinds = [(0.1, None), (0.995, None), (0.999, None), (0.1, "timeout"), (0.1, "cancelled")]
    reports = [
        made_up(score, TWO_RULES, reason, created=now - random.random() * seconds, client=client)
        for score, reason in kinds * 10
        for client in "aab"
    ]
    put(database := opened(url), reports)
    overview = figures.overview(database, Period(since=now - seconds, client="a"))
    by_status = Counter()
    for row in overview["times"]:
        by_status[row["status"]] += row["count"]
        assert overview["since"] <= row["time"] < overview["until"]
    assert by_status == {"checked": 60, "unchecked": 20, "cancelled": 20}
    assert overview["rules"] == [{"rule": "injection", "count": 40}, {"rule": "sure", "count": 20}]
    assert (overview["until"] - overview["since"]) / overview["step"] <= figures.MAX_BUCKETS + 1
    for empty in (Period(since=now + 3600), Period(since=now - 60, until=now - 61)):
        assert figures.overview(database, empty)["clients"] == []


def test_the_sample_of_scores_is_even_and_has_only_those_of_the_same_weights(url, monkeypatch):
    monkeypatch.setattr(figures, "SAMPLE", 200)
    own, other = (((SIGNAL, name),) for name in ("ours", "theirs"))
    reports = [made_up(n % 4 / 4, choice=n % 4, detectors=own) for n in range(760)]
    put(database := opened(url), reports + [made_up(0.9, detectors=other) for _ in range(40)])
    set_label(database, reports[3].subject.request, 3, 1)
    scores = figures.scores(database, SignalQuery(signal=SIGNAL), "ours")
    drawn = Counter(each["highest"] for each in scores["sample"])
    assert (scores["stride"], drawn.keys()) == (4, {0, 0.25, 0.5, 0.75})
    assert all(30 < count < 65 for count in drawn.values()), drawn
    assert [(each["highest"], each["label"]) for each in scores["labelled"]] == [(0.75, 1)]
