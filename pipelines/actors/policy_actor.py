"""The policy actor: judges findings, keeps the reports, and serves the metrics."""

import asyncio
import sys
import time
from collections.abc import Iterable
from itertools import islice
from typing import get_args
from weakref import WeakValueDictionary

import orjson
from prometheus_client import Counter, Gauge, Histogram

from analyzers.catalog import SIGNALS, installed_signals
from analyzers.signal import SHARES
from pipelines.actors import metrics, tracing
from pipelines.actors.leases import Leases
from pipelines.actors.memory_kills import watch_memory_kills
from pipelines.actors.watchdog import die_if_stalled
from pipelines.log import logger
from pipelines.messages import FAILED, Ended, Measured, Update, Verdict
from pipelines.policy.ledger import Ledger, Usage
from pipelines.policy.memory import ReportMemory
from pipelines.policy.report import ACTIONS, DEFAULT_CLIENT, Action, Reason, Report, Status
from pipelines.policy.rules import Policy


class PolicyActor:
    def __init__(
        self,
        policies: dict[str, Policy],
        max_bytes: int,
        endpoint: metrics.Endpoint,
        peers: tuple[str, ...] = ("Replica", "Analyzer"),
    ) -> None:
        """`policies` are by client. It serves the metrics of the deployments `peers` too."""
        # Each update brings a copy of its policy. Reports share one copy of each, from here.
        self.policies: WeakValueDictionary[tuple, Policy] = WeakValueDictionary()
        self.store = ReportMemory(max_bytes)
        self.leases = Leases(self._abandon)
        self.tracing = tracing.Tracing()
        self.ledger = Ledger()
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
        stored = Gauge("headwatch_report_store_bytes", "Memory that the kept reports take")
        stored.set_function(lambda: self.store.nbytes)
        for client, policy in policies.items():  # only a replica's copies have the thresholds
            self._add_series(client, policy)
        metrics.serve_metrics(endpoint, peers, self.scores, lambda: self.has_clients)
        watch_memory_kills()  # on a cluster, no `headwatch` command may be running to do it
        self.stall_guard = asyncio.create_task(die_if_stalled())

    def _histogram_of(self, signal: str) -> Histogram:
        """A probe's is made when its first value comes."""
        if (name := _histogram(signal)) not in self.histograms:
            known = installed_signals().get(signal)
            if signal not in SIGNALS:
                self.scores.add(name)
            buckets = known.buckets if known else SHARES
            self.histograms[name] = Histogram(name, f"{signal} by window", buckets=buckets)
        return self.histograms[name]

    def _add_series(self, client: str, policy: Policy) -> None:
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

    def _intern(self, policy: Policy) -> Policy:
        """The key has the thresholds too, since they depend on the profile and the hash doesn't."""
        key = policy.hash, *((rule.threshold, rule.step_one) for rule in policy.rules)
        return self.policies.setdefault(key, policy)

    async def judge(self, updates: list[Update], live: Iterable[str] = ()) -> list[Verdict]:
        self.leases.renew([*live, *(update.subject.sequence for update in updates)])
        return [self._judge_isolated(update) for update in updates]

    async def share(self, replica: str, usage: dict[str, Usage]) -> dict[str, tuple[int, float]]:
        return self.ledger.share(replica, usage)

    def _abandon(self, sequences: set[str]) -> None:
        """End the reports of sequences whose lease has expired, since their replica is gone."""
        for sequence in sequences:
            if report := self.store.by_sequence.get(sequence):
                ending = Ended(report.subject, report.policy, "cancelled", report.windows)
                self._judge_isolated(ending)

    def _judge_isolated(self, update: Update) -> Verdict:
        """An error fails this update alone. Its report is removed, as it might break `recent`."""
        try:
            return self._judge(update)
        except Exception:
            logger.exception("The policy actor failed on sequence %s", update.subject.sequence)
            self.store.remove(update.subject.sequence)
            return FAILED

    def _judge(self, update: Update) -> Verdict:
        subject = update.subject
        if not (report := self.store.by_sequence.get(subject.sequence)):
            report = Report(subject, self._intern(update.policy))
            self._add_series(subject.client, report.policy)
        if report.status == "running":  # a replica repeats `Ended` if the answer was lost
            if isinstance(update, Measured) and not report.stopped:
                self._judge_window(report, update)
            elif isinstance(update, Ended):
                self._end(report, update)
            if report.superseded:
                self.store.remove(subject.sequence)
            else:
                self.store.put(report)
        verdict = Verdict(report.status, report.action, report.windows, report.cleared)
        if isinstance(update, Ended):
            verdict.reason, verdict.outcome = report.reason, report.outcome()
            verdict.report = orjson.dumps(report.to_json()) if update.wants_report else None
        elif report.action == "redact":
            verdict.cuts = report.cuts
        return verdict

    def _judge_window(self, report: Report, update: Measured) -> None:
        started, finding = time.time_ns(), update.finding
        fired = report.judge(finding, update.passages)
        for rule in fired:
            self.fired.labels(report.subject.client, rule).inc()
        for name, value in finding.signals.items():
            if value is not None:
                self._histogram_of(name).observe(value)
        attributes = {"step": finding.step, "action": report.action, "fired": fired or None}
        self.tracing.record("headwatch.policy", report.subject.traceparent, started, attributes)

    def _end(self, report: Report, ending: Ended) -> None:
        # Windows are missing if this actor was replaced, or its store had no room for them.
        missing = report.windows != ending.windows
        reason = ending.reason or ("policy_lost" if missing else None)
        report.end(reason, ending.enforced, ending.superseded)
        if ending.text:
            report.keep_text(*ending.text)
        if report.superseded:
            return self.extra_passes.inc()
        self.sequences.labels(report.subject.client, report.status, report.action).inc()
        if report.reason:
            self.unchecked.labels(report.subject.client, report.reason).inc()
        if not report.clean:
            line = orjson.dumps(report.to_json(windows=False), option=orjson.OPT_APPEND_NEWLINE)
            sys.stdout.write(line.decode())
            sys.stdout.flush()

    async def find(self, response_id: str, request: str | None = None) -> bytes | None:
        reports = self.store.find(response_id, request)
        return orjson.dumps({"reports": [r.to_json() for r in reports]}) if reports else None

    async def recent(
        self, action: Action | None, status: Status | None, limit: int, rule: str | None = None
    ) -> bytes:
        matching = (
            report.to_json(windows=False)
            for report in self.store.newest_first()
            if action in (None, report.action)
            and status in (None, report.status)
            and (rule is None or rule in report.fired_rules)
        )
        return orjson.dumps({"reports": list(islice(matching, limit))})

    async def __del__(self) -> None:
        await asyncio.to_thread(self.tracing.flush)


def _histogram(signal: str) -> str:
    """Prometheus itself adds those endings, so such a name could be another signal's series."""
    name = f"headwatch_signal_{signal.replace('.', '_').replace('-', '_')}"
    return f"{name}_value" if name.endswith(("_count", "_sum", "_bucket", "_created")) else name
