"""A replica's calls to one analyzer. What waits here is only a position in each sequence."""

import asyncio
import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from heapq import nsmallest
from typing import Any, Protocol

from ray.exceptions import OutOfMemoryError, RayActorError

from pipelines.actors.calls import await_call
from pipelines.log import logger
from pipelines.messages import AnalysisRequest, AnalysisResult
from pipelines.policy.report import Reason
from serving.relay.checkpoints import Directory
from serving.relay.sequence import Sequence
from serving.relay.snapshots import Cursor, Plan
from serving.transport.ranks import Ranks


@dataclass(frozen=True)
class Spacing:
    """A busy replica gathers windows, as a snapshot of any size costs a shared GPU milliseconds."""

    per_sequence: float
    most: float

    def seconds(self, sequences: int) -> float:
        return min(self.per_sequence * sequences, self.most)


AWAITED = Spacing(0.002, 0.08)  # after the last call, if a client waits for the result
UNAWAITED = Spacing(0.016, 0.5)  # after the window's end
MAX_SEQUENCES = 128  # in a snapshot, as each needs its Gram matrices however short it is
TIMEOUT_SHARE = 0.1  # of the policy's timeout, that a window may spend on this


class Pool(Protocol):
    """What a queue needs of `AnalyzerClient`."""

    ranks: Ranks
    up_projection: Any

    @property
    def snapshot_rows(self) -> int: ...
    async def store(self, plan: Plan) -> tuple[Any, set[str]]: ...
    def take_result(self, plan: Plan, result: AnalysisResult) -> None: ...
    def remove(self, queue: "AnalyzerQueue", why: str) -> None: ...


