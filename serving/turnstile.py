"""ASGI middleware that lets a burst of requests in one by one, so that the engine starts at once.

A request takes the event loop some 2 ms, over several of its rounds. Requests that begin together
stay in step, and keep the interpreter's lock from the threads that prepare their prompts. The first
would so reach the engine only with the last, and the GPU idle until then.
"""

import asyncio
from collections.abc import Container
from contextlib import suppress

from starlette._utils import get_route_path
from starlette.types import ASGIApp, Receive, Scope, Send

PATIENCE_SECONDS = 0.005  # for each request ahead, which may be slow to arrive or to tokenize
MAX_WAIT_SECONDS = 0.25  # by then the engine has enough to do
THROUGH = "headwatch.through"  # a key added to the scope: an event to set at the engine


class Turnstile:
    """A POST to one of `paths` waits until the one before has reached the engine, or has ended."""

    def __init__(self, app: ASGIApp, paths: Container[str]) -> None:
        self.app = app
        self.paths = paths
        self.last = asyncio.Event()
        self.last.set()
        self.waiting = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or get_route_path(scope) not in self.paths:
            return await self.app(scope, receive, send)
        ahead, own = self.last, asyncio.Event()
        self.last = scope[THROUGH] = own
        try:
            await self._wait(ahead)
            await self.app(scope, receive, send)
        finally:
            own.set()

    async def _wait(self, ahead: asyncio.Event) -> None:
        self.waiting += 1
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(self.waiting * PATIENCE_SECONDS, MAX_WAIT_SECONDS)):
                    await ahead.wait()
        finally:
            self.waiting -= 1
