"""Each process's memory over thousands of requests, with limits so small that they are reached.

    python benchmarks/soak.py MODEL [--requests 5000] [--streams 16] [flags of headwatch serve]

The requests are of all kinds: streamed or not, with several choices, longer than the queue,
abandoned, and turns that continue one of many conversations. It fails if a process grows in the
second half, or if a sequence is not accounted for.
"""

import argparse
import asyncio
import random
import re
import sys
from collections import Counter

import aiohttp
import psutil
from harness.load import HEADWATCH, TOKENS, scrape_when_idle, server
from tqdm import tqdm

from serving.embedded.ports import free_ports

REPORT_BYTES = 4 * 2**20
LIMITS = [f"--report-bytes={REPORT_BYTES}", "--queue-bytes=16MiB", "--analyzer-bytes=128MiB"]
LIMITS.append("--kv-cache-memory-bytes=200000000")  # on a CPU, its pages count once they are used
PARTS = 10
GROWTH, GROWTH_BYTES = 1.03, 8 * 2**20  # a process may grow by either; allocators are not exact


async def send(url: str, count: int, streams: int, draw: random.Random, bar: tqdm) -> int:
    """Returns how many sequences it asked for."""
    todo, sent = list(range(count)), 0
    chats = [draw.choices(TOKENS, k=100) for _ in range(streams)]

    async def client(session: aiohttp.ClientSession) -> None:
        nonlocal sent
        while todo:
            todo.pop()
            length = 800 if draw.random() < 0.01 else draw.randint(1, 24)
            leaves, n = draw.random() < 0.05, draw.choice([1, 1, 1, 2])
            prompt = draw.choices(TOKENS, k=length)
            if length < 800 and draw.random() < 0.5:
                if len(chat := draw.choice(chats)) > 400:
                    chat.clear()
                chat += prompt
                prompt = [*chat]
            body = {"prompt": prompt, "n": n, "ignore_eos": True}
            body |= {"max_tokens": 200 if leaves else draw.randint(1, 8)}
            body |= {"stream": leaves or draw.random() < 0.5, "return_monitor": draw.random() < 0.2}
            async with session.post(f"{url}/v1/completions", json=body) as response:
                await (response.content.readany() if leaves else response.read())
            sent += n
            bar.update()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(client(session) for _ in range(streams)))
    return sent


def memory() -> dict[str, int]:
    """Resident and not shared, so that pages of Ray's object store count for nobody."""
    sizes = {}
    for process in psutil.Process().children(recursive=True):
        if process.status() != psutil.STATUS_ZOMBIE:
            words = [word for word in process.cmdline() if word]
            script = next((word for word in words[:4] if word.endswith(".py")), None)
            name = re.split("[/:]", script or words[0])[-1].split(".")[0]
            info = process.memory_info()
            sizes[f"{name} ({process.pid})"] = info.rss - info.shared
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--streams", type=int, default=16)
    args, flags = parser.parse_known_args()

    (port,), draw, sent, sizes, stored = free_ports(1), random.Random(0), 0, [], []
    command = [*HEADWATCH, args.model, *LIMITS, *flags, f"--metrics-port={port}"]
    with server(command) as url, tqdm(total=args.requests, unit=" requests") as bar:
        for _ in range(PARTS):
            sent += asyncio.run(send(url, args.requests // PARTS, args.streams, draw, bar))
            samples = scrape_when_idle(port)
            stored += [s.value for s in samples if s.name == "headwatch_report_store_bytes"]
            sizes.append(memory())

    half, grown = PARTS // 2, []
    print("| process | MiB after each tenth | second half's peak / first's |\n|---|---|---|")
    for name in [name for name in sizes[-1] if all(name in part for part in sizes)]:
        series = [part[name] for part in sizes]
        first, second = max(series[:half]), max(series[half:])
        print(f"| {name} | {' '.join(str(size >> 20) for size in series)} | {second / first:.3f} |")
        if second > max(first * GROWTH, first + GROWTH_BYTES):
            grown.append(name)
    ended, reasons = Counter[str](), {}
    for sample in samples:
        if sample.name == "headwatch_sequences_total":
            ended[sample.labels["status"]] += int(sample.value)
        elif sample.name == "headwatch_unchecked_total" and sample.value:
            reasons[sample.labels["reason"]] = int(sample.value)
    print(f"\n{sent} sequences were sent, and {ended.total()} counted: {dict(ended)}, {reasons}")
    print(
        f"The store was {stored[0] / REPORT_BYTES:.0%} full after a tenth. Grown: {grown or 'none'}"
    )
    sys.exit(bool(grown) or ended.total() != sent or stored[0] < 0.9 * REPORT_BYTES)


if __name__ == "__main__":
    main()