class AnalyzerQueue:
    def __init__(self, pool: Pool, name: str, handle: Any) -> None:
        self.pool = pool
        self.name = name
        self.handle = handle.options(session_id=name)
        self.directory = Directory()
        self.cursors: dict[str, Cursor] = {}  # of the sequences whose history is at this analyzer
        self.waiting: dict[str, Cursor] = {}  # those of them that have rows to send
        self.ended: list[str] = []  # sequences whose histories the next call lets the analyzer drop
        # The sequences in each snapshot under way. A released sequence is taken out, so that its
        # results are ignored: they may follow a window whose finding was lost.
        self.in_flight: deque[set[str]] = deque()
        self.plans: deque[Plan] = deque()  # of those snapshots
        self.backlog = 0  # rows that wait
        self.due, self.last_call = math.inf, -math.inf
        self.wake = asyncio.Event()
        self.storing, self.calling = asyncio.Lock(), asyncio.Lock()
        self.task = asyncio.create_task(self._run())

    @property
    def rows_in_flight(self) -> int:
        return sum(plan.count for plan in self.plans)

    def put(self, sequence: Sequence) -> None:
        cursor, count = self.cursors[sequence.subject.sequence], len(self.cursors)
        if (ready := sequence.ready_rows) <= max(cursor.ready, cursor.position):
            return
        self.backlog += ready - cursor.position - cursor.backlog
        self.waiting[sequence.subject.sequence], cursor.ready, now = cursor, ready, time.monotonic()
        if sequence.awaited:
            due = self.last_call + AWAITED.seconds(count - 1)
        else:
            due = now + UNAWAITED.seconds(count - 1)
        cursor.due = min(cursor.due, deadline := _deadline(sequence))
        self._schedule(min(due, deadline))
        if self.backlog >= self.pool.snapshot_rows:
            self._schedule(now)

    def release(self, sequence: str) -> None:
        self.backlog -= self.cursors.pop(sequence).backlog
        self.waiting.pop(sequence, None)
        for names in self.in_flight:
            names.discard(sequence)
        self.ended.append(sequence)
        self._schedule(time.monotonic() + UNAWAITED.most)

    def _schedule(self, due: float) -> None:
        if due < self.due:
            self.due = due
            self.wake.set()

    async def _run(self) -> None:
        """Two senders take turns, so that the next snapshot is stored while a call is under way."""
        await asyncio.gather(self._send(), self._send())

    async def _send(self) -> None:
        while True:
            async with self.storing:
                await self._wait_for_turn()
                plan, ended, self.ended = self._plan(), self.ended, []
                self.in_flight.append(names := {segment.sequence for segment in plan.segments})
                self.plans.append(plan)
                stored: asyncio.Future[tuple[Any, set[str]]] = asyncio.Future()
                try:
                    stored.set_result(await self.pool.store(plan))
                except Exception as error:  # it is dealt with below, in the snapshots' order
                    stored.set_exception(error)
                await self.calling.acquire()
            try:
                self.last_call = time.monotonic()
                result = await self._call(*await stored, ended)
            except RayActorError:
                result = None
            except Exception as error:
                logger.exception("Analyzer %s failed on a snapshot", self.name)
                self.ended += ended
                reason: Reason = "internal_error"
                if isinstance(error, OSError | OutOfMemoryError):  # the call did not get through
                    reason = "analyzer_lost"
                result = AnalysisResult(failures=dict.fromkeys(names, reason))
            finally:
                del stored  # frees the snapshot
                self.calling.release()
            if result is None:
                return self.pool.remove(self, "is gone")
            self.plans.popleft()
            if result.checkpoints is not None:  # which lack those that the next snapshot will add
                coming = (segment.keep for later in self.plans for segment in later.segments)
                self.directory.keep_only(result.checkpoints.union(filter(None, coming)))
            result.keep_only(names := self.in_flight.popleft())
            for name in (names & plan.unfinished) - result.failures.keys() - result.missed:
                self.cursors[name].sequence.advance()
            self.pool.take_result(plan, result)
            del plan

    async def _call(self, snapshot: Any, lost: set[str], ended: list[str]) -> AnalysisResult | None:
        request = AnalysisRequest(self.name, snapshot, ended, self.pool.up_projection)
        if result := await await_call(self.handle.analyze.remote(request)):
            for name, reason in result.failures.items():
                if reason == "overloaded" and name in self.cursors:
                    self.cursors[name].sequence.too_full.add(self.name)
            result.failures |= dict.fromkeys(lost, "overloaded")
        return result

    async def _wait_for_turn(self) -> None:
        """A small snapshot also waits for the call before it, and gathers more meanwhile."""
        while (seconds := self.due - time.monotonic()) > 0:
            self.wake.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                    await self.wake.wait()
        if self.backlog < self.pool.snapshot_rows / 2:
            async with self.calling:
                pass

    def _plan(self) -> Plan:
        """The shortest backlogs go first. So a long prompt holds up no other sequence's windows,
        and of prompts with a common prefix, one sends it and the others continue from it.

        Many streams would crowd out every prompt, so half of the room is for those passed over.
        """
        plan, most, now = Plan(self.pool.ranks), self.pool.snapshot_rows, time.monotonic()
        overdue = (each for each in self.waiting.values() if each.due < now)
        self._fill(plan, nsmallest(MAX_SEQUENCES // 2, overdue, lambda each: each.due), most // 2)
        shortest = nsmallest(MAX_SEQUENCES, self.waiting.values(), lambda each: each.backlog)
        self._fill(plan, shortest, most)
        self.waiting = {name: cursor for name, cursor in self.waiting.items() if cursor.backlog}
        self.backlog = sum(cursor.backlog for cursor in self.waiting.values())
        self.due = time.monotonic() if self.waiting else math.inf
        return plan

    def _fill(self, plan: Plan, cursors: list[Cursor], most: int) -> None:
        for cursor in cursors:
            if plan.count >= most:
                break
            try:
                plan.add(cursor, self.directory, most - plan.count)
            except Exception:  # which must not end this queue
                name = cursor.sequence.subject.sequence
                logger.exception("The relay failed on sequence %s", name)
                cursor.sequence.fail("internal_error")
                cursor.ready = 0
            cursor.due = _deadline(cursor.sequence) if cursor.backlog else math.inf


def _deadline(sequence: Sequence) -> float:
    return time.monotonic() + TIMEOUT_SHARE * sequence.policy.timeout_seconds
