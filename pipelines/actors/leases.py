"""Frees what an actor holds for sequences whose replica is gone, or has moved them elsewhere."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable

RENEW_SECONDS = 4  # a replica names its live sequences at least this often
MISSED_RENEWALS = 5


class Leases:
    """Calls `expire` with the sequences that no replica has renewed for MISSED_RENEWALS rounds.

    It counts rounds and not seconds, so that a pause of this process expires nothing.
    """

    def __init__(self, expire: Callable[[set[str]], object]) -> None:
        self.expire = expire  # it also gets the sequences that have ended normally
        self.rounds: deque[set[str]] = deque(set() for _ in range(MISSED_RENEWALS))
        self.task: asyncio.Task | None = None

    def renew(self, sequences: Iterable[str]) -> None:
        self.rounds[-1].update(sequences)
        self.task = self.task or asyncio.create_task(self._run())

    def next_round(self) -> None:
        self.expire(self.rounds.popleft().difference(*self.rounds))
        self.rounds.append(set())

    async def _run(self) -> None:
        while True:
            await asyncio.sleep(RENEW_SECONDS)
            self.next_round()
