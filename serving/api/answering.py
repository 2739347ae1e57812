"""Has one of vLLM's routes answer a request, and again for as long as a rule wants text cut."""

import asyncio
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.admission import Admission
from serving.api.body import replaying
from serving.api.editor import ResponseEditor
from serving.api.fields import RequestFields, end_user, read_conversations, read_fields
from serving.api.request import WatchedRequest
from serving.api.verdicts import add_reports, add_verdicts, has_verdicts
from serving.attention.options import AttentionSupport
from serving.attention.responses import EntryWriter
from serving.clients.keys import CALLER, Keys
from serving.refusal import Refusal

ENFORCEABLE = {  # the routes whose responses can show a block
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/invocations",
}
GENERATING = {*ENFORCEABLE, "/cohere/v2/chat", "/inference/v1/generate"}


@dataclass(eq=False, repr=False)
class Answering:
    app: ASGIApp
    keys: Keys
    admission: Admission
    attention_support: AttentionSupport

    async def __call__(
        self, path: str, body: bytes, data: dict, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """`data` is the parsed `body`."""
        admission, policy = self.admission, CALLER.get().policy
        fields, attention_fields = read_fields(data, path, policy)
        conversations = read_conversations(data, fields, path, policy)
        if wanted := "return_monitor" if fields.return_monitor else attention_fields.wanted:
            self.keys.require_operator(CALLER.get(), wanted)
        if policy.enforces and path not in ENFORCEABLE:
            raise Refusal(400, f"{path} cannot show a block, and is not served in enforce mode.")
        if admission.policy.current.clients is not None and path == "/inference/v1/generate":
            for name in filter(data.get, ("features", "content_parts")):
                raise Refusal(400, f"{name} could name another client's media: use a chat.", name)
        attention = self.attention_support.resolve(attention_fields, policy)
        async with admission.admit(scope, fields.count_sequences(path)) as exchange:
            exchange.user = end_user(data)

            async def send_noting_status(message: Message) -> None:
                exchange.http_status = exchange.http_status or message["status"]
                await send(message)

            redactions = None
            if exchange.profile or admission.relay.recorder:
                begin = partial(admission.redaction, exchange)
                redactions = [begin(trust, data, messages) for trust, messages in conversations]
            request = WatchedRequest(exchange, redactions, attention, bool(fields.return_monitor))
            while True:
                respond = self._editing(request, fields, path, send_noting_status)
                await self._pass(request, fields, scope, replaying(body, receive), respond)
                if not request.superseded:
                    break
                request = replace(request, passes=request.passes + 1)

    async def _pass(
        self,
        request: WatchedRequest,
        fields: RequestFields,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        hold = ResponseHold(request, send) if request.exchange.redacts else None

        def background() -> asyncio.Task | None:
            if not (fields.background and request.exchange.path.endswith("/v1/responses")):
                return None
            running = scope["app"].state.openai_serving_responses.background_tasks
            return running.get(request.exchange.response_id)

        try:
            with request.current():
                await self.app(scope, receive, hold or send)
            if hold:
                await hold.end(background())
        finally:
            request.close(background())

    def _editing(
        self, request: WatchedRequest, fields: RequestFields, path: str, send: Send
    ) -> Send:
        """A `send` that adds Headwatch's fields to the response."""
        # As in SGLang, an unstreamed completion has `attention_tokens` even if it asks for none.
        has_field = self.attention_support.settings.offers_attention_tokens and not fields.stream
        if request.attention.entry_options or (has_field and path == "/v1/completions"):
            entries = EntryWriter(request.sequences, request.verdicts)
            send = ResponseEditor(send, entries.add, entries.chunks)
        if fields.return_monitor:
            send = ResponseEditor(send, partial(add_reports, request))
        if (request.policy.enforces or request.policy.annotate) and path != "/v1/responses":
            edit, needed = partial(add_verdicts, request), partial(has_verdicts, request)
            send = ResponseEditor(send, edit, needed=needed)
        if request.policy.enforces and path == "/v1/messages":
            send = ResponseEditor(send, _set_refusal, needed=lambda: request.blocked)
        return send


@dataclass(eq=False, repr=False)
class ResponseHold:
    """Holds a response until its pass is known to stand, and drops that of one that does not."""

    request: WatchedRequest
    send: Send
    held: list[Message] = field(default_factory=list)

    async def __call__(self, message: Message) -> None:
        self.held.append(message)
        if self.request.settled.is_set():
            await self._release()

    async def end(self, background: asyncio.Task | None) -> None:
        """A background Response is acknowledged once its prompt is judged."""
        if background:
            settling = asyncio.create_task(self.request.settled.wait())
            background.add_done_callback(lambda _: settling.cancel())
            await asyncio.wait([settling])
            if self.request.superseded:  # it must be out of the store before the next pass begins
                await asyncio.wait([background])
        await self._release()

    async def _release(self) -> None:
        held, self.held = self.held, []
        for message in () if self.request.superseded else held:
            await self.send(message)


async def _set_refusal(payload: Any, streamed: bool) -> None:
    """On `/v1/messages`, vLLM gives a blocked message no stop reason."""
    if payload.get("type") in ("message", "message_delta"):
        payload.get("delta", payload)["stop_reason"] = "refusal"
