"""Limits on a replica's open sequences and request bodies, and on how long a client may stall."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from prometheus_client import Counter
from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from pipelines.policy.report import DEFAULT_CLIENT
from serving.clients.keys import CALLER
from serving.refusal import Refusal

MAX_BODY_BYTES = 128 * 2**20
MAX_BODIES_BYTES = 2**30  # of all open requests
MAX_CLIENT_BYTES = 2**28  # of one client's, so that it cannot take all the room
MAX_REQUEST_SEQUENCES = 1024
CLIENT_SECONDS = 60  # how long a client may pause in sending its body, or in reading the response


class Limits:
    def __init__(self, max_sequences: int) -> None:
        self.max_sequences = max_sequences
        self.sequences = 0  # each counts from its admission to its request's last verdict
        self.body_bytes = 0
        self.client_bytes: defaultdict[str, int] = defaultdict(int)
        self.stopping = False
        self.refused = Counter(
            "headwatch_refused", "Requests answered with 429", ["client", "reason"]
        )
        for reason in ("sequences", "bodies", "analyzers"):
            self.refused.labels(DEFAULT_CLIENT, reason)

    def count_refusal(self, reason: str) -> None:
        caller = CALLER.get(None)
        self.refused.labels(caller.name if caller else DEFAULT_CLIENT, reason).inc()

    def overloaded(self, reason: str, message: str) -> Refusal:
        self.count_refusal(reason)
        return Refusal(429, f"{message} Try again shortly.")

    def admit(self, count: int) -> None:
        """Reserves room for `count` sequences, or refuses. Call `release` when they have ended."""
        if count > (most := min(self.max_sequences, MAX_REQUEST_SEQUENCES)):
            message = f"A request may ask for {most} sequences, which is n times its prompts."
            raise Refusal(400, message, "n")
        if self.stopping:
            raise Refusal(503, "The server is stopping.")
        if self.sequences + count > self.max_sequences:
            message = f"The server is at its limit of {self.max_sequences} sequences."
            raise self.overloaded("sequences", message)
        self.sequences += count

    def release(self, count: int) -> None:
        self.sequences -= count

    async def drain(self) -> None:
        self.stopping = True
        while self.sequences:
            await asyncio.sleep(0.05)

    @asynccontextmanager
    async def body(
        self, scope: Scope, receive: Receive, client: str = DEFAULT_CLIENT
    ) -> AsyncIterator[bytes]:
        """The request's body, which counts against the limits while the block runs."""
        request, parts, size = Request(scope, receive), [], 0
        _check_size(int(request.headers.get("content-length", 0)))
        try:
            stream = request.stream()
            while part := await _next_part(stream):
                parts.append(part)
                size += len(part)
                self.body_bytes += len(part)
                self.client_bytes[client] += len(part)
                _check_size(size)
                if self.body_bytes > MAX_BODIES_BYTES:
                    message = f"The open requests hold over {MAX_BODIES_BYTES >> 20} MiB."
                    raise self.overloaded("bodies", message)
                if client != DEFAULT_CLIENT and self.client_bytes[client] > MAX_CLIENT_BYTES:
                    message = f"This client's open requests hold over {MAX_CLIENT_BYTES >> 20} MiB."
                    raise self.overloaded("bodies", message)
            parts = [b"".join(parts)]  # which frees the parts, so that the body is held only once
            yield parts[0]
        finally:
            self.body_bytes -= size
            self.client_bytes[client] -= size


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise Refusal(413, f"The request is larger than the limit of {MAX_BODY_BYTES >> 20} MiB.")


async def _next_part(stream: AsyncIterator[bytes]) -> bytes:
    try:
        async with asyncio.timeout(CLIENT_SECONDS):
            return await anext(stream)
    except TimeoutError:
        raise Refusal(408, f"Nothing of the request came for {CLIENT_SECONDS} s.") from None


@asynccontextmanager
async def sending_in_time(send: Send) -> AsyncIterator[Send]:
    """A client that has stopped reading counts as gone. A timer for each token would be slow."""
    loop, since = asyncio.get_running_loop(), math.inf

    async def noting_time(message: Message) -> None:
        nonlocal since
        since = time.monotonic()
        await send(message)
        since = math.inf

    async def watch() -> None:
        while (left := since + CLIENT_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(min(left, CLIENT_SECONDS))
        limit.reschedule(loop.time())

    watching = loop.create_task(watch())
    try:
        async with asyncio.timeout(None) as limit:
            yield noting_time
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
