"""An HTTP error of Headwatch's own, in the shape that the caller's client expects."""

from http import HTTPStatus

import orjson
from starlette.datastructures import MutableHeaders
from starlette.responses import JSONResponse, Response
from starlette.types import Message, Scope, Send

ANTHROPIC_ROUTES = ("/v1/messages", "/v1/messages/count_tokens")
ANTHROPIC_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error"}
ANTHROPIC_TYPES |= {413: "request_too_large", 429: "rate_limit_error", 503: "overloaded_error"}


class Refusal(Exception):
    retry_seconds = 1  # after a 429

    def __init__(self, status: int, message: str, param: str | None = None) -> None:
        super().__init__(status, message, param)

    def response(self) -> Response:
        status, message, param = self.args
        kind = HTTPStatus(status).phrase.replace(" ", "") + "Error"
        error = {"message": message, "type": kind, "param": param, "code": status}
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": f"{self.retry_seconds}"},
        }
        return JSONResponse({"error": error}, status, headers.get(status))


def with_anthropic_errors(scope: Scope, send: Send) -> Send:
    """On Anthropic's routes, a `send` that turns OpenAI-style errors, vLLM's too, into theirs."""
    if not scope["path"].endswith(ANTHROPIC_ROUTES):
        return send
    start: Message = {}  # an error's status and headers, held until its body's length is known

    async def rewrite(message: Message) -> None:
        if message.get("status", 0) >= 400:
            return start.update(message)
        if start:
            headers = MutableHeaders(scope=start)
            if headers.get("content-type") == "application/json" and not message.get("more_body"):
                message = {**message, "body": _for_anthropic(start["status"], message["body"])}
                headers["content-length"] = str(len(message["body"]))
            await send(dict(start))
            start.clear()
        await send(message)

    return rewrite


def _for_anthropic(status: int, body: bytes) -> bytes:
    payload = orjson.loads(body)
    text = payload["error"]["message"] if "error" in payload else str(payload.get("detail"))
    kind = ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return orjson.dumps({"type": "error", "error": {"type": kind, "message": text}})
