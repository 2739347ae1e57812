"""Plug-ins that fail, hang or break the rules. tests/system/test_record.py installs a real one."""

import threading
from types import SimpleNamespace

import pytest
import torch

from analyzers import SIGNALS, Signal, plugins
from analyzers.plugins import Plugin, load_plugins
from pipelines.analysis.analysis import Analysis
from pipelines.formats.snapshot import encode
from pipelines.policy.rules import RECORDED, Policy
from tests.pipelines.planted import HEADS, LAYOUT, example
from tests.pipelines.rig import make_finding, new_report, segments_of

NAME = "team.length"
FLAG = {"name": "any", "signal": "svd.sigma1", "above": -1, "action": "flag"}


def run(measure, prompt_lengths):
    """The findings and the report of a sequence for each length, all in one snapshot."""
    analysis, rows = Analysis(2, "gram", torch.device("cpu"), 2**30), example(0).rows
    analysis.plugins = [Plugin("team", (Signal(NAME),), measure)]
    segments = [s for n in prompt_lengths for s in segments_of(str(n), rows[: n + 3], n, 2)]
    result = analysis.analyze(encode(LAYOUT.to_schema(), segments))
    assert not result.failures
    found = {}
    for length in prompt_lengths:
        findings = [each for each in result.findings if each.sequence == str(length)]
        report = new_report(Policy(rules=[FLAG]))
        for finding in findings:
            report.judge(finding)
        report.end(None)
        found[length] = [float(finding.values[NAME]) for finding in findings], report
    return found


def test_a_window_has_the_keys_and_queries_before_the_rotary_embedding():
    seen = []
    run(lambda window: seen.append((window, window.queries())) or {}, [20])
    plain = torch.randn(68, *HEADS.row_shape, generator=torch.Generator().manual_seed(0))
    queries, keys = HEADS.split(plain)
    assert [(window.step, window.prompt_length) for window, _ in seen] == [
        (n, 20) for n in (1, 2, 4)
    ]
    for window, sampled in seen:
        torch.testing.assert_close(sampled, queries[window.positions])
        torch.testing.assert_close(window.keys(range(3, 17)), keys[3:17])
        torch.testing.assert_close(window.keys(range(-22, 10)), keys[:10])
        assert len(window.keys(range(20, 99))) == window.step - 1
        torch.testing.assert_close(window.keys(), keys[: 19 + window.step])


@pytest.mark.parametrize("fault", ["raises", "exits", "hangs", "NaN", "text", "unknown", "no dict"])
def test_a_fault_spoils_only_its_own_sequence_which_other_rules_still_judge(fault, monkeypatch):
    monkeypatch.setattr(plugins, "DEADLINE_SECONDS", 0.5)
    release, calls = threading.Event(), []

    def measure(window):
        window.token_ids[:] = 0
        if window.prompt_length != 11 or window.step == 1:
            return {NAME: window.token_ids[-1]}
        calls.append(window.step)
        if fault in ("raises", "exits"):
            raise KeyError if fault == "raises" else SystemExit
        if fault == "hangs":
            release.wait()
        wrong = {"NaN": {NAME: float("nan")}, "text": {NAME: "x"}, "unknown": {"svd.ratio": 1}}
        return wrong.get(fault)

    found = run(measure, [10, 11, 12])
    release.set()
    assert calls == [2]
    for length, (values, report) in found.items():
        expected = [10, torch.nan, torch.nan] if length == 11 else [length + n for n in (-1, 0, 2)]
        assert values == pytest.approx(expected, nan_ok=True)
        assert report.reason == ("plugin_failed" if length == 11 else None)
        assert [fired["step"] for fired in report.fired] == [1, 2, 4]


def test_a_rule_whose_plug_in_is_not_here_passes_nothing_as_clean():
    rule = FLAG | {"signal": "absent.signal"}
    with pytest.raises(ValueError, match="unknown signal"):
        Policy(rules=[rule])
    recorded = Policy.model_validate({"rules": [rule]}, context=RECORDED)
    with pytest.raises(ValueError, match=r"no plug-in gives absent\.signal"):
        recorded.prepare((), (), None)
    (report := new_report(recorded)).judge(make_finding())
    report.end(None)
    assert report.reason == "plugin_failed"


def test_calls_that_never_return_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(plugins, "DEADLINE_SECONDS", 0.05)
    release, history = threading.Event(), next(example(0).replay())[0]
    plugin = Plugin("team", (), lambda _: release.wait() and {})
    for _ in range(3):
        assert plugin.measure_all([history] * plugins.MAX_OVERDUE) == [None] * plugins.MAX_OVERDUE
    assert len(plugin.overdue) == plugins.MAX_OVERDUE
    release.set()
    for thread in plugin.overdue:
        thread.join()
    monkeypatch.undo()
    assert plugin.measure_all([history]) == [{}]


@pytest.mark.parametrize(
    ("signal", "cause"),
    [
        (Signal("svd.ratio"), "already a signal"),
        (Signal(NAME), "already a signal"),
        (Signal("probe.x"), "begins with `probe.`"),
        (Signal("Team x"), "no name like"),
        (Signal("a.b", over_heads="mean"), "one value a window"),
        (Signal("a.b", buckets=(2, 1)), "rising order"),
        (None, "AttributeError"),
    ],
)
def test_a_plug_in_that_breaks_the_rules_is_left_out_alone(signal, cause, monkeypatch, caplog):
    def entry(name, signal):
        module = SimpleNamespace(SIGNALS=[signal], measure=dict)
        return SimpleNamespace(name=name, load=lambda: module)

    entries = [entry("b", signal), entry("a", Signal(NAME))]
    monkeypatch.setattr(plugins, "entry_points", lambda group: entries)
    monkeypatch.setattr(plugins.logger, "propagate", True)
    assert [plugin.name for plugin in load_plugins(SIGNALS)] == ["a"]
    assert "b is left out" in caplog.text
    assert cause in caplog.text
