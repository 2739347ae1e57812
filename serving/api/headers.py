"""ASGI middleware that refuses the headers on which Serve's HTTP servers, before the gateway, fail.

Serve imports `middlewares` by the name in RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH.
"""

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send

from serving.refusal import Refusal, with_anthropic_errors

DECODED = (b"x-request-", b"x-session-id", b"serve-", b"trace")  # prefixes of those Serve decodes


class Utf8Headers:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for name, value in scope["headers"] if scope["type"] == "http" else ():
            if name.replace(b"_", b"-").startswith(DECODED) and not _is_utf8(value):
                refusal = Refusal(400, f"The header {name.decode('latin-1')} is not UTF-8.")
                return await refusal.response()(scope, receive, with_anthropic_errors(scope, send))
        await self.app(scope, receive, send)


def middlewares() -> list[Middleware]:
    return [Middleware(Utf8Headers)]


def _is_utf8(value: bytes) -> bool:
    return value.decode(errors="ignore").encode() == value
