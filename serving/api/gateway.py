"""ASGI middleware before vLLM's routes: checks keys, and allows what is watched or harmless."""

import re
from dataclasses import dataclass
from functools import partial

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.api.admission import Admission
from serving.api.answering import GENERATING, Answering
from serving.api.body import SCANNING, BodyReader, check_id_headers, replaying
from serving.api.editor import ResponseEditor
from serving.api.limits import sending_in_time
from serving.attention.options import AttentionSupport
from serving.attention.responses import add_texts
from serving.clients.keys import CALLER, Caller, Keys
from serving.clients.quotas import OverQuota
from serving.monitor.inspector import PAGES
from serving.refusal import Refusal, with_anthropic_errors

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
    reader: BodyReader
    admission: Admission
    attention_support: AttentionSupport

    def __post_init__(self) -> None:
        self.answer = Answering(self.app, self.keys, self.admission, self.attention_support)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            return await send({"type": "websocket.close"})
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        path, send = get_route_path(scope), with_anthropic_errors(scope, send)
        policy, limits = self.admission.policy, self.admission.limits
        try:
            if path == "/health":
                if policy.current.blocks_unchecked and (part := self.admission.relay.missing_part):
                    raise Refusal(503, f"There is no {part}, and the policy blocks without one.")
                return await self.app(scope, receive, send)
            if path in PAGES and scope["method"] == "GET":  # the inspector's files hold no data
                return await self.app(scope, receive, send)
            CALLER.set(caller := self.keys.identify(scope, policy.current))
            check_id_headers(Headers(scope=scope))
            generates = path in GENERATING and scope["method"] == "POST"
            if not generates:
                self._admit_other(path, scope, caller)
            if generates or path in SCANNING:  # before its body has cost anything
                self.admission.quotas_of(caller).check(caller.client)
            async with (
                limits.body(scope, receive, caller.name) as body,
                sending_in_time(send) as respond,
            ):
                data = self.reader.read(body, path)
                if generates:
                    return await self.answer(path, body, data, scope, receive, respond)
                if path in TOKENIZING and data.get("return_texts"):
                    tokenizer = scope["app"].state.engine_client.renderer.tokenizer
                    respond = ResponseEditor(respond, partial(add_texts, tokenizer, data))
                await self.app(scope, replaying(body, receive), respond)
        except Refusal as refusal:
            if isinstance(refusal, OverQuota):
                limits.count_refusal(refusal.reason)
            await refusal.response()(scope, receive, send)
        except ClientDisconnect:
            pass

    def _admit_other(self, path: str, scope: Scope, caller: Caller) -> None:
        if path in SCANNING:
            if not (caller.is_operator or caller.policy.annotate):  # an attacker could try variants
                raise Refusal(
                    403, f"{path} needs the operator key, or `annotate: true` in the policy."
                )
            return
        if path.startswith("/monitor/"):
            self.keys.require_operator(caller, "/monitor")
        if caller.client and path.startswith("/metrics"):  # which name the other clients
            self.keys.require_operator(caller, "/metrics")
        exists = (route.matches(scope)[0] == Match.FULL for route in scope["app"].routes)
        if not HARMLESS.fullmatch(path) and any(exists):
            raise Refusal(400, f"Headwatch cannot watch {path}, and so does not serve it.")
