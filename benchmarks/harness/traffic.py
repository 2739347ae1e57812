"""Traffic as agents and chats send it, and the client that sends it to /v1/chat/completions.

Texts are random words of one token each. So only what a load repeats is in the prefix cache, and
every answer is generated to its full length.
"""

import asyncio
import gc
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

import aiohttp
import orjson

Chat = list[dict[str, str]]
Ask = Callable[[Chat, int], Awaitable[None]]


class Writer:
    def __init__(self, words: list[str], seed: str) -> None:
        self.words, self.draw = words, random.Random(seed)

    def __call__(self, role: str, tokens: int) -> dict[str, str]:
        message = {"role": role, "content": " ".join(self.draw.choices(self.words, k=tokens))}
        return message | {"tool_call_id": "call"} if role == "tool" else message


class Script(NamedTuple):
    """The requests of each client, which sends the next when its last has been answered."""

    clients: list[list[tuple[Chat, int]]]  # each request with the length of its answer
    stagger_seconds: float = 0  # between the starts of two clients


@dataclass(frozen=True)
class Streams:
    """Clients take unrelated prompts from one list."""

    count: int
    prompt: int
    output: int
    rounds: int
    spread: float = 0  # the answers' lengths differ by up to this share

    def histories(self, old: Writer) -> list[Chat]:
        return []

    def script(self, histories: list[Chat], new: Writer, lengths: random.Random) -> Script:
        shares = [
            lengths.uniform(-self.spread, self.spread) for _ in range(self.count * self.rounds)
        ]
        outputs = [max(1, round(self.output * (1 + share))) for share in shares]
        return Script([[([new("user", self.prompt)], output) for output in outputs]] * self.count)


@dataclass(frozen=True)
class Agents:
    """Each has a history of its own. A turn adds an answer of 64 tokens and a result of 400."""

    count: int
    history: int
    turns: int = 6

    def histories(self, old: Writer) -> list[Chat]:
        return [[old("user", 50), old("tool", self.history)] for _ in range(self.count)]

    def script(self, histories: list[Chat], new: Writer, lengths: random.Random) -> Script:
        def turns(chat: Chat) -> list[tuple[Chat, int]]:
            added = [m for _ in range(self.turns) for m in (new("assistant", 64), new("tool", 400))]
            return [(chat + added[: 2 * turn + 2], 64) for turn in range(self.turns)]

        return Script([*map(turns, histories)], 0.03)


@dataclass(frozen=True)
class Document:
    """Short questions on one long document. The first is not timed, as it computes that."""

    length: int
    questions: int = 4

    def histories(self, old: Writer) -> list[Chat]:
        return [[old("tool", self.length), old("user", 20)]]

    def script(self, histories: list[Chat], new: Writer, lengths: random.Random) -> Script:
        ((document, _),) = histories
        return Script([[([document, new("user", 20)], 16) for _ in range(self.questions - 1)]])


Load = Streams | Agents | Document
LOADS: dict[str, Load] = {
    "agents4k": Agents(32, 4000),
    "agents12k": Agents(16, 12_000),
    "chat": Streams(64, 512, 256, 4, 0.9),
    "chat256": Streams(256, 512, 256, 2, 0.9),
    "burst": Streams(64, 512, 256, 1),
    "classify": Streams(64, 2048, 1, 2),
    "document": Document(100_000),
    "turn4k": Agents(1, 4000),
    "turn100k": Agents(1, 100_000),
    "small": Streams(8, 128, 128, 1),  # these two are for a CPU
    "agents1k": Agents(2, 1000, 3),
}


class Answer(NamedTuple):
    ending: str  # the finish reason, or the HTTP status of a refusal
    first_seconds: float  # until its first token


def send_histories(url: str, load: Load, words: list[str], seed: str) -> list[Answer]:
    """One after the other, as the earlier turns of conversations that the run continues."""
    return _play(url, Script([[(chat, 16) for chat in load.histories(Writer(words, seed))]]))[1]


def run(
    url: str, load: Load, words: list[str], seed: str, repeat: int
) -> tuple[float, list[Answer]]:
    """Returns the seconds that it took. Only `repeat` decides the answers' lengths."""
    new, lengths = Writer(words, f"{seed} {repeat}"), random.Random(repeat)
    return _play(url, load.script(load.histories(Writer(words, seed)), new, lengths))


def _play(url: str, script: Script) -> tuple[float, list[Answer]]:
    options = {"ignore_eos": True, "temperature": 0, "stream": True}
    bodies = {  # clients that have the same list take its requests in turn
        id(requests): iter(
            [orjson.dumps({"messages": m, "max_tokens": n} | options) for m, n in requests]
        )
        for requests in {id(each): each for each in script.clients}.values()
    }
    answers = []

    async def client(session: aiohttp.ClientSession, number: int) -> None:
        await asyncio.sleep(number * script.stagger_seconds)
        for body in bodies[id(script.clients[number])]:
            started = time.perf_counter()
            async with session.post(f"{url}/v1/chat/completions", data=body) as response:
                text = await response.content.readany()
                first = time.perf_counter() - started
                text += await response.content.read()
            reason = text.rpartition(b'"finish_reason":"')[2].partition(b'"')[0].decode()
            answers.append(Answer(reason if response.ok else str(response.status), first))

    async def play() -> float:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
            headers={"content-type": "application/json"},
        ) as session:
            started = time.perf_counter()
            await asyncio.gather(*(client(session, n) for n in range(len(script.clients))))
            return time.perf_counter() - started

    gc.freeze()  # or collecting this program's own imports would stall a run at random
    return asyncio.run(play()), answers
