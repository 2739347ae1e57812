"""A decoding step in Triton against the reference: on a GPU, and in Triton's interpreter."""

from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import mangle_type

from analyzers import LSHAttention
from analyzers.lsh import gpu
from analyzers.lsh.index import PAGE, Index
from analyzers.lsh.sampling import Lookup
from analyzers.lsh.static import StaticLSHLayer
from analyzers.lsh.step import unpack
from tests.support.interpreter import assert_matches_in_interpreter

# Batch, heads, key heads, length, dim, the values' dim, hidden keys of the last sequence, settings.
CASES = [
    (1, 4, 2, 2 * PAGE + 170, 32, 32, None, LSHAttention(20, 256, 0.02)),
    (2, 3, 1, PAGE + 301, 20, 12, PAGE + 9, LSHAttention(7, 1024, 0.05, recent=5, seed=9)),
    (1, 1, 1, PAGE + 2, 16, 16, 3, LSHAttention(250, 4096, 0.02, recent=1)),
    (1, 66, 2, 100, 16, 16, 7, LSHAttention(3, sample_ratio=0.5)),
    (1, 2, 2, 150, 16, 16, None, LSHAttention(250, 4096, 0.2, recent=0, seed=2**40)),
    (2, 1, 1, 90, 16, 16, 90, LSHAttention(3, sample_ratio=1)),
    (1, 1, 1, 1, 8, 8, None, LSHAttention(2)),
]


def step(case, device, dtype):
    """The kernels' output, and a function that gives the reference's."""
    batch, heads, key_heads, length, dim, width, hidden, lsh = case
    torch.manual_seed(0)
    shapes = (heads, 1, dim), (key_heads, length + 3, dim), (key_heads, length + 3, width)
    q, k, v = (torch.randn(batch, *shape).to(device, dtype) for shape in shapes)
    k += 2  # so that the centres matter
    k[:, :, length:] = v[:, :, length:] = torch.nan
    visible = mask = None
    if hidden:
        visible = torch.ones(batch, length, dtype=torch.bool, device=device)
        visible[-1, :hidden], mask = False, visible[:, None, None]
    index, known = lsh.new_index(), max(1, length - lsh.recent)
    index.extend(k[:, :, :known], visible[:, :known] if hidden else None, q.device)
    index.sort_pages(gpu.sort, k.device)
    output = gpu.decode(Lookup.of(index), lsh.draw, q[:, :, 0], k, v, visible, length, known, 0.2)
    assert index.order.length == known // PAGE
    return output, partial(lsh.attend, index, q, k[:, :, :length], v[:, :, :length], mask, 0.2)


def check(device, dtype, tolerance, cases=CASES):
    for case in cases:
        output, reference = step(case, device, dtype)
        torch.testing.assert_close(output, reference()[:, :, 0], atol=tolerance, rtol=0)


def check_indexing(device, dtype):
    """In pieces that begin and end anywhere in a block, with padding that hides the first keys."""
    torch.manual_seed(0)
    keys = (torch.randn(2, 3, 500, 20) + 2).to(device, dtype)
    padded = torch.arange(500, device=device) >= torch.tensor([[0], [126]], device=device)
    for real in (None, padded):
        found, expected = Index(7, 6, 1), Index(7, 6, 1)
        expected.add_torch(keys, real)
        for start, stop in pairwise([0, 2, 3, 128, 191, 320, 500]):
            found.add_triton(keys[:, :, start:stop], None if real is None else real[:, start:stop])
        torch.testing.assert_close(found.centres.tensor, expected.centres.tensor)
        torch.testing.assert_close(found.norms.tensor, expected.norms.tensor)
        # A key that lies on a plane may fall either way.
        assert (found.codes.tensor != expected.codes.tensor).float().mean() < 1e-3


