"""Changes to a route's JSON response, or to each event of its stream, as it is sent."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import orjson
from starlette.datastructures import MutableHeaders
from starlette.types import Message, Send


@dataclass(eq=False, repr=False)
class ResponseEditor:
    """An ASGI `send` that edits the payloads of a successful response before it passes them on."""

    send: Send
    edit: Callable[[Any, bool], Awaitable[None]]  # changes a payload in place; True if streamed
    follow: Callable[[Any], Awaitable[list[Any]]] | None = None  # gives events to send after one
    needed: Callable[[], bool] = lambda: True  # until it is, payloads are not even parsed
    start: Message = field(default_factory=dict)  # the status and headers
    streamed: bool = False
    unsent: bytes = b""  # the body so far, or in a stream the incomplete last event

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.start = message
            kind = MutableHeaders(scope=message).get("content-type", "")
            self.streamed = kind.startswith("text/event-stream")
            if self.streamed or message["status"] != 200:
                await self.send(message)
            return
        if self.start["status"] != 200:
            return await self.send(message)
        part = message.get("body", b"")
        if self.streamed and not self.unsent and part.endswith(b"\n\n") and not self.needed():
            return await self.send(message)
        self.unsent += part
        if self.streamed:
            *events, self.unsent = self.unsent.split(b"\n\n")
            for event in events:
                await self._send_event(event)
            if not message.get("more_body"):
                await self.send({**message, "body": self.unsent})
        elif not message.get("more_body"):
            # vLLM answers a client that has left with an empty 200.
            if (body := self.unsent) and self.needed():
                await self.edit(payload := orjson.loads(body), False)
                body = orjson.dumps(payload)
            MutableHeaders(scope=self.start)["content-length"] = str(len(body))
            await self.send(self.start)
            await self.send({**message, "body": body})

    async def _send_event(self, event: bytes) -> None:
        name, marker, data = event.partition(b"data: ")
        if not (data.startswith(b"{") and self.needed()):
            return await self._send_text(event)
        await self.edit(payload := orjson.loads(data), True)
        await self._send_text(name + marker + orjson.dumps(payload))
        for following in await self.follow(payload) if self.follow else ():
            await self._send_text(marker + orjson.dumps(following))

    async def _send_text(self, event: bytes) -> None:
        await self.send({"type": "http.response.body", "body": event + b"\n\n", "more_body": True})
