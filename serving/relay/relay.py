"""The relay: takes each sequence's rows to an analyzer and its findings to the policy actor."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import orjson
from prometheus_client import Counter, Gauge, Histogram

from pipelines.actors.leases import RENEW_SECONDS
from pipelines.formats.entries import Entry
from pipelines.formats.finding import Finding
from pipelines.formats.snapshot import Layout
from pipelines.log import logger
from pipelines.messages import FAILED, AnalysisResult, Ended, Measured, Started, Verdict
from pipelines.policy.report import Reason, Report
from serving.relay.analyzer_client import AnalyzerClient
from serving.relay.policy_client import PolicyClient
from serving.relay.recorder import Recorder
from serving.relay.replays import Replays
from serving.relay.sequence import Sequence
from serving.transport import messages, ranks
from serving.transport.pieces import Pieces

RowsOrPiece = messages.Rows | messages.PieceReference
ENDING_ATTEMPTS = 3  # to tell the policy actor that a sequence has ended
REPLAYED = ("analyzer_lost", "internal_error")  # failures after which another analyzer gets a try
LAG_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class Relay:
    def __init__(self, pool: Any, policy_actor: Any, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self.analyzers = AnalyzerClient(pool, self._take_result)
        self.replays = Replays(self.analyzers, max_bytes // 4)
        self.policy_actor = PolicyClient(policy_actor)
        self.recorder: Recorder | None = None  # with --record
        self.texts: Callable[[list[int]], list[str]] | None = None  # with --keep-text
        self.sequences: dict[str, Sequence] = {}
        self.row_bytes: tuple[int, ...] = (0,)  # the size of a row from each rank
        self.held_bytes = 0  # of rows and attention tokens that wait in their sequences
        self.pieces: dict[int, Pieces] = defaultdict(Pieces)  # by rank
        self.other_profiles: set[str | None] = set()  # the analyzers' mismatches, logged once each
        self.shipped = Counter("headwatch_shipped_bytes", "Rows received from the worker")
        self.lag = Histogram(
            "headwatch_verdict_lag_seconds",
            "From a window's end to its verdict",
            buckets=LAG_BUCKETS,
        )
        live = Gauge("headwatch_live_sequences", "Sequences that are running or being checked")
        live.set_function(lambda: len(self.sequences))
        depth = Gauge("headwatch_queue_depth_bytes", "Rows that wait for an analyzer")
        depth.set_function(lambda: self.nbytes)
        self.task = asyncio.create_task(self._renew_leases())

    @property
    def nbytes(self) -> int:
        shared = sum(pieces.nbytes for pieces in self.pieces.values())
        return self.held_bytes + self.analyzers.nbytes + shared

    @property
    def half_full(self) -> bool:
        """Enforce mode then refuses requests, to leave the remaining room to running sequences."""
        return self.nbytes > self.max_bytes / 2

    @property
    def missing_part(self) -> str | None:
        """The part without which no sequence can be checked at present."""
        if not self.analyzers.queues:
            return "analyzer"
        return None if self.policy_actor.answering else "policy actor"

    # Tokens, from the engine.

    def watch(self, sequence: Sequence, wants_report: bool) -> asyncio.Task[Verdict | None]:
        """Call this before the engine gets the sequence. The task ends with the final verdict."""
        self.sequences[sequence.subject.sequence] = sequence
        recorded = bool(self.recorder and self.recorder.begin(sequence))
        return asyncio.create_task(self._follow(sequence, wants_report or recorded))

    def take_tokens(self, sequence: Sequence, tokens: Iterable[int], finished: bool) -> None:
        if not sequence.step:
            self.policy_actor.send(Started(sequence.subject, sequence.policy))
        if sequence.extend(tokens, finished):
            self._forward(sequence)

    # Rows, from the workers.

    def listen(self, address: str, count: int) -> asyncio.Task[Layout]:
        """The task ends once `count` workers have connected, which they do as the engine starts."""
        loop: Any = asyncio.get_running_loop()
        take = partial(loop.call_soon_threadsafe, self._take_batch)
        merger = ranks.listen(address, count, take, self._stays_in_arena)

        async def connected() -> Layout:
            await self.analyzers.prepare(await asyncio.wrap_future(merger))
            self.row_bytes = self.analyzers.merger.row_bytes
            return self.analyzers.merger.layout

        return asyncio.create_task(connected())

    def _stays_in_arena(self, message: messages.RowsInArena) -> bool:
        """Kept pieces, and rows that wait for a disk, would occupy the arena for too long."""
        return not (message.piece or (self.recorder and message.sequence in self.recorder.running))

    def _take_batch(self, rank: int, batch: list[messages.Received] | Exception) -> None:
        if isinstance(batch, list):
            for message in batch:
                self._take_message(rank, message)
        elif not isinstance(batch, OSError):  # that means the engine has ended, and logged why
            logger.error("No more rows come from the worker", exc_info=batch)

    def _take_message(self, rank: int, message: messages.Received) -> None:
        if isinstance(message, messages.PieceEviction):
            return self.pieces[rank].drop(message.piece)
        if isinstance(message, messages.RowsLost):
            return self._deliver(message.sequence, Sequence.fail, "overloaded")
        if isinstance(message, messages.Rows):
            self.shipped.inc(message.rows.size)
            if message.piece:
                self.pieces[rank].keep(message.piece, message.rows)
        self._deliver(message.sequence, self._add_rows, rank, message)

    def _add_rows(self, sequence: Sequence, rank: int, message: RowsOrPiece) -> None:
        if sequence.decided:
            return
        # A piece counts towards `nbytes` by its claim, once for all the sequences that have it.
        claim = self.pieces[rank].claim(message.piece) if message.piece else None
        rows = claim.piece.rows if claim else cast(messages.Rows, message).rows
        size = 0 if claim else rows.size
        if self.nbytes + size > self.max_bytes:
            return sequence.fail("overloaded")
        sequence.backlog.add(rank, message.start, rows, claim)
        self.held_bytes += size
        self._forward(sequence)

    def _forward(self, sequence: Sequence) -> None:
        before = sequence.backlog.nbytes
        for segment in sequence.take_segments(self.row_bytes):
            if self.recorder:
                self.recorder.put(segment)
            self.analyzers.put(segment)
        self.held_bytes -= before - sequence.backlog.nbytes

    # Findings, from the analyzers, and verdicts, from the policy actor.

    def _take_result(self, result: AnalysisResult) -> None:
        for name, entries in result.entries.items():
            self._deliver(name, self._take_entries, entries)
        for finding in result.findings:
            self._deliver(finding.sequence, self._take_finding, finding, result.profile)
        for name, reason in result.failures.items():
            self._deliver(name, self._take_failure, reason)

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
            self.held_bytes += sequence.attention.take(entries)
            if self.nbytes > self.max_bytes:
                sequence.fail("overloaded")

    def _take_finding(self, sequence: Sequence, finding: Finding, profile: str | None) -> None:
        if (ours := sequence.subject.profile) not in (None, profile):
            if profile not in self.other_profiles:  # the pool is updated before the replicas are
                logger.warning("An analyzer has profile %s, and this replica %s", profile, ours)
                self.other_profiles.add(profile)
            sequence.fail("profile_mismatch")
        elif sequence.take_finding(finding.step):
            answer = self.policy_actor.send(Measured(sequence.subject, sequence.policy, finding))
            answer.add_done_callback(partial(self._take_verdict, sequence))

    def _take_failure(self, sequence: Sequence, reason: Reason) -> None:
        if reason in REPLAYED and not sequence.decided:
            self.analyzers.release(sequence.subject.sequence)
            self.replays.start(sequence, sum(self.row_bytes), reason)
        else:
            sequence.fail(reason)

    def _take_verdict(self, sequence: Sequence, answer: asyncio.Future[Verdict | None]) -> None:
        if (verdict := answer.result()) in (None, FAILED):
            sequence.fail("internal_error" if verdict else "policy_lost")
        elif verdict and not sequence.decided:
            self.lag.observe(sequence.take_verdict(verdict))

    async def _renew_leases(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            if self.sequences:
                self.policy_actor.renew(list(self.sequences))

    async def _follow(self, sequence: Sequence, wants_report: bool) -> Verdict | None:
        """Waits until the sequence is decided, frees what it holds, and closes its report."""
        name = sequence.subject.sequence
        await sequence.wait_until_decided()
        self.held_bytes -= sequence.backlog.nbytes
        self.held_bytes -= sequence.attention.nbytes if sequence.attention else 0
        sequence.backlog.clear()
        self.analyzers.release(name)
        del self.sequences[name]
        verdict = None if sequence.refused else await self._end(sequence, wants_report)
        if self.recorder:
            self.recorder.end(sequence, verdict)
        return verdict

    async def _end(self, sequence: Sequence, wants_report: bool) -> Verdict:
        outcome = sequence.reason, sequence.judged_windows, bool(sequence.blocked)
        ending = Ended(sequence.subject, sequence.policy, *outcome, wants_report)
        if self.texts:
            released = sequence.prompt_length + int(min(sequence.cleared, sequence.step))
            texts = await asyncio.to_thread(self.texts, sequence.tokens[:released])
            ending.text = sequence.prompt_length, texts
        for _ in range(ENDING_ATTEMPTS):
            if verdict := await self.policy_actor.send(ending):
                break
        if verdict and verdict != FAILED:
            return verdict
        # The policy actor has failed, so the replica writes and logs a report without findings.
        report = Report(sequence.subject, sequence.policy)
        lost: Reason = "internal_error" if verdict else "policy_lost"
        report.end(sequence.reason or lost, ending.enforced)
        print(orjson.dumps(report.to_json(windows=False)).decode(), flush=True)
        text = orjson.dumps(report.to_json())
        return Verdict(report.status, report.action, report=text, reason=report.reason)
