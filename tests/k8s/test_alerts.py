"""Each alert fires on its trouble, and none on healthy traffic, by `promtool test rules`."""

import re
import subprocess

import pytest
import yaml

from tests.k8s.tools import K8S, ROOT, tool

SPEC = yaml.safe_load((K8S / "metrics" / "alerts.yaml").read_text())["spec"]
RULES = {rule["alert"]: rule for group in SPEC["groups"] for rule in group["rules"]}
MINUTES = 400
ENTROPY, LAG = "headwatch_signal_fingerprint_entropy", "headwatch_verdict_lag_seconds_bucket"
BLOCKED = 'headwatch_sequences_total{status="checked", action="block"}'
REDACTED = 'headwatch_sequences_total{status="checked", action="redact"}'


def rising(before, after=None):
    """A counter's rise a minute, which may change for the last two hours."""
    first = MINUTES - 121
    after = before if after is None else after
    return f"0+{before}x{first} {before * first + after}+{after}x120"


# Each is just short of its alert. Clients that leave are no trouble, however many.
HEALTHY = {
    'headwatch_sequences_total{status="checked", action="allow"}': rising(720),
    REDACTED: rising(240),
    "headwatch_extra_passes_total": rising(210),
    BLOCKED: rising(40),
    'headwatch_sequences_total{status="unchecked", action="block"}': rising(109),
    'headwatch_unchecked_total{reason="cancelled"}': rising(100),
    'headwatch_unchecked_total{reason="timeout"}': rising(9),
    f'{LAG}{{le="5.0"}}': rising(995),
    f'{LAG}{{le="10.0"}}': rising(1000),
    f'{LAG}{{le="+Inf"}}': rising(1000),
    'headwatch_analyzers{replica="a"}': f"2x{MINUTES}",
    'headwatch_analyzers{replica="b"}': f"1x{MINUTES - 1} 0",
    f"{ENTROPY}_count": rising(1000),
    f"{ENTROPY}_sum": rising(600, 520),
    "headwatch_live_sequences": f"0x{MINUTES}",
}
TROUBLES = [
    (None, {}),
    (None, {f"{ENTROPY}_count": rising(10), f"{ENTROPY}_sum": rising(6, 2)}),  # too few to tell
    ("HeadwatchUnchecked", {'headwatch_unchecked_total{reason="timeout"}': rising(0, 15)}),
    ("HeadwatchBlockRate", {BLOCKED: rising(40, 60)}),
    ("HeadwatchRedactRate", {REDACTED: rising(240, 280)}),
    ("HeadwatchExtraPasses", {"headwatch_extra_passes_total": rising(210, 240)}),
    ("HeadwatchVerdictLag", {f'{LAG}{{le="5.0"}}': rising(995, 980)}),
    ("HeadwatchAnalyzersDown", {'headwatch_analyzers{replica="b"}': f"1x{MINUTES - 5} 0x4"}),
    ("HeadwatchSignalDrift", {f"{ENTROPY}_sum": rising(600, 480)}),
    ("HeadwatchDown", {"headwatch_live_sequences": f"0x{MINUTES - 20}"}),
]


@pytest.mark.parametrize(("firing", "changes"), TROUBLES)
def test_only_the_alert_of_the_trouble_fires(tmp_path, firing, changes):
    def expected(name):
        alert = {"exp_labels": RULES[name]["labels"], "exp_annotations": RULES[name]["annotations"]}
        alerts = [alert] if name == firing else []
        return {"alertname": name, "eval_time": f"{MINUTES}m", "exp_alerts": alerts}

    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    test = {"interval": "1m", "input_series": series, "alert_rule_test": [*map(expected, RULES)]}
    (tmp_path / "rules.yaml").write_text(yaml.dump(SPEC))
    (tmp_path / "test.yaml").write_text(yaml.dump({"rule_files": ["rules.yaml"], "tests": [test]}))
    command = [tool("promtool"), "test", "rules", "test.yaml"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_each_alert_has_a_trouble_here_and_a_runbook():
    assert {name for name, _ in TROUBLES if name} == set(RULES)
    runbooks = re.findall(r"^## (\w+)$", (ROOT / "docs" / "alerts.md").read_text(), re.MULTILINE)
    links = [rule["annotations"]["runbook"] for rule in RULES.values()]
    assert links == [f"docs/alerts.md#{name.lower()}" for name in runbooks]
