"""The rows that leave the engine, one by one against transformers.

The tolerance of singular values in bfloat16 would hide a lost or misplaced row. This does not.
"""

import asyncio
import os
import random
import socket
import subprocess
import sys
import threading
from collections import defaultdict

import pyarrow as pa
import pytest
import torch
from prometheus_client import REGISTRY
from vllm import SamplingParams

from pipelines.snapshot import Layout, decode
from pipelines.wire import Wire
from serving.engine.capture import Capture
from serving.engine.config import configure
from serving.engine.server import start_engine
from serving.engine.tap import Target, write_rows_torch, write_rows_triton
from serving.engine.tracker import TAG
from serving.settings import Settings
from tests.oracle import Oracle
from tests.serving.harness import save_tiny_model, wait_until

LAYERS, HEADS, KEY_HEADS = (0, 3), (0, 2, 3), (0, 1)
FLAGS = (
    *("--max-num-batched-tokens=64", "--max-num-seqs=32", "--max-model-len=512"),
    *("--block-size=16", "--num-gpu-blocks-override=48"),
    *("--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=100000000"),
)
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def collect(listener, rows, layouts):
    stream = pa.ipc.open_stream(Wire(listener.accept()[0]))
    layouts.append(layout := Layout.from_schema(stream.schema))
    for batch in stream:
        for segment in decode(batch):
            rows[segment.sequence] += enumerate(layout.tensor(segment.rows), segment.start)


async def generate(engine, name, prompt, length):
    tag = {TAG: name} if name else None
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, extra_args=tag)
    async for output in engine.generate({"prompt_token_ids": prompt}, params, name or "untagged"):
        last = output
    return last


async def run_load(config, capture):
    """Odd batch sizes, which graphs pad; chunks; a shared prefix; more tokens than fit."""
    engine, draw = await start_engine(config, capture), random.Random(0)
    try:
        prefix = draw.choices(range(10, 500), k=70)
        await generate(engine, None, prefix, 2)
        prompts = [prefix * (i < 3) + draw.choices(range(10, 500), k=1 + 7 * i) for i in range(19)]
        calls = (generate(engine, f"s{i}", p, 20 + 4 * i) for i, p in enumerate(prompts))
        outputs = await asyncio.gather(*calls)
        await generate(engine, "last", prefix, 1)  # rows leave in order, so it marks the end
        (description,) = await engine.collective_rpc("describe_engine")
        return engine, outputs, description
    except BaseException:
        engine.shutdown()
        raise


@pytest.mark.parametrize("device", DEVICES)
def test_every_position_leaves_once_and_is_right(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the GPU")
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.1)
    model = save_tiny_model(tmp_path / "tiny", dtype)
    flags = (*FLAGS, f"--dtype={str(dtype).removeprefix('torch.')}")
    config = configure(Settings(model=model, vllm_flags=flags))
    # The ring holds far fewer rows than pass through it.
    capture = Capture(layers=LAYERS, heads=HEADS, interval=8, ring_bytes=2**21, folder=tmp_path)
    rows, layouts = defaultdict(list), []
    with socket.create_server(capture.address, family=socket.AF_UNIX) as listener:
        threading.Thread(target=collect, args=(listener, rows, layouts), daemon=True).start()
        engine, outputs, description = asyncio.run(run_load(config, capture))
        try:
            wait_until(lambda: "last" in rows)
        finally:
            engine.shutdown()

    labels = {"engine": "0", "model_name": model}
    assert REGISTRY.get_sample_value("vllm:num_preemptions_total", labels) > 0
    assert outputs[0].num_cached_tokens == 64
    if device == "cuda":
        assert description["cuda_graphs"] == "FULL_AND_PIECEWISE"
        assert description["async_scheduling"]
    assert set(rows) == {"last", *(f"s{i}" for i in range(19))}, "an untagged request shipped"
    oracle = Oracle(model)
    for i, output in enumerate(outputs):
        tokens = [*output.prompt_token_ids, *output.outputs[0].token_ids][:-1]
        positions, found = zip(*rows[f"s{i}"], strict=True)
        assert positions == tuple(range(len(tokens)))
        layers = oracle.qk(tokens, LAYERS)
        parts = [
            torch.cat([layers[n][0][list(HEADS)], layers[n][1][list(KEY_HEADS)]]) for n in LAYERS
        ]
        expected = torch.stack(parts).permute(2, 0, 1, 3)
        errors = (torch.stack(found) - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert found[0].dtype == dtype
        assert errors.max() < tolerance
        # A row's neighbour in its place would be far outside the tolerance.
        shifted = (expected[1:] - expected[:-1]).norm(dim=-1) / expected[1:].norm(dim=-1)
        assert shifted.flatten(1).amax(1).min() > 2 * tolerance
    for measured in layouts[0].heads.rotary.frequencies:
        assert measured == pytest.approx([10_000 ** (-i / 32) for i in range(32)], abs=1e-4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dim", [64, 80])
@pytest.mark.parametrize("half", [0, 1])
def test_padding_writes_nothing_and_rows_are_copies(device, dim, half):
    torch.manual_seed(0)
    qkv = torch.randn(6, 16, dim, device=device).bfloat16()  # fused, as models keep them
    query, key, original = qkv[:, :12], qkv[:, 12:14], qkv.clone()
    slots = torch.tensor([5, -1, 0, 9, -1], device=device)
    heads = [0, 1, 2, 3, 4, 5, 7, 11]
    rows = torch.full((2, 7, 3, 10, dim), 7.0, device=device).bfloat16()
    staged_slots = torch.full((2, 7, 3), 7, device=device)
    expected, expected_slots = rows.clone(), staged_slots.clone()
    expected_slots[half, :5, 1] = slots
    for token in (0, 2, 3):
        expected[half, token, 1] = original[token, [*heads, 12, 13]]
    target = Target(rows[:, :, 1], staged_slots[:, :, 1], torch.tensor([half], device=device))
    write = write_rows_triton if device == "cuda" or INTERPRETED else write_rows_torch
    write(target, slots, query, key, torch.tensor([*heads, 0, 1], device=device), 8)
    qkv.zero_()
    assert torch.equal(rows, expected)
    assert torch.equal(staged_slots, expected_slots)


def test_the_kernel_in_tritons_interpreter():
    test = f"{__file__}::test_padding_writes_nothing_and_rows_are_copies"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", test]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
