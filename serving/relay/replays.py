"""Has the engine ship a sequence's rows again, for an analyzer that lacks its history."""

import asyncio
from collections import deque

from prometheus_client import Counter

from pipelines.policy.report import Reason
from serving.relay.analyzer_client import AnalyzerClient
from serving.relay.sequence import Sequence

ATTEMPTS = 2  # in a row without a new finding, as the sequence itself may be crashing analyzers
POLL_SECONDS = 0.02


class Replays:
    """Runs a few at a time, as whole histories are far more than the relay's queue is sized for."""

    def __init__(self, analyzers: AnalyzerClient, max_bytes: int) -> None:
        self.analyzers = analyzers
        self.max_bytes = max_bytes
        self.waiting: deque[tuple[Sequence, int, int]] = deque()  # with rows and bytes to replay
        self.count = Counter("headwatch_replays", "Sequences sent again, to another analyzer")
        self.task: asyncio.Task | None = None

    def start(self, sequence: Sequence, row_bytes: int, reason: Reason) -> None:
        if not self.analyzers.queues or sequence.replays >= ATTEMPTS:
            return sequence.fail(reason)
        length = sequence.rewind()
        self.waiting.append((sequence, length, length * row_bytes))
        self.count.inc()
        if not self.task or self.task.done():
            self.task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        while self.waiting:
            while self.analyzers.nbytes > self.max_bytes:
                await asyncio.sleep(POLL_SECONDS)
            batch: list[asyncio.Task] = []
            total = 0
            while self.waiting and (not batch or total + self.waiting[0][2] <= self.max_bytes):
                sequence, length, size = self.waiting.popleft()
                batch.append(asyncio.create_task(_replay(sequence, length)))
                total += size
            await asyncio.wait(batch)


async def _replay(sequence: Sequence, length: int) -> None:
    if sequence.decided:
        return
    shipping = asyncio.ensure_future(sequence.ship_again(length))
    deciding = asyncio.create_task(sequence.wait_until_decided())
    await asyncio.wait([shipping, deciding], return_when=asyncio.FIRST_COMPLETED)
    if shipping.done() and shipping.exception():  # an error of the engine's, which has logged it
        sequence.fail("analyzer_lost")
    shipping.cancel()
    deciding.cancel()
