"""The policy actor: judges findings, keeps the reports, and serves the metrics."""

import asyncio
import sys
import time
from collections.abc import Iterable
from typing import Any
from weakref import WeakValueDictionary

import orjson
from prometheus_client import Gauge, Metric

from pipelines.actors import metrics, tracing
from pipelines.actors.counters import Counters
from pipelines.actors.leases import Leases
from pipelines.actors.memory_kills import watch_memory_kills
from pipelines.actors.watchdog import die_if_stalled
from pipelines.log import logger
from pipelines.messages import FAILED, Away, Ended, Measured, Update, Verdict
from pipelines.policy.ledger import Ledger, Usage
from pipelines.policy.memory import ReportMemory
from pipelines.policy.query import Listed, Query, position_of
from pipelines.policy.report import Report
from pipelines.policy.rules import Policy
from pipelines.store import figures, reading
from pipelines.store.address import StoreSettings
from pipelines.store.database import StoreError
from pipelines.store.store import Store

READS: dict[str, Any] = {"recent": reading.page, "find": reading.find}
READS |= {"overview": figures.overview, "scores": figures.scores}
FLUSH_SECONDS, CLOSE_SECONDS = 1, 3  # for which a read, and a stop, wait for reports to be stored
SWITCH_SECONDS = 0.001  # by Python's default, a verdict would wait 5 ms for the store's threads


