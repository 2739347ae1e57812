"""Clients that keep a server busy while a test does something to it."""

import itertools
import json
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

import httpx

from tests.support.harness import POISON

BOUND_SECONDS = 150  # for any one request, whatever happens


def prompt(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(10, 500), k=length)


@dataclass
class Answer:
    prompt: list
    max_tokens: int
    tokens: list = field(default_factory=list)
    report: dict | None = None
    error: str | None = None
    disconnected: bool = False
    started: float = field(default_factory=time.monotonic)
    ended: float = 0

    @property
    def outcome(self):
        if self.disconnected:
            return "disconnected"
        return "error" if self.error else self.report["reason"] or self.report["status"]


def ask(url, answer, stream, headers):
    body = {"prompt": answer.prompt, "max_tokens": answer.max_tokens, "stream": stream}
    body |= {"temperature": 0, "ignore_eos": True, "return_monitor": True, "return_token_ids": True}
    options = {"json": body, "headers": headers, "timeout": BOUND_SECONDS}
    try:
        with httpx.stream("POST", f"{url}/v1/completions", **options) as response:
            read(response, answer)
    except (httpx.RemoteProtocolError, httpx.ReadError) as error:
        answer.error, answer.disconnected = repr(error), True
    answer.ended = time.monotonic()
    assert answer.ended - answer.started < BOUND_SECONDS


def read(response, answer):
    """Line by line, so that tokens count even if the connection is then lost."""
    if response.status_code != 200:
        answer.error = response.read().decode()
        assert response.status_code >= 500, answer.error
        return
    for line in response.iter_lines():
        if (text := line.removeprefix("data: ")).startswith("{"):
            payload = json.loads(text)
            answer.error = answer.error or payload.get("error")
            for choice in payload.get("choices", ()):
                answer.tokens += choice["token_ids"] or []
                answer.report = choice.get("monitor")
    assert answer.error or answer.report


@contextmanager
def load(url, lengths, headers=None):
    """A client for each of the output's `lengths`, streaming every other time. Yields answers."""
    answers, stop, numbers = [], threading.Event(), itertools.count()

    def client(max_tokens):
        while not stop.is_set():
            number = next(numbers)
            answer = Answer(prompt(5 + number % 40, number), max_tokens)
            ask(url, answer, bool(number % 2), headers)
            answers.append(answer)
            stop.wait(1 if answer.error else 0)

    with ThreadPoolExecutor(len(lengths)) as threads:
        clients = [threads.submit(client, length) for length in lengths]
        try:
            yield answers
        finally:
            stop.set()
    for each in clients:
        each.result()


def send_unread(port, name, **fields):
    """A request whose response nobody reads. It never draws the tiny model's NaN token.

    The body follows the headers in a packet of its own, as it does from httpx.
    """
    body = json.dumps(
        {"prompt": "Once", "ignore_eos": True, "logit_bias": {POISON: -100}, **fields}
    )
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
    connection.connect(("127.0.0.1", port))
    connection.sendall(
        f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nX-Request-Id: {name}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n".encode()
    )
    time.sleep(0.1)
    connection.sendall(body.encode())
    return connection
