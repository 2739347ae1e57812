"""A replica's calls to the policy actors: updates go in order, as many at once as are waiting."""

import asyncio
import math
import time
from collections.abc import Sized
from contextlib import suppress
from typing import Any

from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from pipelines.actors.calls import await_call
from pipelines.log import logger
from pipelines.messages import Started, Update, Verdict
from serving.refusal import Refusal

SPACING_SECONDS_PER_SEQUENCE, MAX_SPACING_SECONDS = 0.001, 0.02  # between two calls
STARTED_SPACINGS = 20  # news of a start waits for other updates, for up to so many spacings
TIMEOUT_SECONDS = 10
SILENCE_SECONDS = 3  # Serve holds a call to a dead actor until its successor has started
# An idle replica calls this often, so that `answering` stays up to date.
PING_SECONDS, SPARE_PING_SECONDS = 1, 10
ACTOR_AWAY = "A policy actor is away, and with it the reports that were in its memory."


class PolicyActors:
    """A replica sends its sequences to one policy actor, and to the next while that one is away.

    If it spread them over all, each further actor would add as many calls as it takes over.
    """

    def __init__(self, handles: list[Any], running: Sized, rank: int = 0) -> None:
        home = rank % len(handles)
        self.all = [PolicyClient(each, running, n != home) for n, each in enumerate(handles)]
        self.preferred = self.all[home:] + self.all[:home]

    @property
    def answering(self) -> list["PolicyClient"]:
        return [actor for actor in self.preferred if actor.answering]

    def choose(self) -> "PolicyClient":
        return next((actor for actor in self.preferred if actor.answering), self.preferred[0])


class PolicyClient:
    def __init__(self, handle: Any, running: Sized, spare: bool = False) -> None:
        self.handle, self.spare = handle, spare
        self.running = running  # the replica's sequences
        self.waiting: list[tuple[Update, asyncio.Future[Verdict | None]]] = []
        self.last: asyncio.Future[Verdict | None] | None = None  # the answer to the latest update
        self.live: list[str] = []  # the sequences whose leases the next call renews
        self.failed = False  # whether the latest call did
        self.asked_at = math.inf  # when the call that is under way began
        self.stopping = False
        self.wake = asyncio.Event()
        self.task = asyncio.create_task(self._run())

    @property
    def answering(self) -> bool:
        return not self.failed and time.monotonic() - self.asked_at < SILENCE_SECONDS

    @property
    def spacing(self) -> float:
        return min(SPACING_SECONDS_PER_SEQUENCE * len(self.running), MAX_SPACING_SECONDS)

    def send(self, update: Update) -> asyncio.Future[Verdict | None]:
        """Queues the update. The future's result is None if the policy actor does not answer."""
        self.last = asyncio.get_running_loop().create_future()
        self.waiting.append((update, self.last))
        if not isinstance(update, Started):
            self.wake.set()
        elif len(self.waiting) == 1:
            self.last.get_loop().call_later(
                STARTED_SPACINGS * self.spacing, self._wake_for, self.last
            )
        return self.last

    def _wake_for(self, answer: asyncio.Future) -> None:
        if self.waiting and self.waiting[0][1] is answer:
            self.wake.set()

    def renew(self, sequences: list[str]) -> None:
        self.live = sequences
        self.wake.set()

    async def read(self, method: str, *args: Any) -> Any:
        """Calls a method that reads reports, once the updates that were sent before are in them."""
        if after := self.last if self.last and not self.last.done() else None:
            self.wake.set()
        return await self.call(method, *args, after=after)

    async def call(
        self,
        method: str,
        *args: Any,
        seconds: float = TIMEOUT_SECONDS,
        after: asyncio.Future | None = None,
    ) -> Any:
        try:
            async with asyncio.timeout(seconds):
                if after:
                    await asyncio.shield(after)
                return await await_call(getattr(self.handle, method).remote(*args))
        except (OSError, RayActorError, RayServeException):
            raise Refusal(503, ACTOR_AWAY) from None

    async def _run(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    SPARE_PING_SECONDS if self.spare and not self.failed else PING_SECONDS
                ):
                    await self.wake.wait()
            self.wake.clear()
            batch, self.waiting = self.waiting, []
            verdicts = await self._call([update for update, _ in batch])
            for (_, answer), verdict in zip(batch, verdicts, strict=True):
                if not answer.cancelled():
                    answer.set_result(verdict)
            await asyncio.sleep(self.spacing)

    async def _call(self, updates: list[Update]) -> list[Verdict | None]:
        live, self.live = self.live, []
        self.asked_at = time.monotonic()
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                verdicts = await await_call(self.handle.judge.remote(updates, live))
        except Exception as error:
            if not (self.failed or self.stopping):
                logger.warning("The policy actor does not answer: %s", type(error).__name__)
            self.failed = True
            return [None] * len(updates)
        finally:
            self.asked_at = math.inf
        if self.failed:
            logger.warning("The policy actor answers again")
        self.failed = False
        return verdicts