def check_storing(device):
    parts = [torch.randn(2, 3, 1, width, device=device) for width in (20, 12)]
    rooms = [torch.zeros(2, 3, 9, width, pin_memory=device == "cuda") for width in (20, 12)]
    gpu.store(*parts, *rooms, 7)
    for part, room in zip(parts, rooms, strict=True):
        assert torch.equal(F.pad(part, (0, 0, 7, 1)).cpu(), room)


def check_replay():
    """As a CUDA graph does, it repeats one step's launches, with their grids and arguments."""
    torch.manual_seed(0)
    lsh, first = LSHAttention(9, 512, 0.05, recent=3), PAGE + 126
    q, (k, v) = torch.randn(2, 2, 1, 16), torch.randn(2, 2, 1, first + 5, 16) + 1
    visible = torch.arange(2 * PAGE + 1024) >= torch.tensor([[0], [1500]])
    layer = StaticLSHLayer(lsh, visible.shape[1])
    layer.update(k[:, :, :first], v[:, :, :first])
    layer.note_pass(q, visible[:, None, None, :first])
    layer.prepare(first)
    launches, run = [], InterpretedFunction.run

    def record(*args, **options):
        launches.append(partial(run, *args, **options))

    for length in range(first + 1, first + 6):
        rooms = layer.update(k[:, :, length - 1 : length], v[:, :, length - 1 : length])
        if not launches:
            _, *sizes, packed, draw = layer.step
            lookup = unpack(*packed)
            with patch.object(InterpretedFunction, "run", record):
                output = gpu.decode(lookup, draw, q[:, :, 0], *rooms, visible, *sizes, 0.25)
        for launch in launches:
            launch()
        tensors = q, k[:, :, :length], v[:, :, :length], visible[:, None, None, :length]
        torch.testing.assert_close(output, lsh.attention(*tensors)[:, :, 0], atol=1e-3, rtol=0)
    assert (len(launches), len(lookup.order), int(sizes[1])) == (4, 1, first + 3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.float16, 2e-3), (torch.bfloat16, 2e-2)]
)
def test_a_step_matches_the_reference_on_a_gpu(dtype, tolerance):
    long = (1, 32, 8, 140_000, 128, 128, None, LSHAttention.for_context(140_000))
    check("cuda", dtype, tolerance, [*CASES, long])
    check_indexing("cuda", dtype)
    check_storing("cuda")


@pytest.mark.slow
def test_a_step_matches_the_reference_in_the_interpreter():
    assert_matches_in_interpreter("tests.analyzers.lsh.test_lsh_kernels")


@pytest.mark.parametrize("hidden", [None, 5])
def test_the_kernels_compile_for_a_gpu(monkeypatch, hidden):
    """Which the interpreter does not show."""
    compiled = []

    def compile_only(kernel, *values, num_warps=4, **_):
        named = dict(zip(kernel.arg_names, values, strict=True))
        fixed = {
            p.name: named[p.name] for p in kernel.params if p.is_constexpr or named[p.name] is None
        }
        signature = {n: "constexpr" if n in fixed else mangle_type(x) for n, x in named.items()}
        source = ASTSource(kernel, signature, fixed)
        target = GPUTarget("cuda", 90, 32)
        compiled.append(triton.compile(source, target, {"num_warps": num_warps}))

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    step((1, 4, 1, 300, 128, 128, hidden, LSHAttention(100)), "cpu", torch.bfloat16)
    assert [kernel.metadata.shared < 48 * 1024 for kernel in compiled] == [True] * 4
    k = torch.zeros(1, 1, 9, 256, dtype=torch.bfloat16)
    Index(72, 8, 0).add_triton(k, hidden and torch.ones(1, 9, dtype=torch.bool))
    gpu.store(k, k, k, k, 5)
    assert [kernel.metadata.shared < 99 * 1024 for kernel in compiled[4:]] == [True] * 2


if __name__ == "__main__":
    check("cpu", torch.float32, 1e-3)
    check("cpu", torch.float16, 2e-3, CASES[4:])
    check_indexing("cpu", torch.float16)
    check_storing("cpu")
    check_replay()
    print("matched")
