"""The capturing engine by itself, without Ray: a load goes in, and its rows come out."""

import asyncio
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from vllm import SamplingParams

from analyzers import singular_values
from pipelines.formats.snapshot import Layout
from serving.engine.capture import TAG
from serving.engine.frontend.server import start_engine
from serving.transport import ranks
from serving.transport.table import PageTable
from tests.support.harness import wait_until
from tests.support.oracle import exact_singular_values

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class Result(NamedTuple):
    outputs: list
    rows: dict  # by tag
    layout: Layout
    description: dict


def run_load(config, capture, prefix, prompts, lengths):
    """An untagged request caches `prefix`. Then all `prompts` run at once, as s0, s1 and so on."""
    tables, rows = {}, defaultdict(list)

    def take(rank, batch):
        """As the relay does, it reads new rows and keeps the pages until a preemption."""
        for computed in batch if isinstance(batch, list) else ():
            source, own = accepted.result(), rows[computed.sequence]
            table = tables.setdefault(computed.sequence, PageTable(source.shadows))
            table.update(rank, computed)
            if (new := np.arange(len(own), computed.length)).size:
                own += source.layout.expanded.tensor(source.expand(*source.read([(table, new)])))
            if computed.preempted:
                table.give_back()

    async def run():
        engine = await start_engine(config, capture)
        try:
            await generate(engine, None, prefix, 2)
            calls = enumerate(zip(prompts, lengths, strict=True))
            outputs = await asyncio.gather(*(generate(engine, f"s{i}", *each) for i, each in calls))
            await generate(engine, "last", [10], 1)  # rows leave in order, so it marks the end
            await asyncio.to_thread(wait_until, lambda: "last" in rows)
            return outputs, *await engine.collective_rpc("describe_engine")
        finally:
            engine.shutdown()

    accepted = ranks.listen(capture.address, 1, take)
    outputs, description = asyncio.run(run())
    return Result(outputs, rows, accepted.result().layout, description)


async def generate(engine, name, prompt, length):
    tag = {TAG: name} if name else None
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, extra_args=tag)
    async for output in engine.generate({"prompt_token_ids": prompt}, params, name or "untagged"):
        last = output
    return last


def assert_greedy(oracle, prompt, generated, exact):
    logprobs = oracle.logprobs(prompt, generated)
    shortfall = logprobs.amax(-1) - logprobs[range(len(generated)), generated]
    assert shortfall.max() < (1e-3 if exact else 0.5)


def assert_rows(oracle, layout, rows, tokens, exact):
    """And their spectra. `exact` is for a model that ran in float32."""
    for place, (q, k, scale) in enumerate(oracle.qk(tokens, layout.heads.layers).values()):
        q = q * scale / layout.heads.scales[place]  # transformers' OPT scales its queries first
        found, expected = rows[:, place].transpose(0, 1), torch.cat([q, k])
        errors = (found - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert errors.max() < (1e-4 if exact else 0.1)
        index = layout.heads.key_index
        values = singular_values(found[: len(q)], found[len(q) :][index]).numpy()
        true = exact_singular_values(q, k[index], 4)
        own, first = (1e-3, 1e-5) if exact else (0.05, 0.01)
        assert (np.abs(values - true) <= own * true + first * true[:, :1]).all()
