"""Stands in for a hosted model on loopback, with OpenAI's routes and Anthropic's."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ANSWER = "On Thursday."


def chat(body):
    """Calls the first tool, unless the conversation has a result already."""
    message, reason = {"role": "assistant", "content": ANSWER}, "stop"
    if body.get("tools") and all(each["role"] != "tool" for each in body["messages"]):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": "{}"}
        call = {"index": 0, "id": "call_1", "type": "function", "function": function}
        message, reason = message | {"content": None, "tool_calls": [call]}, "tool_calls"
    kind, key = ("chat.completion", "message")
    if body.get("stream"):
        kind, key = "chat.completion.chunk", "delta"
    choice = {"index": 0, key: message, "finish_reason": reason}
    return {"object": kind, "created": 1, "choices": [choice]}


def responses(_):
    content = [{"type": "output_text", "text": ANSWER, "annotations": []}]
    message = {"type": "message", "id": "m", "role": "assistant", "status": "completed"}
    output = [message | {"content": content}]
    return {"object": "response", "created_at": 1, "status": "completed", "output": output}


def messages(_):
    message = {"type": "message", "role": "assistant", "stop_reason": "end_turn"}
    usage = {"input_tokens": 1, "output_tokens": 1}
    return message | {"content": [{"type": "text", "text": ANSWER}], "usage": usage}


ROUTES = {"/v1/chat/completions": chat, "/v1/responses": responses, "/v1/messages": messages}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if not (route := ROUTES.get(self.path)):
            return self.refuse()
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.bodies.append(body)
        text, kind = (
            json.dumps({"id": "1", "model": body["model"]} | route(body)),
            "application/json",
        )
        if body.get("stream"):
            text, kind = f"data: {text}\n\ndata: [DONE]\n\n", "text/event-stream"
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def refuse(self):
        self.server.strays.append(self.requestline)
        self.send_error(403)

    do_CONNECT = do_GET = refuse

    def log_message(self, *_):
        pass


@contextmanager
def hosted_model():
    """Its `environment` also makes it the HTTP proxy, so that any other call is in `strays`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url, server.bodies, server.strays = f"http://127.0.0.1:{server.server_port}", [], []
        server.environment = {
            **{"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none"},
            **{"ANTHROPIC_API_BASE": url, "ANTHROPIC_API_KEY": "none"},
            **{"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1"},
            "AIOHTTP_TRUST_ENV": "True",  # or LiteLLM would not use the proxy
        }
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
