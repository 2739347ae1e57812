"""A policy actor's use of the database: in threads, so that no verdict ever waits for it."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice
from typing import Any, TypeVar

from prometheus_client import Counter, Gauge

from pipelines.log import logger
from pipelines.policy.report import Report
from pipelines.store.address import StoreSettings
from pipelines.store.database import Database, StoreError
from pipelines.store.pruning import prune
from pipelines.store.writing import Unwritten, set_label, write

T = TypeVar("T")
QUEUE_BYTES = 256 << 20
BATCH_REPORTS, BATCH_BYTES = 2000, 32 << 20
WRITE_SECONDS, RETRY_SECONDS, PRUNE_SECONDS = 0.25, 1, 5  # between two of each
READ_SECONDS, READERS = 5, 4
HUNG_SECONDS = 20


class Store:
    def __init__(
        self,
        settings: StoreSettings,
        on_written: Callable[[str], None] = lambda _: None,
        queue_bytes: int = QUEUE_BYTES,
    ) -> None:
        """`on_written` gets each sequence whose report the database has taken."""
        self.database, self.on_written, self.max_bytes = Database(settings), on_written, queue_bytes
        # By sequence and oldest first: the reports that are not clean, and those that are.
        self.queues = OrderedDict[str, Unwritten](), OrderedDict[str, Unwritten]()
        self.nbytes = 0
        self.size: int | None = None  # of the store. None until it is opened, and after a failure
        self.problem: str | None = None
        self.round_began = time.monotonic()
        self.pruned_at = -PRUNE_SECONDS * 1.0
        self.writing, self.wake = asyncio.Lock(), asyncio.Event()
        self.next_round = asyncio.Event()  # set when the round that begins next has ended
        self.writer, self.readers = ThreadPoolExecutor(1), ThreadPoolExecutor(READERS)
        self.written = Counter("headwatch_store_written", "Reports that were stored")
        self.dropped = Counter("headwatch_store_dropped", "Reports that will never be stored")
        self.stored_bytes = Gauge("headwatch_store_bytes", "The size of the stored reports")
        Gauge("headwatch_store_up", "Whether the store works").set_function(lambda: self.works)
        waiting = Gauge("headwatch_store_queue_bytes", "Reports that wait to be stored")
        waiting.set_function(lambda: self.nbytes)
        self.task = asyncio.create_task(self._run())

    @property
    def works(self) -> bool:
        """A database that hangs raises no error."""
        return not self.problem and time.monotonic() < self.round_began + HUNG_SECONDS

    def put(self, report: Report) -> None:
        """If the queue is full, the oldest clean reports are dropped first."""
        self._add(Unwritten.of(report, self.database.settings.private))
        self._make_room()

    async def flush(self, seconds: float) -> None:
        """Waits for one round of writing, unless the store is failing."""
        if self.works and (self.nbytes or self.writing.locked() or self.size is None):
            self.wake.set()
            with suppress(TimeoutError):
                await asyncio.wait_for(self.next_round.wait(), seconds)

    async def close(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.nbytes and self.works:
                    await self.flush(seconds)
        if self.nbytes:
            logger.warning("Some reports were never stored: %s", self.problem or "it is too slow")

    async def read(self, function: Callable[..., T], *args: Any) -> T:
        """Calls one of the functions that take the database first."""
        if not self.database.salt:  # an actor that has just started is about to open it
            await self.flush(READ_SECONDS)
        work = asyncio.wrap_future(self.readers.submit(function, self.database, *args))
        try:
            return await asyncio.wait_for(work, READ_SECONDS)
        except TimeoutError:
            raise self._too_slow() from None

    async def label(self, request: str, choice: int, label: int | None) -> bool:
        """Returns whether there is such a report. One that waits takes its label along."""
        try:
            async with asyncio.timeout(READ_SECONDS), self.writing:
                everything = chain(*(queue.values() for queue in self.queues))
                own = (each for each in everything if each.subject.request == request)
                if waiting := [each for each in own if each.subject.choice == choice]:
                    for each in waiting:
                        each.summary["label"] = label
                    return True
        except TimeoutError:
            raise self._too_slow() from None
        return await self.read(set_label, request, choice, label)

    def _too_slow(self) -> StoreError:
        return StoreError(f"the store {self.database.name} has not answered in {READ_SECONDS} s")

    def _add(self, each: Unwritten, oldest: bool = False) -> None:
        queue, sequence = self.queues[not each.unclean], each.subject.sequence
        if sequence not in queue:
            queue[sequence] = each
            queue.move_to_end(sequence, last=not oldest)
            self.nbytes += each.nbytes

    def _make_room(self) -> None:
        while self.nbytes > self.max_bytes and any(self.queues):
            self.nbytes -= (self.queues[1] or self.queues[0]).popitem(last=False)[1].nbytes
            self.dropped.inc()

    async def _run(self) -> None:
        while True:
            self.wake.clear()
            self.round_began = time.monotonic()
            this_round, self.next_round = self.next_round, asyncio.Event()
            try:
                busy = await self._round()
            except Exception as error:
                if not self.problem:
                    unknown = not isinstance(error, StoreError)
                    logger.warning("Reports wait in memory: %s", error, exc_info=unknown)
                busy, self.size, self.problem = False, None, str(error) or repr(error)
            this_round.set()
            if not busy:
                with suppress(TimeoutError):
                    pause = RETRY_SECONDS if self.problem else WRITE_SECONDS
                    await asyncio.wait_for(self.wake.wait(), pause)

    async def _round(self) -> bool:
        """Opens, prunes and writes, as each is due. Returns whether more is due at once."""
        more = False
        if self.size is None:  # the database that comes back may be an empty one
            await self._in_thread(Database.open)
        if self.size is None or time.monotonic() > self.pruned_at + PRUNE_SECONDS:
            more = await self._prune()
        if await self._write() and (self.size or 0) > self.database.settings.max_bytes:
            more = await self._prune()
        if self.problem:
            logger.warning("The store takes reports again")
        self.problem = None
        return more or sum(map(len, self.queues)) >= BATCH_REPORTS or self.nbytes >= BATCH_BYTES

    async def _prune(self) -> bool:
        size, more = await self._in_thread(prune)
        self.size, self.pruned_at = size, -PRUNE_SECONDS if more else time.monotonic()
        self.stored_bytes.set(size)
        return more

    async def _write(self) -> bool:
        async with self.writing:
            batch, nbytes = [], 0
            for each in islice(chain(*(queue.values() for queue in self.queues)), BATCH_REPORTS):
                if nbytes < BATCH_BYTES:
                    batch.append(each)
                    nbytes += each.nbytes
            if not batch:
                return False
            for each in batch:  # so that none is counted as dropped while it is being written
                del self.queues[not each.unclean][each.subject.sequence]
            try:
                self.size = size = await self._in_thread(write, batch)
            except StoreError:
                for each in reversed(batch):
                    self._add(each, oldest=True)
                raise
            except Exception:  # it would fail again, and hold up all later reports
                logger.exception("%d reports cannot be stored", len(batch))
                self.dropped.inc(len(batch))
                return False
            finally:
                self.nbytes -= nbytes
        self.stored_bytes.set(size)
        self.written.inc(len(batch))
        for each in batch:
            self.on_written(each.subject.sequence)
        return True

    async def _in_thread(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.wrap_future(self.writer.submit(function, self.database, *args))
