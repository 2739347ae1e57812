"""The capturing engine by itself, without Ray: a load goes in, and its rows come out."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

import pytest
from vllm import SamplingParams

from pipelines.formats.snapshot import Layout
from serving.engine.capture import TAG
from serving.engine.frontend.server import start_engine
from serving.transport import ranks
from tests.support.harness import wait_until

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Result(NamedTuple):
    outputs: list
    rows: dict  # for each tag, its positions with their rows, as they arrived
    layout: Layout
    description: dict


def run_load(config, capture, prefix, prompts, lengths):
    """An untagged request caches `prefix`. Then all `prompts` run at once, as s0, s1 and so on."""
    messages = defaultdict(list)

    def take(_, batch):
        for message in batch if isinstance(batch, list) else ():
            messages[message.sequence].append(message)

    async def run():
        engine = await start_engine(config, capture)
        try:
            await generate(engine, None, prefix, 2)
            calls = enumerate(zip(prompts, lengths, strict=True))
            outputs = await asyncio.gather(*(generate(engine, f"s{i}", *each) for i, each in calls))
            await generate(engine, "last", [10], 1)  # rows leave in order, so it marks the end
            await asyncio.to_thread(wait_until, lambda: "last" in messages)
            return outputs, *await engine.collective_rpc("describe_engine")
        finally:
            engine.shutdown()

    merger = ranks.listen(capture.address, 1, take)
    outputs, description = asyncio.run(run())
    layout = merger.result().layout
    rows = {
        name: [
            row for message in own for row in enumerate(layout.tensor(message.rows), message.start)
        ]
        for name, own in messages.items()
    }
    return Result(outputs, rows, layout, description)


async def generate(engine, name, prompt, length):
    tag = {TAG: name} if name else None
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, extra_args=tag)
    async for output in engine.generate({"prompt_token_ids": prompt}, params, name or "untagged"):
        last = output
    return last
