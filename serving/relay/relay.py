"""The relay: takes each sequence's rows to an analyzer and its findings to the policy actor."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import orjson
from prometheus_client import Counter, Gauge, Histogram

from pipelines.actors.leases import RENEW_SECONDS
from pipelines.formats.entries import Entry
from pipelines.formats.finding import Finding
from pipelines.formats.marks import Marks
from pipelines.formats.snapshot import Layout
from pipelines.log import logger
from pipelines.messages import FAILED, AnalysisResult, Ended, Measured, Started, Verdict
from pipelines.policy.report import Reason, Report
from serving.relay.analyzer_client import AnalyzerClient
from serving.relay.policy_client import PolicyActors
from serving.relay.recorder import Recorder
from serving.relay.sequence import Sequence
from serving.transport import ranks
from serving.transport.shadow import Shadow
from serving.transport.table import Computed, PageTable

Marking = asyncio.Future[Marks | None]  # of a prompt's marks; None if they cannot be found
ENDING_ATTEMPTS = 3  # to tell the policy actor that a sequence has ended
REPLAYED = ("analyzer_lost", "internal_error")  # failures after which another analyzer gets a try
REPLAYS = 2  # in a row without a new finding, as the sequence itself may be crashing analyzers
# Shares of the policy's timeout: the lag from which admission waits, and for how long it does.
BEHIND_SHARE, ADMISSION_SHARE = 0.25, 0.5
ADMISSION_SECONDS = 0.002  # between the requests that have waited, which go on in their order
POLL_SECONDS = 0.02
LAG_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Relay:
    def __init__(self, pool: Any, policy_actors: list[Any], max_bytes: int, rank: int = 0) -> None:
        self.max_bytes = max_bytes
        self.sequences: dict[str, Sequence] = {}
        self.shadows: list[Shadow] = []  # of each rank
        self.analyzers = AnalyzerClient(pool, max_bytes, self._take_result)
        self.policy_actors = PolicyActors(policy_actors, self.sequences, rank)
        self.recorder: Recorder | None = None  # with --record
        self.texts: Callable[[list[int]], list[str]] | None = None  # with --keep-text
        self.entry_bytes = 0  # of the attention tokens that wait in their sequences
        self.admitting = asyncio.Lock()
        self.idle_tasks: dict[str, asyncio.Task] = {}  # of the preempted sequences
        self.other_profiles: set[tuple] = set()  # the analyzers' mismatches, logged once each
        self.replays = Counter("headwatch_replays", "Sequences sent again, to another analyzer")
        self.lag = Histogram(
            "headwatch_verdict_lag_seconds",
            "From a window's end to its verdict",
            buckets=LAG_BUCKETS,
        )
        live = Gauge("headwatch_live_sequences", "Sequences that are running or being checked")
        live.set_function(lambda: len(self.sequences))
        self.task = asyncio.create_task(self._renew_leases())

    async def wait_for_room(self, timeout: float) -> bool:
        """Enforce mode's admission, which waits while the analyzers are behind. False: refuse."""

        def behind() -> bool:
            return any(each.lag > BEHIND_SHARE * timeout for each in self.sequences.values())

        if behind():
            with suppress(TimeoutError):
                async with asyncio.timeout(ADMISSION_SHARE * timeout), self.admitting:
                    while behind():
                        await asyncio.sleep(POLL_SECONDS)
                    await asyncio.sleep(ADMISSION_SECONDS)
                    return True
        return not behind()

    @property
    def missing_part(self) -> str | None:
        """The part without which no sequence can be checked at present."""
        if not self.analyzers.queues:
            return "analyzer"
        return None if self.policy_actors.answering else "policy actor"

    # Tokens, from the engine.

    def watch(self, sequence: Sequence, marking: Marking | None) -> asyncio.Task[Verdict | None]:
        """Call this before the engine gets the sequence. The task ends with the final verdict."""
        self.sequences[name := sequence.subject.sequence] = sequence
        sequence.pages, sequence.policy_actor = PageTable(self.shadows), self.policy_actors.choose()
        if marking:
            sequence.marking = True
            marking.add_done_callback(partial(self._deliver, name, self._take_marks))
        recorded = bool(self.recorder and self.recorder.begin(sequence))
        return asyncio.create_task(self._follow(sequence, sequence.wants_report or recorded))

    def _take_marks(self, sequence: Sequence, marking: Marking) -> None:
        sequence.marks, sequence.marking = marking.result(), False
        if sequence.marks is None:
            sequence.fail("unreadable")
        self._forward(sequence)

    def take_tokens(self, sequence: Sequence, tokens: Iterable[int], finished: bool) -> None:
        if not sequence.step:
            sequence.policy_actor.send(Started(sequence.subject, sequence.policy))
        if sequence.extend(tokens, finished):
            self._forward(sequence)

    # Where the rows are, from the workers.

    def listen(self, address: str, count: int) -> asyncio.Task[Layout]:
        """The task ends once `count` workers have connected, which they do as the engine starts."""
        loop: Any = asyncio.get_running_loop()
        accepted = ranks.listen(
            address, count, partial(loop.call_soon_threadsafe, self._take_batch)
        )

        async def connected() -> Layout:
            await self.analyzers.prepare(source := await asyncio.wrap_future(accepted))
            self.shadows += source.shadows
            return source.layout

        return asyncio.create_task(connected())

    def _take_batch(self, rank: int, batch: list[Computed] | Exception) -> None:
        if isinstance(batch, list):
            for computed in batch:
                if computed.sequence not in self.sequences:
                    self.shadows[rank].give_back(computed.versions)
                self._deliver(computed.sequence, self._take_computed, rank, computed)
        elif not isinstance(batch, OSError):  # that means the engine has ended, and logged why
            logger.error("No more rows come from the worker", exc_info=batch)

    def _take_computed(self, sequence: Sequence, rank: int, computed: Computed) -> None:
        sequence.pages.update(rank, computed)
        self._forward(sequence)
        if sequence.pages.preempted and computed.sequence not in self.idle_tasks:
            self.idle_tasks[computed.sequence] = asyncio.create_task(
                self._while_preempted(sequence)
            )

    def _forward(self, sequence: Sequence) -> None:
        if not sequence.decided:
            if self.recorder:
                self.recorder.put(sequence)
            self.analyzers.put(sequence)

    async def _while_preempted(self, sequence: Sequence) -> None:
        """Returns its pages once they are read, as the engine will compute their rows again."""
        name, pages = sequence.subject.sequence, sequence.pages
        while name in self.sequences and pages.preempted:
            await asyncio.sleep(POLL_SECONDS)
            # The token of its last row can come after the preemption, and end a window.
            confirmed = pages.length < len(sequence.tokens) and not sequence.marking
            recording = self.recorder and self.recorder.needs_rows(name)
            idle = not (sequence.lag or recording or self.analyzers.needs_rows(name))
            if pages.preempted and confirmed and idle:
                pages.give_back()
        del self.idle_tasks[name]

    # Findings, from the analyzers, and verdicts, from the policy actor.

    def _take_result(self, result: AnalysisResult) -> None:
        for name, entries in result.entries.items():
            self._deliver(name, self._take_entries, entries)
        for finding in result.findings:
            self._deliver(finding.sequence, self._take_finding, finding, result.detectors)
        for name, reason in result.failures.items():
            self._deliver(name, self._take_failure, reason)
        for name in result.missed:
            self._deliver(name, self._start_again)

    def _deliver(self, name: str, take: Callable[..., None], *args: Any) -> None:
        """Calls `take` on a live sequence. An error fails that one, not the rest of the batch."""
        if sequence := self.sequences.get(name):
            try:
                take(sequence, *args)
            except Exception:
                logger.exception("The relay failed on sequence %s", name)
                sequence.fail("internal_error")

    def _take_entries(self, sequence: Sequence, entries: list[Entry]) -> None:
        if sequence.attention:
            self.entry_bytes += sequence.attention.take(entries)
            if self.entry_bytes > self.max_bytes:
                sequence.fail("overloaded")

    def _take_finding(self, sequence: Sequence, finding: Finding, detectors: tuple) -> None:
        if (ours := sequence.subject.detectors) not in ((), detectors):
            if detectors not in self.other_profiles:  # the pool is updated before the replicas are
                logger.warning(
                    "An analyzer has the weights %s, and this replica %s", detectors, ours
                )
                self.other_profiles.add(detectors)
            sequence.fail("profile_mismatch")
        elif sequence.policy.blocks_unchecked and sequence.policy.lacks_plugin(finding):
            sequence.fail("plugin_failed")
        elif sequence.take_finding(finding.step):
            passages = sequence.policy.take_passages(finding, sequence.marks)
            update = Measured(sequence.subject, sequence.policy, finding, passages)
            answer = sequence.policy_actor.send(update)
            answer.add_done_callback(partial(self._take_verdict, sequence))

    def _take_failure(self, sequence: Sequence, reason: Reason) -> None:
        curable = reason in REPLAYED or (
            reason == "overloaded" and self.analyzers.may_fit_elsewhere(sequence)
        )
        if not curable or sequence.replays >= REPLAYS or not self.analyzers.queues:
            sequence.fail(reason)
        elif not sequence.decided:
            sequence.replays += 1
            self.replays.inc()
            self._start_again(sequence)

    def _start_again(self, sequence: Sequence) -> None:
        """From the best checkpoint that any analyzer has. Its pages are still lent."""
        self.analyzers.release(sequence.subject.sequence)
        if sequence.attention:
            sequence.attention.rewind()
        self._forward(sequence)

    def _take_verdict(self, sequence: Sequence, answer: asyncio.Future[Verdict | None]) -> None:
        if (verdict := answer.result()) in (None, FAILED):
            sequence.fail("internal_error" if verdict else "policy_lost")
        elif verdict and not sequence.decided:
            self.lag.observe(sequence.take_verdict(verdict))

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            for actor in self.policy_actors.all:
                if own := [n for n, each in self.sequences.items() if each.policy_actor is actor]:
                    actor.renew(own)

    async def _follow(self, sequence: Sequence, wants_report: bool) -> Verdict | None:
        """Waits until the sequence is decided, frees what it holds, and closes its report."""
        name = sequence.subject.sequence
        await sequence.wait_until_decided()
        self.entry_bytes -= sequence.attention.nbytes if sequence.attention else 0
        self.analyzers.release(name)
        del self.sequences[name]
        self._give_back(sequence)
        verdict = None if sequence.refused else await self._end(sequence, wants_report)
        if self.recorder:  # of a superseded pass, only a prompt that was cut is worth keeping
            repeated = sequence.superseded and not sequence.cuts
            self.recorder.end(sequence, None if repeated else verdict)
        return verdict

    def _give_back(self, sequence: Sequence) -> None:
        if self.recorder and self.recorder.needs_rows(sequence.subject.sequence):
            asyncio.get_running_loop().call_later(POLL_SECONDS, self._give_back, sequence)
        else:
            sequence.pages.give_back()

    async def _end(self, sequence: Sequence, wants_report: bool) -> Verdict:
        outcome = sequence.reason, sequence.judged_windows, bool(sequence.blocked)
        ending = Ended(sequence.subject, sequence.policy, *outcome, wants_report)
        ending.superseded = sequence.superseded
        if self.texts:
            released = sequence.prompt_length + int(min(sequence.cleared, sequence.step))
            texts = await asyncio.to_thread(self.texts, sequence.tokens[:released])
            ending.text = sequence.prompt_length, texts, sequence.removed
        for _ in range(ENDING_ATTEMPTS):
            if verdict := await sequence.policy_actor.send(ending):
                break
            sequence.policy_actor = self.policy_actors.choose()  # another one can still store it
        if verdict and verdict != FAILED:
            return verdict
        # The policy actor has failed, so the replica writes and logs a report without findings.
        report = Report(sequence.subject, sequence.policy)
        lost: Reason = "internal_error" if verdict else "policy_lost"
        report.end(sequence.reason or lost, ending.enforced, ending.superseded)
        print(orjson.dumps(report.to_json(windows=False)).decode(), flush=True)
        verdict = Verdict(report.status, report.action, reason=report.reason)
        verdict.report, verdict.outcome = orjson.dumps(report.to_json()), report.outcome()
        return verdict
