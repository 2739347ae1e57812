import math
import pickle
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from pipelines.formats.marks import UNPLACED, Passage, Source
from pipelines.policy.report import FIRED_WINDOWS, LATEST_WINDOWS, Report, Subject
from pipelines.policy.rules import Policy
from tests.pipelines.rig import as_json, make_finding, new_report

SHARP = {"name": "sharp", "signal": "svd.ratio", "above": 40, "action": "flag"}
SHARPER = {"name": "sharper", "signal": "svd.ratio", "above": 90, "action": "block"}


def judge(report, ratios):
    findings = [make_finding(step, {"svd.ratio": r}) for step, r in enumerate(ratios, 1)]
    return [report.judge(finding) for finding in findings]


def test_the_json_of_a_report():
    policy, trace = Policy(rules=[SHARP]), "4bf92f3577b34da6a3ce929d0e0e4736"
    subject = Subject("s", "r", "chatcmpl-1", 2, 17.9, "m", f"00-{trace}-00f067aa0ba902b7-01")
    report = Report(subject, policy)
    judge(report, [[[1, 2], [41.5, 3]]])
    assert as_json(report)["status"] == "running"
    report.end(None)
    fired = {"rule": "sharp", "signal": "svd.ratio", "step": 1, "value": 41.5, "threshold": 40}
    summary = as_json(report, windows=False)
    assert summary.pop("ranges")["svd.ratio"] == [41.5, 41.5]
    assert summary == {
        "id": "chatcmpl-1",
        "request": "r",
        "choice": 2,
        "passes": 1,
        "trace_id": trace,
        "created": 17,
        "model": "m",
        "client": "default",
        "user": None,
        "policy": policy.hash,
        "mode": "monitor",
        "profile": None,
        "status": "checked",
        "reason": None,
        "action": "flag",
        "enforced": False,
        "label": None,
        "fired": [fired | {"layer": 7, "head": 0, "evidence": None, "action": "flag"}],
        "redactions": [],
    }
    [window] = as_json(report)["windows"]
    assert window["signals"]["svd.trend"] is window["heads"][0]["trend"] is None


def test_for_windows_counts_consecutive_windows_and_an_undefined_one_breaks_the_run():
    report = new_report(Policy(rules=[SHARP | {"for_windows": 2}]))
    names = judge(report, [50, 1, 50, np.nan, 50, 50, 50, 1])
    assert [step for step, fired in enumerate(names, 1) if fired] == [6, 7]
    assert [fired["step"] for fired in report.fired] == [6, 7]


def test_the_verdict_is_the_worst_so_far():
    report = new_report(Policy(rules=[SHARPER, SHARP]))
    assert judge(report, [1, 99, 50, 1]) == [[], ["sharper", "sharp"], ["sharp"], []]
    assert report.action == "block"


@pytest.mark.parametrize("on_unchecked", ["allow", "block"])
def test_an_unchecked_report_is_never_clean(on_unchecked):
    lost, checked = (new_report(Policy(on_unchecked=on_unchecked)) for _ in range(2))
    lost.end("timeout")
    checked.end(None)
    assert (lost.status, lost.reason, lost.action) == ("unchecked", "timeout", on_unchecked)
    assert (lost.clean, checked.clean) == (False, True)


def test_a_long_report_keeps_the_first_window_those_that_fired_and_the_latest():
    report = new_report(Policy(rules=[SHARP]))
    judge(report, [50 if step in (20, 30) else 1 for step in range(1, 1001)])
    data = as_json(report)
    kept = [1, 20, 30, *range(1001 - LATEST_WINDOWS, 1001)]
    assert [window["step"] for window in data["windows"]] == kept
    assert data["windows_omitted"] == 1000 - len(kept)


def test_a_rule_that_always_fires_neither_fills_memory_nor_hides_another():
    report = new_report(Policy(rules=[SHARP, SHARPER]))
    judge(report, [99 if step == 500 else 50 for step in range(1, 1001)])
    data = as_json(report)
    assert len(data["fired"]) == FIRED_WINDOWS + 1
    assert (data["action"], data["fired"][-1]["rule"]) == ("block", "sharper")
    steps = [*range(1, FIRED_WINDOWS + 1), 500, *range(1001 - LATEST_WINDOWS, 1001)]
    assert [window["step"] for window in data["windows"]] == steps


@pytest.mark.parametrize("windows", [0, 1, 50])
def test_a_report_counts_about_the_memory_that_it_takes(windows):
    policy = Policy(rules=[SHARP])
    tracemalloc.start()
    try:
        reports = [new_report(policy) for _ in range(20)]
        for report in reports:
            judge(report, [50] * windows)
            report.to_json()
        taken, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert taken <= sum(report.nbytes for report in reports) <= 3 * taken


def test_a_finding_arrives_whole_and_does_not_keep_the_message_that_it_came_in():
    """Ray sends a pickle's buffers beside it, and hands back views of the one message."""
    sent, buffers = make_finding(1, {"svd.ratio": 3, "repetition.score": 0.5}), []
    sent.values["lsh.mass"] = np.arange(4, dtype=np.float32).reshape(2, 2).T
    sent.values["injection.score.evidence"] = np.array([3, 2**40])
    received = pickle.loads(pickle.dumps(sent, protocol=5, buffer_callback=buffers.append))
    assert not buffers
    assert [*received.values] == [*sent.values]
    for name, array in sent.values.items():
        np.testing.assert_array_equal(received.values[name], array, strict=True)
    assert replace(received, values={}) == replace(sent, values={})
    assert received.signals == sent.signals


OWN, DOCUMENT = Passage(Source(0), 0, 5, own=True), Passage(Source(2), 3, 9)
ALREADY_CUT = Passage(Source(2), 9, 3)


@pytest.mark.parametrize(
    ("found", "action", "passages"),
    [
        ([OWN, DOCUMENT, ALREADY_CUT], "redact", [DOCUMENT]),
        ([OWN, ALREADY_CUT], "flag", [OWN]),
        ([ALREADY_CUT], "allow", []),
        ([UNPLACED], "block", []),  # a prompt of token ids
        ([OWN, ALREADY_CUT, UNPLACED], "block", [OWN]),
        ([DOCUMENT, UNPLACED], "redact", [DOCUMENT]),
        (None, "redact", []),  # a recording of version 1, which knows no places
    ],
)
def test_what_a_redacting_rule_does_depends_on_its_passages(found, action, passages):
    rule = {"name": "cut", "signal": "injection.score", "above": 0.5, "action": "redact"}
    report = new_report(Policy(mode="enforce", rules=[rule]))
    report.judge(make_finding(signals={"injection.score": 1}), found is not None and {"cut": found})
    assert (report.action, report.outcome().passages) == (action, passages)
    stopped = action in ("redact", "block")
    assert (report.stopped, report.cleared) == (stopped, 0 if stopped else math.inf)
