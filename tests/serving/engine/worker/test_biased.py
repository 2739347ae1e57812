"""The kernel for biased rows and its twin, against dense attention in float64."""

import os
import subprocess
import sys

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from serving.engine.worker import biased
from serving.engine.worker.biased import Job, Paged, pack, redo_rows_torch, redo_rows_triton

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
KERNEL = pytest.param("kernel", marks=[] if INTERPRETED else [pytest.mark.gpu])
BLOCK, PAGE, HEADS, KEY_HEADS = 32, 16, 6, 2


def dense(q, k, v, biases, paged):
    k, v = (x.double().repeat_interleave(HEADS // KEY_HEADS, 1) for x in (k, v))
    logits = torch.einsum("hd,lhd->hl", q.double(), k) * paged.scale
    if paged.soft_cap:
        logits = paged.soft_cap * (logits / paged.soft_cap).tanh()
        logits -= paged.slopes[:, None] * torch.arange(len(k), device=k.device).flip(0)
    for position, value in biases.items():
        logits[:, position : position + 1] += value
    total = logits.logsumexp(-1, keepdim=True)
    total = total if paged.sinks is None else total.logaddexp(paged.sinks[:, None].double())
    return torch.einsum("hl,lhd->hd", (logits - total).exp(), v)


def check(way, lengths, dim, dtype, extras, capture=False):
    torch.manual_seed(0)
    device = "cuda" if way == "kernel" and not INTERPRETED else "cpu"
    blocks = -(-max(lengths) // BLOCK)
    table = torch.randperm(len(lengths) * blocks).view(-1, blocks).int().to(device)
    stored = torch.randn(table.numel(), BLOCK, KEY_HEADS, 2 * dim).to(device, dtype)
    cache = stored.view(-1, PAGE, KEY_HEADS, 2 * dim).transpose(1, 2)
    slopes, sinks = torch.rand(2, HEADS).to(device) / 50 if extras else (None, None)
    paged = Paged(cache, table, BLOCK, dim**-0.5, 3.0 * extras, slopes, sinks)
    query = torch.randn(2 * len(lengths), HEADS + 2, dim).to(device, dtype)[:, :HEADS]
    output = torch.full(query.shape, 7, dtype=dtype, device=device)
    expected, jobs = output.double(), []
    for i, length in enumerate(lengths):
        many = dict(zip(range(0, length, 1 + i % 2), torch.randn(length).tolist(), strict=False))
        biases = [many, {0: -100.0, length - 1: 100.0}, {length // 2: 9.0}][i % 3] | {length: 50.0}
        k, v = stored[table[i].long()].flatten(0, 1)[:length].split(dim, -1)
        expected[2 * i] = dense(query[2 * i], k, v, biases, paged)
        jobs.append(Job(2 * i, i, length, pack(biases).to(device)))
    if way == "twin":
        redo_rows_torch(output, query, paged, jobs)
    else:
        words = torch.tensor([[0] * 5, *(job.words for job in jobs)], device=device)
        span = torch.tensor([1, 1], device=device)
        redo_rows_triton(output, query, paged, words, span)
        assert (output == 7).all()
        if capture:  # with no job, as vLLM does
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                redo_rows_triton(output, query, paged, words, span)
        span[1] = len(words)
        graph.replay() if capture else redo_rows_triton(output, query, paged, words, span)
    tolerance = 1e-4 if dtype == torch.float32 else 0.02
    torch.testing.assert_close(output.double(), expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("way", ["twin", KERNEL])
@pytest.mark.parametrize(
    ("dim", "dtype", "extras"),
    [(64, torch.float32, False), (80, torch.float32, True), (128, torch.float16, False)],
)
def test_only_the_biased_rows_change_and_they_are_right(way, dim, dtype, extras):
    check(way, [150, 1, 65, 200, 64, 33], dim, dtype, extras)


@pytest.mark.gpu
def test_in_a_graph_with_more_jobs_than_programs_and_at_64000_tokens():
    check("kernel", [64_000, 64_000, 64_000], 128, torch.bfloat16, False, capture=True)
    check("kernel", range(1, 71), 256, torch.bfloat16, True, capture=True)


@pytest.mark.parametrize("extras", [False, True])
def test_it_compiles_for_a_gpu(extras):
    """The interpreter accepts more than the compiler."""
    sizes = {"BLOCK_SIZE": 16, "PAGE": 16, "GROUP": 4, "BLOCK_G": 16, "TILE": 64}
    fixed = sizes | dict.fromkeys(("D", "DV", "BLOCK_D", "BLOCK_DV"), 128)
    fixed |= {"SOFT_CAP": 30.0} if extras else {"SOFT_CAP": 0.0, "slopes": None, "sinks": None}
    kinds = dict.fromkeys(("output", "query", "cache"), "*bf16") | {"table": "*i32"}
    kinds |= {"jobs": "*i64", "span": "*i64", "slopes": "*fp32", "sinks": "*fp32", "scale": "fp32"}
    kinds |= dict.fromkeys(fixed, "constexpr")
    signature = {name: kinds.get(name, "i32") for name in biased._redo_rows.arg_names}
    source = ASTSource(biased._redo_rows, signature, fixed)
    assert triton.compile(source, target=GPUTarget("cuda", 90, 32)).metadata.shared < 64 * 1024


@pytest.mark.skipif(INTERPRETED, reason="this is that run")
@pytest.mark.slow
def test_the_kernel_in_tritons_interpreter():
    command = [
        sys.executable,
        "-m",
        "pytest",
        __file__,
        "-k",
        "kernel and right",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert " 3 passed" in done.stdout, done.stdout
