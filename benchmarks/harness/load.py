"""Starts a server, and keeps a number of streams busy with random prompts."""

import asyncio
import gc
import json
import os
import random
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from serving.embedded.ports import free_ports

STOCK = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
HEADWATCH = (sys.executable, "-m", "serving", "serve")
TOKENS = range(1000, 30000)  # in any model's vocabulary, and no special tokens


@dataclass
class Load:
    streams: int
    shared: int  # tokens at the start of every prompt
    prompt: int  # after those
    output: int
    staggered: bool = False  # each stream begins with one more request, of a length of its own

    @classmethod
    def parse(cls, text: str) -> "Load":
        if not (match := re.fullmatch(r"(\d+)x(?:(\d+)\+)?(\d+):(\d+)(~?)", text)):
            raise ValueError(text)
        streams, shared, prompt, output = map(int, match.groups("0")[:4])
        return cls(streams, shared, prompt, output, bool(match[5]))

    def __str__(self) -> str:
        shared = f"{self.shared}+" * bool(self.shared)
        return f"{self.streams}x{shared}{self.prompt}:{self.output}{'~' * self.staggered}"

    def outputs(self, rounds: int) -> list[int]:
        """The length of each answer, the last to be asked for first."""
        firsts = [-(-self.output * (n + 1) // self.streams) for n in range(self.streams)]
        return [self.output] * self.streams * rounds + firsts * self.staggered


@dataclass
class Run:
    rate: float  # output tokens a second, by the server's own count of each response
    arrivals: list[list[float]]  # for each request, when its data came, in seconds from its start


@contextmanager
def server(command: list[str], env: dict[str, str] | None = None) -> Iterator[str]:
    (port,) = free_ports(1)
    command = [*command, "--host=127.0.0.1", f"--port={port}"]
    state = TemporaryDirectory()  # for the default store, which would stay in the user's folder
    env = (env or dict(os.environ)) | {"XDG_STATE_HOME": state.name}
    process = subprocess.Popen(command, stdout=sys.stderr, env=env)
    try:
        url = f"http://127.0.0.1:{port}"
        while not _healthy(url):
            if process.poll() is not None:
                sys.exit(f"{' '.join(command)} ended before it was ready")
            time.sleep(0.5)
        yield url
    finally:
        process.terminate()
        process.wait()
        state.cleanup()


@contextmanager
def side_by_side(servers: dict[object, AbstractContextManager]) -> Iterator[dict]:
    """Start them all at once."""
    with ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            each = threads.map(stack.enter_context, servers.values())
        yield dict(zip(servers, each, strict=True))


def _healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


def scrape(url: str) -> list[Sample]:
    page = httpx.get(f"{url}/metrics", timeout=30).text
    return [s for family in text_string_to_metric_families(page) for s in family.samples]


def scrape_when_idle(port: int) -> list[Sample]:
    """Headwatch's metrics, once no sequence waits for a verdict."""
    while True:
        samples = scrape(f"http://127.0.0.1:{port}")
        if [s.value for s in samples if s.name == "headwatch_live_sequences"] == [0]:
            time.sleep(0.1)  # for the policy actor to count the last of them
            return scrape(f"http://127.0.0.1:{port}")
        time.sleep(0.2)


def drive(url: str, load: Load, rounds: int, seed: object, fields: Sequence[dict] = ({},)) -> Run:
    """Each stream sends its next request when the last ends. Requests take `fields` in turn."""
    draw, prefix = random.Random(f"{load} {seed}"), random.Random(0).choices(TOKENS, k=load.shared)
    outputs = load.outputs(rounds)
    prompts = [prefix + draw.choices(TOKENS, k=load.prompt) for _ in outputs]
    options = {"ignore_eos": True, "temperature": 0, "stream": True}
    options["stream_options"] = {"include_usage": True}
    arrivals: list[list[float]] = []

    async def stream(session: aiohttp.ClientSession) -> None:
        while prompts:
            body = {"prompt": prompts.pop(), "max_tokens": outputs[len(prompts)], **options}
            body |= fields[len(prompts) % len(fields)]
            times, parts, started = [], [], time.perf_counter()
            async with session.post(f"{url}/v1/completions", json=body) as response:
                async for part in response.content.iter_any():
                    times.append(time.perf_counter() - started)
                    parts.append(part)
            *_, last, _done = b"".join(parts).strip().split(b"\n\n")
            usage = json.loads(last.removeprefix(b"data: "))["usage"]
            if usage["completion_tokens"] != body["max_tokens"]:
                sys.exit(f"a response ended after {usage['completion_tokens']} tokens")
            arrivals.append(times)

    async def run() -> float:
        connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(
            connector=connector, timeout=patient, raise_for_status=True
        ) as session:
            started = time.perf_counter()
            await asyncio.gather(*(stream(session) for _ in range(load.streams)))
            return time.perf_counter() - started

    gc.freeze()  # or collecting this program's own imports would stall a run at random
    seconds = asyncio.run(run())
    return Run(sum(outputs) / seconds, arrivals)
