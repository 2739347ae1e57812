"""The CPU platform's own kernels, against float64."""

import pytest
import torch
import torch.nn.functional as F

from serving.engine.cpu import widen
from serving.engine.cpu.decode import decode
from serving.engine.cpu.platform import TorchCpuPlatform


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("tokens", [(1,), (2,), (4,), (7,), (2, 3), (2, 20)])
@pytest.mark.parametrize("biased", [False, True])
def test_a_widened_product_is_rounded_once(dtype, tokens, biased):
    torch.manual_seed(0)
    x, weight = torch.randn(*tokens, 600).to(dtype), torch.randn(2000, 600).to(dtype)
    bias = torch.randn(2000).to(dtype) if biased else None
    assert weight.numel() > 2 * widen.TILE
    found = widen.widened_linear(x, weight, bias)
    exact = F.linear(x.double(), weight.double(), bias.double() if biased else None)
    assert found.dtype == dtype
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2, atol=1e-4)


@pytest.mark.parametrize(
    ("capabilities", "kept"),
    [
        ({"avx2": True, "f16c": True, "avx512_bf16": False, "cpu_name": "EPYC"}, []),
        ({"avx512_bf16": True, "avx512_fp16": False}, [torch.bfloat16]),
        ({"bf16": False, "fp16_arith": True}, [torch.float16]),
    ],
)
def test_only_what_the_cpu_cannot_multiply_is_widened(capabilities, kept, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: capabilities)
    assert not widen.is_emulated(torch.float32)
    assert [each for each in widen.INSTRUCTIONS if not widen.is_emulated(each)] == kept


def test_a_cpu_with_amx_needs_none_of_vllms_compiled_kernels(monkeypatch):
    from vllm.model_executor.layers.utils import dispatch_cpu_unquantized_gemm

    for feature in ("amx_tile", "avx512_bf16"):
        monkeypatch.setattr(torch.cpu, f"_is_{feature}_supported", lambda: True)
    linear, convolution = torch.nn.Linear(64, 64).bfloat16(), torch.nn.Conv1d(1, 8, 4).bfloat16()
    for layer in (linear, convolution):
        with pytest.raises(AttributeError, match="'_C' object has no attribute"):
            dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    TorchCpuPlatform.import_kernels()
    for layer in (linear, convolution):
        dispatch_cpu_unquantized_gemm(layer, remove_weight=True)
    x = torch.randn(3, 64).bfloat16()
    assert torch.equal(linear.cpu_linear(x, linear.weight, linear.bias), linear(x))


@pytest.mark.parametrize(
    ("dtype", "spaced"),
    [
        (torch.float32, False),
        (torch.float32, True),
        (torch.bfloat16, False),
        (torch.float16, False),
    ],
)
@pytest.mark.parametrize(("heads", "key_heads", "dim"), [(9, 3, 64), (2, 2, 80), (4, 1, 7)])
@pytest.mark.slow
def test_decoding_reads_each_sequences_own_positions(dtype, spaced, heads, key_heads, dim):
    torch.manual_seed(0)
    firsts, lengths = torch.tensor([[0, 0, 0, 37, 159], [1, 16, 17, 100, 160]], dtype=torch.int32)
    tables = torch.randperm(50).view(5, 10).int()
    cache = torch.full((50, 1 + spaced, key_heads, 16, 2 * dim), torch.nan, dtype=dtype)[:, 0]
    query, expected = (torch.randn(5, heads, dim) * 30).to(dtype), []  # past exp's range
    for q, table, first, length in zip(query, tables, firsts, lengths, strict=True):
        at = torch.arange(first, length)
        cache[table[at // 16], :, at % 16] = own = torch.randn(len(at), key_heads, 2 * dim).to(
            dtype
        )
        k, v = own.double().transpose(0, 1).repeat_interleave(heads // key_heads, 0).chunk(2, -1)
        expected.append(((q.double()[:, None] @ k.mT * 0.2).softmax(-1) @ v)[:, 0])
    found = decode(query, cache, tables, firsts, lengths, 0.2)
    torch.testing.assert_close(found.double(), torch.stack(expected), rtol=0, atol=1e-4)
