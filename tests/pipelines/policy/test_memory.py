from random import Random

from pipelines.policy.memory import ReportMemory
from pipelines.policy.query import Query
from tests.pipelines.rig import make_finding, new_report

SIZE = new_report().nbytes


def add(store, sequence, state="clean", **subject):
    report = new_report(sequence=sequence, **subject)
    store.put(report)
    if state != "running":
        report.action = "flag" if state == "flagged" else "allow"
        report.end("timeout" if state == "unchecked" else None)
        store.put(report)
    return report


def test_clean_reports_go_first_then_other_ended_ones_then_running_ones():
    store = ReportMemory(5 * SIZE)
    for name in ["running", "flagged", "clean", "unchecked"]:
        add(store, name, name)
    add(store, "newer clean")
    dropped = []
    for n in range(5):
        before = set(store.by_sequence)
        add(store, str(n), "running")
        dropped += before - set(store.by_sequence)
    assert dropped == ["clean", "newer clean", "flagged", "unchecked", "running"]


def test_the_bound_holds_while_reports_grow_and_end():
    store, random = ReportMemory(40 * SIZE), Random(0)
    running = [new_report(sequence=str(n), id=f"id-{n % 7}") for n in range(100)]
    while running:
        report = random.choice(running[:8])
        report.judge(make_finding(report.windows + 1))
        if random.random() < 0.3:
            report.end(random.choice([None, "timeout"]))
            running.remove(report)
        store.put(report)
        assert store.nbytes == sum(kept.nbytes for kept in store.by_sequence.values())
        assert store.nbytes <= store.max_bytes
    assert 0 < len(store.by_sequence) < 40


def test_a_report_larger_than_the_store_does_not_empty_it():
    store = ReportMemory(5 * SIZE)
    flagged = add(store, "flagged", "flagged")
    add(store, "huge", "running", id="x" * 5 * SIZE)
    assert store.matching(Query()) == [flagged]
    assert store.nbytes == SIZE


def test_a_repeated_id_overwrites_nothing_and_the_newest_request_answers():
    store = ReportMemory(10 * SIZE)
    second = add(store, "new-1", request="new", choice=1, created=2)
    old = add(store, "old-0", "flagged", request="old", created=1)
    first = add(store, "new-0", request="new", choice=0, created=2)
    assert store.find("cmpl-1") == [first, second]
    assert store.matching(Query()) == [second, first, old]
    same_instant = add(store, "newer", created=2)
    assert store.find("cmpl-1") == [same_instant]


def test_an_expired_id_is_unknown():
    store = ReportMemory(SIZE)
    add(store, "a", id="cmpl-a")
    kept = add(store, "b", id="cmpl-b")
    assert (store.find("cmpl-a"), store.find("cmpl-b"), store.find("never")) == ([], [kept], [])
