"""A replica's view of the analyzer pool: which analyzers there are, and which has a sequence."""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from prometheus_client import Counter, Gauge

from analyzers.kernels.absorb import SAMPLED_QUERIES
from pipelines.actors.calls import call_all, for_large_messages
from pipelines.log import logger
from pipelines.messages import AnalysisResult
from serving.relay.analyzer_queue import AnalyzerQueue
from serving.relay.sequence import Sequence
from serving.relay.snapshots import Cursor, Plan
from serving.transport.ranks import Ranks

SNAPSHOT_BYTES = 250 * 2**20  # with its samples under 256 MiB, to which torch rounds pinned memory
ROWS_PER_SEQUENCE = 64  # in choosing an analyzer, each of its sequences weighs as so many rows
DISCOVERY_SECONDS = 1
PREPARE_SECONDS = 90  # for the analyzers to compile their kernels
SILENCE_SECONDS = 3  # to answer a ping; short, so that a replay ends within the default timeout


class AnalyzerClient:
    """Follows the pool as analyzers come and go. A sequence stays in its queue until a replay."""

    ranks: Ranks  # known before the first rows
    longest: float  # the most rows of one sequence that an analyzer has room for
    up_projection: Any = None  # with latent attention, an ObjectRef

    def __init__(
        self, handle: Any, max_bytes: int, on_result: Callable[[AnalysisResult], None]
    ) -> None:
        self.handle = for_large_messages(handle)
        self.max_bytes = max_bytes  # of all snapshots under way
        self.on_result = on_result
        self.layout: str | None = None  # that of the joined rows, as JSON
        self.queues: dict[str, AnalyzerQueue] = {}  # the one that was chosen longest ago is first
        self.queue_of: dict[str, AnalyzerQueue] = {}
        self.thread = ThreadPoolExecutor(1, "snapshots")  # the event loop never touches a row
        self.answering = Gauge("headwatch_analyzers", "Analyzers that answer this replica")
        self.shipped_bytes = Counter("headwatch_shipped_bytes", "Size of the rows that were sent")
        self.shipped = Counter("headwatch_shipped_rows", "Rows sent to an analyzer")
        self.reused = Counter("headwatch_reused_rows", "Rows that an analyzer already had")
        depth = Gauge("headwatch_queue_depth_bytes", "Rows that wait for an analyzer")
        depth.set_function(lambda: self.nbytes)
        self.task = asyncio.create_task(self._discover())

    @property
    def nbytes(self) -> int:
        rows = sum(queue.backlog + queue.rows_in_flight for queue in self.queues.values())
        return rows and rows * self.ranks.layout.row_bytes

    @property
    def snapshot_rows(self) -> int:
        """Each queue has up to two snapshots under way."""
        size = min(SNAPSHOT_BYTES, self.max_bytes // (2 * max(1, len(self.queues))))
        return max(1, size // self.ranks.widest_row_bytes)

    async def prepare(self, ranks: Ranks) -> None:
        """Waits until the analyzers are ready for this layout. New ones learn it from a ping."""
        self.ranks, layout = ranks, ranks.layout.model_dump_json()
        self.rooms = ranks.new_rooms(
            max(1, SNAPSHOT_BYTES // ranks.widest_row_bytes) + SAMPLED_QUERIES
        )
        if ranks.up_projection:
            self.up_projection = await asyncio.to_thread(ray.put, ranks.up_projection)
        longest, _ = await call_all(self.handle, PREPARE_SECONDS, "prepare", layout)
        self.layout, self.longest = layout, max(longest, default=math.inf)

    def put(self, sequence: Sequence) -> None:
        """Call this whenever more of its rows may be ready."""
        name = sequence.subject.sequence
        if name not in self.queue_of and sequence.ready_rows:
            if not self.queues:
                return self.on_result(AnalysisResult(failures={name: "analyzer_lost"}))
            self._assign(sequence)
        if queue := self.queue_of.get(name):
            queue.put(sequence)

    def _assign(self, sequence: Sequence) -> None:
        """To the analyzer that has most of its history, unless that one is much busier."""
        ready = sequence.ready_rows
        queues = self._with_room(sequence) or self.queues.values()
        has = {queue: queue.directory.find(sequence, ready)[0] for queue in queues}
        queue = min(has, key=lambda queue: ROWS_PER_SEQUENCE * len(queue.cursors) - has[queue])
        self.queues[queue.name] = self.queues.pop(queue.name)
        self.queue_of[sequence.subject.sequence] = queue
        queue.cursors[sequence.subject.sequence] = Cursor(sequence, has[queue])

    def _with_room(self, sequence: Sequence) -> list[AnalyzerQueue]:
        return [queue for name, queue in self.queues.items() if name not in sequence.too_full]

    def may_fit_elsewhere(self, sequence: Sequence) -> bool:
        """Whether its analyzer has no room for its history, and another has yet to be asked."""
        queue = self.queue_of.get(sequence.subject.sequence)
        return bool(queue and queue.name in sequence.too_full and self._with_room(sequence))

    def needs_rows(self, sequence: str) -> bool:
        queue = self.queue_of.get(sequence)
        return bool(queue and any(sequence in names for names in (queue.waiting, *queue.in_flight)))

    async def store(self, plan: Plan) -> tuple[Any, set[str]]:
        return await asyncio.wrap_future(self.thread.submit(plan.store, self.rooms))

    def take_result(self, plan: Plan, result: AnalysisResult) -> None:
        self.shipped.inc(plan.count)
        self.shipped_bytes.inc(plan.count * self.ranks.layout.row_bytes)
        self.reused.inc(sum(n for name, n in plan.reused.items() if name not in result.missed))
        self.on_result(result)

    def release(self, sequence: str) -> None:
        if queue := self.queue_of.pop(sequence, None):
            queue.release(sequence)

    def remove(self, queue: AnalyzerQueue, why: str) -> None:
        logger.warning("Analyzer %s %s, with %d sequences", queue.name, why, len(queue.cursors))
        del self.queues[queue.name]
        queue.task.cancel()
        del queue.task  # its traceback would keep the queue in a cycle, with the rows on their way
        for sequence in queue.cursors:
            del self.queue_of[sequence]
        self.on_result(AnalysisResult(failures=dict.fromkeys(queue.cursors, "analyzer_lost")))

    def close(self) -> None:
        for task in (self.task, *(queue.task for queue in self.queues.values())):
            task.cancel()

    async def _discover(self) -> None:
        while True:
            question = "ping", list(self.queue_of), self.layout
            answers, silent = await call_all(self.handle, SILENCE_SECONDS, *question)
            names = [name for name in answers if name]
            self.answering.set(len(names))
            for name in set(names) - self.queues.keys():
                self.queues[name] = AnalyzerQueue(self, name, self.handle)
            if names or not silent:  # if none answers, the silent ones are kept: they may recover
                for name in self.queues.keys() - set(names):
                    self.remove(self.queues[name], "does not answer" if silent else "is gone")
            await asyncio.sleep(DISCOVERY_SECONDS)