class PolicyActor:
    def __init__(
        self,
        policies: dict[str, Policy],
        max_bytes: int,
        store: StoreSettings | None,
        endpoint: metrics.Endpoint,
        number: int = 0,
    ) -> None:
        """`policies` are by client. The actor whose `number` is 0 serves everyone's metrics."""
        sys.setswitchinterval(SWITCH_SECONDS)
        # Each update brings a copy of its policy. Reports share one copy of each, from here.
        self.policies: WeakValueDictionary[tuple, Policy] = WeakValueDictionary()
        self.memory = ReportMemory(max_bytes)
        self.store = Store(store, self.memory.note_stored) if store else None
        self.leases = Leases(self._abandon)
        self.tracing = tracing.Tracing()
        self.ledger = Ledger()
        self.counters, self.endpoint = Counters(), endpoint
        self.labels = {"policy_actor": str(number)} if endpoint.policy_actors else {}
        kept = Gauge("headwatch_report_store_bytes", "Memory that the kept reports take")
        kept.set_function(lambda: self.memory.nbytes)
        for client, policy in policies.items():  # only a replica's copies have the thresholds
            self.counters.add_series(client, policy)
        if number == 0:
            metrics.serve_metrics(endpoint, self._metrics)
            watch_memory_kills()  # on a cluster, no `headwatch` command may be running to do it
        self.stall_guard = asyncio.create_task(die_if_stalled())

    # Verdicts.

    async def judge(self, updates: list[Update], live: Iterable[str] = ()) -> list[Verdict]:
        self.leases.renew([*live, *(update.subject.sequence for update in updates)])
        return [self._judge_isolated(update) for update in updates]

    async def share(self, replica: str, usage: dict[str, Usage]) -> dict[str, tuple[int, float]]:
        return self.ledger.share(replica, usage)

    def _abandon(self, sequences: set[str]) -> None:
        """End the reports of sequences whose lease has expired, since their replica is gone."""
        for sequence in sequences:
            if report := self.memory.by_sequence.get(sequence):
                ending = Ended(report.subject, report.policy, "cancelled", report.windows)
                self._judge_isolated(ending)

    def _judge_isolated(self, update: Update) -> Verdict:
        """An error fails this update alone. Its report is removed, as it might break `recent`."""
        try:
            return self._judge(update)
        except Exception:
            logger.exception("The policy actor failed on sequence %s", update.subject.sequence)
            self.memory.remove(update.subject.sequence)
            return FAILED

    def _judge(self, update: Update) -> Verdict:
        subject, policy = update.subject, update.policy
        if not (report := self.memory.by_sequence.get(subject.sequence)):
            report = Report(subject, self._intern(policy))
            self.counters.add_series(subject.client, report.policy)
        if report.status == "running":  # a replica repeats `Ended` if the answer was lost
            if isinstance(update, Measured) and not report.stopped:
                self._judge_window(report, update)
            elif isinstance(update, Ended):
                self._end(report, update)
            if report.superseded:
                self.memory.remove(subject.sequence)
            else:
                self.memory.put(report)
        verdict = Verdict(report.status, report.action, report.windows, report.cleared)
        if isinstance(update, Ended):
            verdict.reason, verdict.outcome = report.reason, report.outcome()
            verdict.report = orjson.dumps(report.to_json()) if update.wants_report else None
        elif report.action == "redact":
            verdict.cuts = report.cuts
        return verdict

    def _intern(self, policy: Policy) -> Policy:
        """The key has the thresholds too, since they depend on the profile and the hash doesn't."""
        key = policy.hash, *((rule.threshold, rule.step_one) for rule in policy.rules)
        return self.policies.setdefault(key, policy)

    def _judge_window(self, report: Report, update: Measured) -> None:
        started, finding = time.time_ns(), update.finding
        fired = report.judge(finding, update.passages)
        self.counters.count_window(report.subject.client, finding, fired)
        attributes = {"step": finding.step, "action": report.action, "fired": fired or None}
        self.tracing.record("headwatch.policy", report.subject.traceparent, started, attributes)

    def _end(self, report: Report, ending: Ended) -> None:
        # Windows are missing if this actor was replaced, or its memory had no room for them.
        missing = report.windows != ending.windows
        reason = ending.reason or ("policy_lost" if missing else None)
        report.end(reason, ending.enforced, ending.superseded)
        if ending.text:
            report.keep_text(*ending.text)
        self.counters.count_end(report)
        if report.superseded:
            return
        line = orjson.dumps(report.to_json(windows=False), option=orjson.OPT_APPEND_NEWLINE)
        if self.store:  # after the line is made: what cannot be written would spoil a batch
            self.store.put(report)
        if not report.clean:
            sys.stdout.write(line.decode())
            sys.stdout.flush()

    # Reports, for `serving/monitor/reports.py`, which joins the answers of all policy actors.

    async def recent(self, query: Query) -> list[Listed]:
        await self._close_gap()
        found = await asyncio.to_thread(self.memory.matching, query)  # which reads every report
        return [_listed(report, windows=False) for report in found]

    async def find(self, response_id: str, request: str | None) -> list[Listed]:
        await self._close_gap()
        return [_listed(report, windows=True) for report in self.memory.find(response_id, request)]

    async def _close_gap(self) -> None:
        """A report that has left memory is then found in the store."""
        if self.store and self.memory.lacks_unstored:
            await self.flush()
            self.memory.lacks_unstored = self.store.nbytes > 0

    async def flush(self) -> None:
        if self.store:
            await self.store.flush(FLUSH_SECONDS)

    async def read_store(self, what: str, *args: Any) -> Any | Away:
        assert self.store
        try:
            return await self.store.read(READS[what], *args)
        except StoreError as error:
            return Away(str(error))

    async def label(self, request: str, choice: int, label: int | None) -> bool | Away:
        """Returns whether there is such a report."""
        own = self.memory.of_choice(request, choice)
        for report in own:
            if report.status == "running":  # it takes its label into the store
                report.label = label
        try:
            found = bool(self.store and await self.store.label(request, choice, label))
        except StoreError as error:
            if not own or any(report.status != "running" for report in own):
                return Away(str(error))
        for report in own:
            report.label = label
        return bool(own) or found

    # Metrics.

    async def metrics(self, has_token: bool) -> list[Metric]:
        return self._metrics(has_token)

    def _metrics(self, has_token: bool) -> list[Metric]:
        keyless = self.endpoint.tokens is None and not self.counters.has_clients
        hidden = () if has_token or keyless else self.counters.scores
        return [family for family in metrics.collect(**self.labels) if family.name not in hidden]

    async def __del__(self) -> None:
        closing = [self.store.close(CLOSE_SECONDS)] if self.store else []
        await asyncio.gather(asyncio.to_thread(self.tracing.flush), *closing)


def _listed(report: Report, windows: bool) -> Listed:
    json = orjson.dumps(report.to_json(windows))
    return Listed(position_of(report.subject), report.stored, report.label, json)
