"""Each alert fires on its trouble, and none on healthy traffic, by `promtool test rules`."""

import json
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
STORE_UP = 'headwatch_store_up{policy_actor="1"}'
DROPPED = 'headwatch_store_dropped_total{policy_actor="1"}'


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
    'headwatch_store_up{policy_actor="0"}': f"1x{MINUTES}",
    STORE_UP: f"1x{MINUTES - 5} 0x4",
    'headwatch_store_dropped_total{policy_actor="0"}': f"9x{MINUTES - 5} 0x4",  # it was replaced
    DROPPED: f"0x{MINUTES - 20} 1x19",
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
    ("HeadwatchStoreDown", {STORE_UP: f"1x{MINUTES - 7} 0x6"}),
    ("HeadwatchReportsDropped", {DROPPED: f"0x{MINUTES - 1} 1"}),
    ("HeadwatchDown", {"headwatch_live_sequences": f"0x{MINUTES - 20}"}),
]


OF_POLICY_ACTORS = re.compile(
    "headwatch_(sequences|unchecked|rule_fired|extra_passes|verdict_lag|signal|store)_"
)
# What one actor would show in place of several. Counters add up.
GAUGES = {
    "headwatch_store_up": min,
    "headwatch_store_bytes": max,
    "headwatch_store_queue_bytes": max,
}


def promtool(folder, test, *rule_files):
    tests = {"rule_files": list(rule_files), "tests": [{"interval": "1m", **test}]}
    (folder / "test.yaml").write_text(yaml.dump(tests))
    command = [tool("promtool"), "test", "rules", "test.yaml"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(("firing", "changes"), TROUBLES)
def test_only_the_alert_of_the_trouble_fires(tmp_path, firing, changes):
    def expected(name):
        alert = {"exp_labels": RULES[name]["labels"], "exp_annotations": RULES[name]["annotations"]}
        alerts = [alert] if name == firing else []
        return {"alertname": name, "eval_time": f"{MINUTES}m", "exp_alerts": alerts}

    series = [{"series": name, "values": values} for name, values in (HEALTHY | changes).items()]
    (tmp_path / "rules.yaml").write_text(yaml.dump(SPEC))
    test = {"input_series": series, "alert_rule_test": [*map(expected, RULES)]}
    promtool(tmp_path, test, "rules.yaml")


def test_every_query_gives_for_two_policy_actors_and_clients_what_it_gives_for_one(tmp_path):
    page = json.loads((K8S / "metrics" / "dashboard.json").read_text())
    queries = [target["expr"] for panel in page["panels"] for target in panel["targets"]]
    queries += [
        re.split(r" (?:>|==) ", rule["expr"])[0] for rule in RULES.values()
    ]  # no thresholds
    queries = [text for text in queries if OF_POLICY_ACTORS.search(text)]
    metrics = sorted({name for text in queries for name in re.findall(r"headwatch_\w+", text)})
    series = []
    for number, name in enumerate(metrics):
        kinds = ['status="checked", action="block"', 'status="checked", action="redact"']
        kinds = ['le="1"', 'le="+Inf"'] if name.endswith("_bucket") else kinds
        for kind, rises in zip(kinds, [(1, 3 + number), (2, 64 + number)], strict=True):
            labels = f'namespace="n", {kind}'
            found = {f"{name}{{{labels}}}": GAUGES.get(name, sum)(rises)}
            for i, rise in enumerate(rises):
                found[f'{name}_two{{{labels}, policy_actor="{i}", client="{i}"}}'] = rise
            for selector, rise in found.items():  # each metric changes its pace, for a drift
                values = rising(rise, rise * (1 + number))
                series.append({"series": selector, "values": values})
    tests = []
    for text in queries:
        one = text.replace("$__rate_interval", "5m").replace("$namespace", "n")
        two = re.sub(r"headwatch_\w+", r"\g<0>_two", one)
        same = f"count(abs(({one}) - ({two})) <= 1e-9 * abs({one})) == bool count({two})"
        tests.append({"expr": same, "eval_time": f"{MINUTES}m", "exp_samples": [{"value": 1}]})
    assert len(tests) > 20
    promtool(tmp_path, {"input_series": series, "promql_expr_test": tests})


def test_each_alert_has_a_trouble_here_and_a_runbook():
    assert {name for name, _ in TROUBLES if name} == set(RULES)
    runbooks = re.findall(r"^## (\w+)$", (ROOT / "docs" / "alerts.md").read_text(), re.MULTILINE)
    links = [rule["annotations"]["runbook"] for rule in RULES.values()]
    assert links == [f"docs/alerts.md#{name.lower()}" for name in runbooks]
