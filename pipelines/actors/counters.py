"""A policy actor's metrics of verdicts and signals."""

from typing import get_args

from prometheus_client import Counter, Histogram

from analyzers.catalog import SIGNALS, installed_signals
from analyzers.signal import SHARES
from pipelines.formats.finding import Finding
from pipelines.policy.report import ACTIONS, DEFAULT_CLIENT, Reason, Report
from pipelines.policy.rules import Policy


class Counters:
    def __init__(self) -> None:
        self.has_clients = False  # whether any has called. An edit of the policy can add the first
        self.counted: set[tuple[str, str]] = set()  # each client and policy whose series exist
        verdict = ["client", "status", "action"]
        self.sequences = Counter("headwatch_sequences", "Sequences ended", verdict)
        self.unchecked = Counter("headwatch_unchecked", "Unchecked sequences", ["client", "reason"])
        self.fired = Counter(
            "headwatch_rule_fired", "Windows that fired a rule", ["client", "rule"]
        )
        self.extra_passes = Counter("headwatch_extra_passes", "Sequences begun again, after a cut")
        self.histograms: dict[str, Histogram] = {}
        # These need a token to be scraped, since on a quiet server a histogram gives away each
        # request's value. Users' own signals, and any that a rule reads, are added to them.
        self.scores = {_histogram(name) for name in SIGNALS if name.endswith(".score")}
        for name in installed_signals():
            self._histogram_of(name)

    def add_series(self, client: str, policy: Policy) -> None:
        """A series that first appeared at 1 would hide that rise from Prometheus's rate()."""
        if (client, policy.hash) in self.counted:
            return
        self.counted.add((client, policy.hash))
        self.has_clients |= client != DEFAULT_CLIENT
        for action in ACTIONS:
            self.sequences.labels(client, "checked", action)
            self.sequences.labels(client, "unchecked", action)
        for reason in get_args(Reason):
            self.unchecked.labels(client, reason)
        for rule in policy.rules:
            self.fired.labels(client, rule.name)
            self.scores.add(_histogram(rule.signal))

    def count_window(self, client: str, finding: Finding, fired: list[str]) -> None:
        for rule in fired:
            self.fired.labels(client, rule).inc()
        for name, value in finding.signals.items():
            if value is not None:
                self._histogram_of(name).observe(value)

    def count_end(self, report: Report) -> None:
        if report.superseded:
            return self.extra_passes.inc()
        self.sequences.labels(report.subject.client, report.status, report.action).inc()
        if report.reason:
            self.unchecked.labels(report.subject.client, report.reason).inc()

    def _histogram_of(self, signal: str) -> Histogram:
        """A probe's is made when its first value comes."""
        if (name := _histogram(signal)) not in self.histograms:
            known = installed_signals().get(signal)
            if signal not in SIGNALS:
                self.scores.add(name)
            buckets = known.buckets if known else SHARES
            self.histograms[name] = Histogram(name, f"{signal} by window", buckets=buckets)
        return self.histograms[name]


def _histogram(signal: str) -> str:
    """Prometheus itself adds those endings, so such a name could be another signal's series."""
    name = f"headwatch_signal_{signal.replace('.', '_').replace('-', '_')}"
    return f"{name}_value" if name.endswith(("_count", "_sum", "_bucket", "_created")) else name
