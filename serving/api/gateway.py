"""ASGI middleware before vLLM's routes: checks keys, and allows what is watched or harmless."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

from opentelemetry.trace import Tracer
from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from serving.api.body import BodyReader, check_id_headers
from serving.api.editor import ResponseEditor
from serving.api.fields import read_fields
from serving.api.inspector import PAGES
from serving.api.keys import Keys
from serving.api.limits import Limits, sending_in_time
from serving.api.monitor import add_reports
from serving.api.request import CURRENT, WatchedRequest
from serving.attention.options import AttentionSupport
from serving.attention.responses import EntryWriter, add_texts
from serving.refusal import Refusal, with_anthropic_errors
from serving.relay.relay import Relay
from serving.settings.live_policy import LivePolicy

ENFORCEABLE = {  # the routes whose responses can show a block
    "/v1/chat/completions",
    "/v1/chat/completions/batch",
    "/v1/completions",
    "/v1/responses",
    "/v1/messages",
    "/invocations",
}
GENERATING = {*ENFORCEABLE, "/cohere/v2/chat", "/inference/v1/generate"}
TOKENIZING = ("/tokenize", "/detokenize")
HARMLESS = re.compile(  # the routes that generate nothing, and so need no watching
    r"/(ping|version|load|metrics|tokenize|detokenize|tokenizer_info|monitor/.*"
    r"|docs|redoc|openapi\.json|static/.*|v1/models|v1/messages/count_tokens"
    r"|v1/responses/[^/]+(/cancel)?|v1/(chat/)?completions/(de)?render)",
    re.DOTALL,
)


@dataclass(eq=False, repr=False)
class Gateway:
    app: ASGIApp
    keys: Keys
    limits: Limits
    reader: BodyReader
    policy: LivePolicy
    relay: Relay
    tracer: Tracer
    model: str
    attention_support: AttentionSupport

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, send = get_route_path(scope), with_anthropic_errors(scope, send)
        try:
            if path == "/health":
                if self.policy.current.blocks_unchecked and (part := self.relay.missing_part):
                    raise Refusal(503, f"There is no {part}, and the policy blocks without one.")
                return await self.app(scope, receive, send)
            if path in PAGES and scope["method"] == "GET":  # the inspector's files hold no data
                return await self.app(scope, receive, send)
            self.keys.require_caller(scope)
            check_id_headers(Headers(scope=scope))
            watched = path in GENERATING and scope["method"] == "POST"
            if not watched:
                self._admit_unwatched(path, scope)
            async with self.limits.body(scope, receive) as body, sending_in_time(send) as respond:
                unread: list[Message] = [{"type": "http.request", "body": body}]

                async def reread() -> Message:  # the route gets the body that was read above
                    return unread.pop() if unread else await receive()

                data = self.reader.read(body, path)
                if path in TOKENIZING and data.get("return_texts"):
                    tokenizer = scope["app"].state.engine_client.renderer.tokenizer
                    respond = ResponseEditor(respond, partial(add_texts, tokenizer, data))
                route = partial(self._watch, path, data) if watched else self.app
                await route(scope, reread, respond)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            pass

    def _admit_unwatched(self, path: str, scope: Scope) -> None:
        if path.startswith("/monitor/"):
            self.keys.require_operator(scope, "/monitor")
        exists = (route.matches(scope)[0] == Match.FULL for route in scope["app"].routes)
        if not HARMLESS.fullmatch(path) and any(exists):
            raise Refusal(400, f"Headwatch cannot watch {path}, and so does not serve it.")

    async def _watch(
        self, path: str, data: dict[str, Any], scope: Scope, receive: Receive, send: Send
    ) -> None:
        policy = self.policy.current
        fields, attention_fields = read_fields(data, path, policy)
        if wanted := "return_monitor" if fields.return_monitor else attention_fields.wanted:
            self.keys.require_operator(scope, wanted)
        if policy.enforces and path not in ENFORCEABLE:
            raise Refusal(400, f"{path} cannot show a block, and is not served in enforce mode.")
        if policy.enforces and not await self.relay.wait_for_room(policy.timeout_seconds):
            raise self.limits.overloaded("analyzers", "The analyzers are behind.")
        attention = self.attention_support.resolve(attention_fields, policy)
        sequences = fields.count_sequences(path)
        self.limits.admit(sequences)
        options = fields, policy, self.policy.profile, attention, bool(self.relay.recorder)
        request = WatchedRequest(scope, self.tracer, self.model, *options)
        # As in SGLang, an unstreamed completion has `attention_tokens` even if it asks for none.
        has_field = self.attention_support.settings.offers_attention_tokens and not fields.stream
        if attention.entry_options or (has_field and path == "/v1/completions"):
            entries = EntryWriter(request.sequences, request.verdicts)
            send = ResponseEditor(send, entries.add, entries.chunks)
        if fields.return_monitor:
            send = ResponseEditor(send, partial(add_reports, request))
        if policy.enforces and path == "/v1/messages":
            send = ResponseEditor(send, request.set_stop_reason)
        status = None

        async def send_noting_status(message: Message) -> None:
            nonlocal status
            status = status or message["status"]
            await send(message)

        token = CURRENT.set(request)
        try:
            await self.app(scope, receive, send_noting_status)
        except ClientDisconnect:
            pass
        except Exception:
            status = 500
            raise
        finally:
            CURRENT.reset(token)
            background = None
            if fields.background and path == "/v1/responses":
                running = scope["app"].state.openai_serving_responses.background_tasks
                background = running.get(request.response_id)
            closing = request.close(status, background)
            closing.add_done_callback(lambda _: self.limits.release(sequences))
