"""The rows that leave the engine, one by one against transformers.

The tolerance of singular values in bfloat16 would hide a lost or misplaced row. This does not.
"""

import os
import random
import subprocess
import sys

import pytest
import torch
from prometheus_client import REGISTRY

from serving.engine.capture import CaptureConfig
from serving.engine.config import configure
from serving.engine.worker.tap import Target, write_rows_torch, write_rows_triton
from serving.settings.model import Settings
from tests.serving.engine.worker.bare_engine import DEVICES, run_load
from tests.support.harness import save_tiny_model
from tests.support.oracle import Oracle

LAYERS, HEADS, KEY_HEADS = (0, 3), (0, 2, 3), (0, 1)
FLAGS = (
    *("--max-num-batched-tokens=64", "--max-num-seqs=32", "--max-model-len=512"),
    *("--block-size=16", "--num-gpu-blocks-override=48"),
    *("--gpu-memory-utilization=0.05", "--kv-cache-memory-bytes=100000000"),
)
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.slow
def test_every_position_leaves_once_and_is_right(device, tmp_path):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("vLLM takes the GPU")
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.bfloat16, 0.1)
    model = save_tiny_model(tmp_path / "tiny", dtype)
    flags = (*FLAGS, f"--dtype={str(dtype).removeprefix('torch.')}")
    config = configure(Settings(model=model, vllm_flags=flags))
    # No finished sequence returns its pages, so those that vLLM reuses are swapped for spare ones.
    capture = CaptureConfig(
        layers=LAYERS, heads=HEADS, interval=8, spare_bytes=2**24, folder=tmp_path
    )
    # Odd batch sizes, which graphs pad; chunks; a shared prefix; more tokens than fit.
    prefix = (draw := random.Random(0)).choices(range(10, 500), k=70)
    prompts = [prefix * (i < 3) + draw.choices(range(10, 500), k=1 + 7 * i) for i in range(19)]
    outputs, rows, layout, description = run_load(
        config, capture, prefix, prompts, range(20, 96, 4)
    )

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
        found = rows[f"s{i}"]
        assert len(found) == len(tokens)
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
    for measured in layout.heads.rotary.frequencies:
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


@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter():
    test = f"{__file__}::test_padding_writes_nothing_and_rows_are_copies"
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", test]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
