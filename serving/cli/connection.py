"""The server that `run` and `scan` talk to: the one at --url, or else one of their own."""

import os
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx
from pydantic import SecretStr

from pipelines.errors import UserError
from pipelines.store.address import NONE
from serving.cli.arguments import read_settings
from serving.cli.launch import launch, url
from serving.console import printable
from serving.embedded.ports import free_ports
from serving.settings.model import KEYS, NAMES
from serving.settings.sources import load_settings

BUSY_SECONDS = 300  # how long one request waits for a server that answers 429
LOCAL_HOSTS = ("127.0.0.1", "localhost", "::1")  # which no proxy is asked for
KEY_CURE = " Give the key as --operator-key, or in HEADWATCH_OPERATOR_KEY."


class TooLarge(UserError):
    """The server or its proxy answered 413. A smaller request may still pass."""


class Connection:
    def __init__(self, address: str, keys: tuple[SecretStr, ...]) -> None:
        """Requests carry the first of `keys`."""
        self.address = address if "://" in address else f"http://{address}"
        self.headers = {"Authorization": f"Bearer {keys[0].get_secret_value()}"} if keys else {}

    def post(self, route: str, body: dict[str, Any]) -> Any:
        """The JSON of the answer. Any failure is a `UserError`."""
        response = self._send_when_free(route, body)
        if (status := response.status_code) == 413:
            raise TooLarge(f"the request is too large for {self.address}")
        with self.reading(f"status {status}"):
            if response.is_success:
                return response.json()
            cause = printable(response.json()["error"]["message"])
        raise UserError(f"the request was refused: {cause}{KEY_CURE * (status in (401, 403))}")

    @contextmanager
    def reading(self, what: str) -> Iterator[None]:
        """For a block that takes an answer apart. `what` describes one of another shape."""
        try:
            yield
        except (ValueError, LookupError, TypeError):
            raise UserError(f"{self.address} answered with {what}; is it a Headwatch?") from None

    def _send_when_free(self, route: str, body: dict[str, Any]) -> httpx.Response:
        waited = 0
        while (response := self._send(route, body)).status_code == 429:
            asked = response.headers.get("Retry-After", "")
            pause = max(1, int(asked)) if asked.isdecimal() else 1
            if waited + pause > BUSY_SECONDS:
                raise UserError(f"{self.address} stays busy for over {BUSY_SECONDS} s: try later")
            if not waited:
                print("The server is busy. Waiting for it...", file=sys.stderr, flush=True)
            time.sleep(pause)
            waited += pause
        return response

    def _send(self, route: str, body: dict[str, Any]) -> httpx.Response:
        try:
            return httpx.post(
                self.address.rstrip("/").removesuffix("/v1") + route,
                json=body,
                headers=self.headers,
                timeout=httpx.Timeout(None, connect=10),
                trust_env=httpx.URL(self.address).host not in LOCAL_HOSTS,
            )
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            cure = "is `headwatch serve` running?"
            raise UserError(f"cannot reach {self.address}: {error}; {cure}") from None


@contextmanager
def connect(args: Namespace, scans: bool = False) -> Iterator[Connection]:
    """With `scans`, a server of our own starts only if a rule can fire on a document."""
    if args.url is not None:
        yield _running_server(args, () if scans else ("model",))
        return
    settings = read_settings(args)
    # Free ports unless some are given, as a running server may have the default ones.
    ports = zip(("port", "metrics_port"), free_ports(2), strict=True)
    changes: dict[str, Any] = {n: port for n, port in ports if n not in settings.model_fields_set}
    changes["vllm_flags"] = ("--no-use-tqdm-on-load", *settings.vllm_flags)
    changes["store"] = settings.store or SecretStr(NONE)  # each port would leave a file behind
    locked = settings.api_key or settings.policy  # which may have clients
    if locked and not settings.operator_key:  # which alone opens reports and scans
        changes["operator_key"] = (SecretStr(secrets.token_hex()),)
    settings = settings.model_copy(update=changes)
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    with launch(settings, scans):
        yield Connection(url(settings.host, settings.port), settings.operator_key)


def _running_server(args: Namespace, sent: tuple[str, ...]) -> Connection:
    """`sent` names the settings that go into the request."""
    if not args.url:
        raise UserError("--url is empty: give a server's address, or remove the flag")
    keys = load_settings({name: getattr(args, name) for name in KEYS})
    given = [n for n in NAMES if n not in (*sent, *KEYS) and getattr(args, n, None) is not None]
    if flags := [f"--{name.replace('_', '-')}" for name in given] + args.vllm_flags:
        raise UserError(f"{flags[0]} cannot change the server at --url: give it to `serve`")
    return Connection(args.url, keys.operator_key + keys.api_key)
