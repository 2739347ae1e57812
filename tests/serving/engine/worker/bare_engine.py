"""The capturing engine by itself, without Ray: a load goes in, and its rows come out."""

import asyncio
import random
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch
from vllm import AsyncEngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from analyzers import singular_values
from pipelines.formats.snapshot import Layout
from serving.engine.capture import TAG
from serving.engine.frontend.server import start_engine
from serving.transport import ranks
from serving.transport.table import PageTable
from tests.support.harness import wait_until
from tests.support.oracle import exact_singular_values

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TURN, ANSWER = 24, 40  # tokens


class Result(NamedTuple):
    outputs: list
    rows: dict  # by tag
    layout: Layout
    description: dict


def run_load(config, capture, prefix, prompts, lengths, against_stock=False):
    """An untagged request caches `prefix`. Then all `prompts` run at once, as s0, s1 and so on.

    `against_stock` adds the second turn of a conversation, which stock vLLM must repeat exactly.
    """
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
            if against_stock:
                outputs.append(await converse(engine, f"s{len(outputs)}"))
            await generate(engine, "last", [10], 1)  # rows leave in order, so it marks the end
            await asyncio.to_thread(wait_until, lambda: "last" in rows)
            return outputs, *await engine.collective_rpc("describe_engine")
        finally:
            engine.shutdown()

    accepted = ranks.listen(capture.address, 1, take)
    outputs, description = asyncio.run(run())
    if against_stock:
        ours, stock = outputs[-1], asyncio.run(converse_with_stock(config.args))
        assert ours.num_cached_tokens > TURN  # and so some of the first answer too
        assert ours.prompt_token_ids == stock.prompt_token_ids  # which has the first answer in it
        assert ours.outputs[0].token_ids == stock.outputs[0].token_ids
    return Result(outputs, rows, accepted.result().layout, description)


async def generate(engine, name, prompt, length):
    tag = {TAG: name} if name else None
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, extra_args=tag)
    async for output in engine.generate({"prompt_token_ids": prompt}, params, name or "untagged"):
        last = output
    return last


async def converse(engine, name):
    """Two turns. They are alone in the engine, since a batch's other sequences change rounding."""
    words = random.Random(1).choices(range(10, 500), k=2 * TURN)
    (answer,) = (await generate(engine, "first turn", words[:TURN], ANSWER)).outputs
    return await generate(engine, name, [*words[:TURN], *answer.token_ids, *words[TURN:]], ANSWER)


async def converse_with_stock(args):
    options, context = AsyncEngineArgs.from_cli_args(args), UsageContext.OPENAI_API_SERVER
    options.disable_log_stats = True  # or it would reset the first engine's counters
    engine = AsyncLLM.from_engine_args(options, usage_context=context)
    try:
        assert engine.vllm_config.parallel_config.worker_cls.startswith("vllm.")
        return await converse(engine, None)
    finally:
        engine.shutdown()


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
